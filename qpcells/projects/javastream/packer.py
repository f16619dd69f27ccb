"""While a stream is read, recognise runs of look-alike objects without parsing each one."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from qpcells.projects.javastream import kernels
from qpcells.projects.javastream.kernels import Integers
from qpcells.projects.javastream.nodes import Descriptor, Instance, Node
from qpcells.projects.javastream.records import CHUNK_BYTES, Records
from qpcells.projects.javastream.template import Template, compile_programs

_MAX_TEMPLATES = 512  # objects that fit none of these are parsed one by one


@dataclass
class _Run:
    records: Records
    handles: Integers
    """Each record's first handle, and the one after the last record."""
    unpacked: dict[int, Node] = field(default_factory=dict)

    def pieces(self) -> list[Records | Node]:
        pieces: list[Records | Node] = []
        first = 0
        for row in [*sorted(self.unpacked), len(self.records)]:
            if row > first:
                pieces.append(self.records[first:row])
            if row in self.unpacked:
                pieces.append(self.unpacked[row])
            first = row + 1
        return pieces


class Packer:
    """Learns a template from each object that had to be parsed, and matches what follows it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._templates: list[Template] = []
        self._known: set[bytes] = set()
        self._runs: list[_Run] = []
        self._holders: dict[int, list[Any]] = {}
        self._window, self._window_start = np.empty(0, np.uint8), 0
        self._found = np.empty((16384, 2), np.int64)

    def pack_after(self, example: Instance, siblings: list[Any], handle: int) -> int:
        """Append the records that follow `example` to `siblings`; return the next handle."""
        self._learn(example)
        position = self._file.tell()
        while self._templates and len(found := self._match(position, handle)):
            ends, kinds = found[:, 0] + self._window_start, found[:, 1].astype(np.int16)
            starts = np.append(position, ends[:-1])
            lengths = (ends - starts).astype(np.int32)
            handles = np.cumsum(np.append(handle, self._programs[1][kinds, 2]))
            run = _Run(Records(self._file, self._templates, kinds, starts, lengths), handles)
            self._runs.append(run)
            siblings.append(run)
            self._holders[id(siblings)] = siblings
            position, handle = int(ends[-1]), int(handles[-1])
        self._file.seek(position)
        return handle

    def unpack(self, handle: int) -> list[Node]:
        """Return the nodes of the record that holds `handle`, which something refers to."""
        index = bisect_right(self._runs, handle, key=lambda run: run.handles[0]) - 1
        if index < 0 or handle >= self._runs[index].handles[-1]:
            return []
        run, position = self._runs[index], self._file.tell()
        row = int(np.searchsorted(run.handles, handle, side="right")) - 1
        unpacked = run.records.unpack(row)
        for own_handle, node in enumerate(unpacked, int(run.handles[row])):
            node.handle = own_handle
        run.unpacked[row] = unpacked[0]
        self._file.seek(position)
        return unpacked

    def finish(self) -> None:
        """Put the records, and the objects unpacked from among them, in their final places."""
        for siblings in self._holders.values():
            siblings[:] = [
                piece
                for item in siblings
                for piece in (item.pieces() if isinstance(item, _Run) else [item])
            ]

    def _learn(self, example: Instance) -> None:
        holds_records = self._runs and self._runs[-1].handles[0] > example.handle
        if len(self._templates) >= _MAX_TEMPLATES or holds_records:
            return
        template = Template(example, lambda node: node.handle < example.handle)
        identity = template.steps.tobytes() + template.literals(_handle).tobytes()
        if identity in self._known or any(isinstance(node, Descriptor) for node in template.own):
            return
        self._known.add(identity)
        self._templates.append(template)
        self._programs = compile_programs(self._templates, _handle)

    def _match(self, position: int, handle: int) -> Integers:
        left = self._window_start + len(self._window) - position
        if left < CHUNK_BYTES // 16 and len(self._window) in (0, CHUNK_BYTES):
            self._file.seek(position)
            self._window = np.frombuffer(bytearray(self._file.read(CHUNK_BYTES)), np.uint8)
            self._window_start = position
        at = position - self._window_start
        count = kernels.match_records(self._window, at, *self._programs, handle, self._found)
        return self._found[:count]


def _handle(node: Node) -> int:
    return node.handle
