"""The backend in which QuPath's own classes load, change and save the objects."""

from pathlib import Path
from typing import Any

import numpy as np
import shapely

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.core.objects import Annotation, is_score
from qpcells.projects.edit import Edit, Rearrangement
from qpcells.projects.javastream.records import Records
from qpcells.projects.javastream.writer import write_stream
from qpcells.projects.paquo.session import JvmError, Session
from qpcells.projects.qpdata.building import ObjectBuilder
from qpcells.projects.qpdata.document import IMAGE_TYPES, DataFile
from qpcells.projects.qpdata.objects import PathObject


class PaquoBackend:
    """New objects cross to Java in one data file, which QuPath loads far faster than any loop."""

    name = "paquo"

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def session(self) -> Session:
        """The running session; a new one if the last died, so that other images go on."""
        if not self._session.alive:
            self._session.close()
            self._session = Session()
        return self._session

    def write(
        self, image: ImageEntry, source: Path | None, edit: Edit, target: Path, scratch: Path
    ) -> None:
        steps = edit.rearrangements()
        parcel = DataFile.empty(image.builder, scratch / "parcel")
        for step in steps:
            wrapper = PathObject(ObjectBuilder({}).annotation(Annotation(shapely.Point(0, 0))))
            wrapper.children = step.added
            parcel.root.append(wrapper.node)
        files = [(parcel.path, parcel)] + ([] if source else [(scratch / "empty", edit.data)])
        try:
            for path, data in files:
                with path.open("wb") as file:
                    write_stream(file, data.items)
            paths = [str(path) for path in (source or scratch / "empty", parcel.path, target)]
            image_type = edit.image_type and IMAGE_TYPES[edit.image_type]
            self.session.call("edit", *paths, [_described(step) for step in steps], image_type)
        except JvmError as error:
            raise QpcellsError(
                f"QuPath could not rewrite {edit.data.path}: {error}. It was left as it is. "
                "Check that the disk has room, or try --backend builtin."
            ) from error
        finally:
            for path, _ in files:
                path.unlink(missing_ok=True)

    def close(self) -> None:
        self._session.close()


def _described(step: Rearrangement) -> dict[str, Any]:
    """Give removals as ranges, so that Java handles each range in one call."""
    edges = np.flatnonzero(np.diff(np.concatenate([[False], *step.removed, [False]])))
    unwrapped, number = [], 0
    for child, removed in zip(step.holder.children, step.removed, strict=True):
        if removed.any() and not isinstance(child, Records):
            unwrapped.append(number)
        number += len(removed)
    stale = [] if step.scores is None else [*filter(is_score, step.holder.measurements)]
    changes = {"removed": edges.reshape(-1, 2).tolist(), "unwrapped": unwrapped}
    return {"path": step.path, "stale": stale, "scores": dict(step.scores or {}), **changes}
