"""One table of all cells, as CSV or Parquet."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from qpcells.core.cells import KINDS
from qpcells.core.ids import id_strings
from qpcells.core.images import ImageEntry
from qpcells.core.tables import as_text
from qpcells.projects.qpdata.document import DataFile

_FIXED = {
    "image": pa.string(),
    "id": pa.string(),
    "class": pa.string(),
    "x_px": pa.float64(),
    "y_px": pa.float64(),
    "x_um": pa.float64(),
    "y_um": pa.float64(),
    "z": pa.int32(),
    "t": pa.int32(),
    "object_type": pa.string(),
    "region": pa.string(),
    "image_id": pa.int64(),
}


class CellTable:
    """Streams rows: the fixed columns, then the images' metadata, then the measurements."""

    def __init__(
        self, file: BinaryIO, as_csv: bool, metadata: Sequence[str], measurements: Sequence[str]
    ) -> None:
        self._text = as_text if as_csv else str
        self._metadata, self._measurements = metadata, measurements
        columns: dict[str, Any] = dict(_FIXED)
        for names, kind, suffix in (
            (metadata, pa.string(), " (image)"),
            (measurements, pa.float32(), " (cell)"),
        ):
            for name in map(self._text, names):
                unique = name
                while unique in columns:
                    unique += suffix
                columns[unique] = kind
        self._schema = pa.schema(columns.items())
        if as_csv:  # pyarrow would quote every name in the header
            file.write((",".join(map(_quoted, columns)) + "\n").encode())
            self._writer = csv.CSVWriter(
                file, self._schema, write_options=csv.WriteOptions(include_header=False)
            )
        else:
            self._writer = parquet.ParquetWriter(file, self._schema)

    def add(self, image: ImageEntry, data: DataFile) -> int:
        """Write an image's cells; return how many there were."""
        size = (image.description and image.description.pixel_size) or (np.nan, np.nan)
        regions = self._choices(
            [*(view.name or view.class_name or "Annotation" for view, _ in data.drawn), ""]
        )
        parents, first = data.parents() % len(regions), 0
        for cells in data.batches():
            index, every = cells.index, np.zeros(len(cells), int)
            columns = [
                self._choices([image.name]).take(every),
                id_strings(index.ids),
                self._choices(index.class_names).take(index.class_index),
                *index.xy_px.round(2).T,
                *(index.xy_px * size).round(2).T,
                *index.planes.T,
                self._choices(KINDS).take(index.kinds),
                regions.take(parents[first : first + len(cells)]),
                every + image.id,
                *(
                    self._choices([image.metadata.get(key, "")]).take(every)
                    for key in self._metadata
                ),
                *(cells.measurement(name).astype(np.float32) for name in self._measurements),
            ]
            arrays = [
                pa.array(c, field.type, from_pandas=True)
                for c, field in zip(columns, self._schema, strict=True)
            ]
            self._writer.write_batch(pa.record_batch(arrays, schema=self._schema))
            first += len(cells)
        return first

    def _choices(self, texts: Sequence[str]) -> Any:
        return pa.array([self._text(str(text)) or None for text in texts], pa.string())

    def close(self) -> None:
        self._writer.close()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if set(name) & set(',"\r\n') else name
