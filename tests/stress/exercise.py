"""Everything that qpcells does with a data file's bytes."""

import io
import math
from pathlib import Path

from qpcells.projects.checking import fingerprint
from qpcells.projects.javastream.writer import write_stream
from qpcells.projects.qpdata import document


def exercise(content, packed):
    """Return whether the bytes were accepted. Anything but a clean refusal raises."""
    usual, document.PACK_FROM_BYTES = document.PACK_FROM_BYTES, 0 if packed else math.inf
    try:
        data = document.DataFile.parse(io.BytesIO(content), Path("data.qpdata"))
        written = io.BytesIO()
        write_stream(written, data.items)
        assert written.getvalue() == content
        assert len(data.index) == len(data.parents())
        assert all(fingerprint(annotation) for annotation in data.annotations)
        _ = (
            data.counts(),
            data.image_type,
            data.stains,
            data.workflow,
            data.property_names,
            data.measurement_names(),
        )
    except document.UnreadableDataError:
        return False
    finally:
        document.PACK_FROM_BYTES = usual
    return True
