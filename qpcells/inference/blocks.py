"""Keep each tile's cells on disk: memory stays flat, and an interrupted run goes on from there."""

import hashlib
import io
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from qpcells.core.cells import CellIndex, Cells
from qpcells.core.files import exists, explained_write, open_large
from qpcells.core.objects import Plane
from qpcells.core.outlines import Outlines
from qpcells.core.ragged import offsets_of

FORMAT_VERSION = 2
_BATCH_CELLS = 20_000


def pack(cells: Cells) -> bytes:
    """IDs are left out, so that cells which are read twice never share one."""
    index, file = cells.index, io.BytesIO()
    arrays: dict[str, Any] = {
        "xy_px": index.xy_px,
        "classes": index.class_index,
        "class_names": np.array(index.class_names, str),
        "plane": index.planes[0] if len(index) else Plane(),
        "kinds": index.kinds,
        "measurements": np.array(list(cells.measurements), str),
        "values": np.array(list(cells.measurements.values()), np.float32),
    }
    for name, outlines in (("outlines", cells.outlines), ("nuclei", cells.nuclei)):
        arrays |= {name: outlines.vertices, f"{name}_offsets": outlines.offsets}
    np.savez(file, **arrays)
    return file.getvalue()


def _index(arrays: Mapping[str, NDArray]) -> CellIndex:
    names, plane = arrays["class_names"].tolist(), Plane(*arrays["plane"].tolist())
    index = CellIndex.new(arrays["xy_px"], arrays["classes"], names, plane)
    return replace(index, kinds=arrays["kinds"])


def _outlines(arrays: Mapping[str, NDArray], name: str) -> Outlines:
    return Outlines(arrays[name], arrays[f"{name}_offsets"])


class Blocks:
    """A folder of `pack`ed cells."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npz"

    def has(self, name: str) -> bool:
        """A block that a crash cut short or left empty fails its checksums, and counts as none."""
        try:
            with zipfile.ZipFile(self._path(name)) as block:
                return block.testzip() is None
        except OSError, EOFError, zipfile.BadZipFile:
            return False

    def put(self, name: str, packed: bytes) -> None:
        with open_large(self._path(name)) as file:
            file.write(packed)

    def index(self, name: str) -> CellIndex:
        with np.load(self._path(name)) as arrays:
            return _index(arrays)

    def outlines(self, name: str) -> Outlines:
        with np.load(self._path(name)) as arrays:
            return _outlines(arrays, "outlines")

    def cells(self, name: str, index: CellIndex | None = None) -> Cells:
        with np.load(self._path(name)) as arrays:
            names = arrays["measurements"].tolist()
            return Cells(
                _index(arrays) if index is None else index,
                _outlines(arrays, "outlines"),
                _outlines(arrays, "nuclei"),
                dict(zip(names, arrays["values"], strict=True)),
            )


@contextmanager
def unfinished(project_folder: Path, image_id: int, settings: object) -> Iterator[Blocks]:
    """Open an image's blocks, and remove them once all went well.

    Those of other `settings` are of no use, and go at once. A second run on the image waits.
    """
    folder = project_folder / "qpcells" / "unfinished" / str(image_id)
    own = folder / hashlib.sha256(ascii((FORMAT_VERSION, settings)).encode()).hexdigest()[:20]
    with explained_write(project_folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), thread_local=False):
            if not exists(own):
                shutil.rmtree(folder, ignore_errors=True)
                own.mkdir(parents=True)
            yield Blocks(own)
            shutil.rmtree(folder, ignore_errors=True)


class Found:
    """All the cells of a run, of which only the index is held in memory."""

    def __init__(self, blocks: Blocks, names: Sequence[str]) -> None:
        self._blocks, self._names = blocks, names

    @cached_property
    def _joined(self) -> tuple[CellIndex, NDArray[np.int64]]:
        parts = [self._blocks.index(name) for name in self._names]
        return CellIndex.join(parts), offsets_of(np.array([len(part) for part in parts], int))

    @property
    def index(self) -> CellIndex:
        return self._joined[0]

    def batch_starts(self) -> NDArray[np.int64]:
        """Group the blocks, since few large steps hold the GIL far less than many small ones."""
        starts = self._joined[1][:-1]
        return starts[np.unique(starts // _BATCH_CELLS, return_index=True)[1]]

    def load(self, rows: NDArray[np.intp]) -> Cells:
        """Return the cells at some rising rows of `index`."""
        index, edges = self._joined
        parts, cuts = [], rows.searchsorted(edges)
        for at in np.flatnonzero(np.diff(cuts)).tolist():
            first, own = edges[at], rows[cuts[at] : cuts[at + 1]]
            cells = self._blocks.cells(self._names[at], index.take(np.arange(first, edges[at + 1])))
            parts.append(cells if len(own) == len(cells) else cells.take(own - first))
        return Cells.join(parts)
