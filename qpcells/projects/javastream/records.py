"""Sibling objects that stay in a file, at a few bytes of memory each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from qpcells.core.ragged import gather
from qpcells.projects.javastream import kernels
from qpcells.projects.javastream.kernels import Bytes, Integers
from qpcells.projects.javastream.nodes import DamagedStreamError, Node
from qpcells.projects.javastream.template import Template, compile_programs
from qpcells.projects.javastream.writer import Writer

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Records:
    """Objects that each fit one of `templates`, at rising places in `file`."""

    file: BinaryIO
    templates: Sequence[Template]
    kinds: NDArray[np.int16]
    starts: Integers
    lengths: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> Records:
        return replace(
            self, kinds=self.kinds[rows], starts=self.starts[rows], lengths=self.lengths[rows]
        )

    def census(self) -> Iterator[tuple[Template, int]]:
        """Yield each template in use, and how many records fit it."""
        for kind, count in enumerate(np.bincount(self.kinds)):
            if count:
                yield self.templates[kind], int(count)

    def chunks(self) -> Iterator[tuple[Records, Bytes, Integers]]:
        """Yield a few megabytes at a time: the records, their bytes, and their places in those."""
        first = 0
        while first < len(self):
            origin = self.starts[first]
            part = self[first : np.searchsorted(self.starts, origin + CHUNK_BYTES)]
            data = np.empty(part.starts[-1] + part.lengths[-1] - origin, np.uint8)
            self.file.seek(origin)
            if self.file.readinto(data) < len(data):  # type: ignore[attr-defined]
                raise DamagedStreamError("it changed while it was being read")
            yield part, data, part.starts - origin
            first += len(part)

    def unpack(self, row: int) -> list[Node]:
        """Return one record's nodes in handle order, the object itself first."""
        _, data, starts = next(self[row : row + 1].chunks())
        template = self.templates[self.kinds[row]]
        return template.unpack(data, template.gaps(data, starts)[0])

    def write(self, writer: Writer) -> None:
        first = 0
        for row in np.sort(np.unique(self.kinds, return_index=True)[1]):
            # The first record to need a shared node has to define it, so it cannot be copied.
            template = self.templates[self.kinds[row]]
            if not all(writer.is_defined(node) for _, node in template.references):
                self[first:row]._copy(writer)
                writer.item(self.unpack(row)[0])
                first = row + 1
        self[first:]._copy(writer)

    def _copy(self, writer: Writer) -> None:
        for part, data, starts in self.chunks():
            used, kinds = np.unique(part.kinds, return_inverse=True)
            programs = compile_programs(
                [self.templates[k] for k in used], writer.handles.__getitem__
            )
            writer.next_handle = kernels.renumber_records(
                data, starts, kinds, *programs, writer.next_handle
            )
            lengths = part.lengths.astype(np.int64)
            writer.file.write(
                (data if lengths.sum() == len(data) else gather(data, starts, lengths)).data
            )


@dataclass(frozen=True, eq=False)
class Deferred:
    """Siblings that are made only as they are written, and so need no file of their own."""

    count: int
    make: Callable[[], Iterable[Records | Node]]

    def __len__(self) -> int:
        return self.count

    def write(self, writer: Writer) -> None:
        for item in self.make():
            writer.item(item)
