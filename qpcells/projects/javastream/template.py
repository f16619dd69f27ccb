"""The bytes that many objects share, with gaps for the numbers and IDs in which they differ."""

import copy
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.projects.javastream import kernels
from qpcells.projects.javastream.kernels import Bytes, Integers
from qpcells.projects.javastream.nodes import (
    EnumConstant,
    Instance,
    Leaf,
    Node,
    ObjectArray,
    Primitive,
    PrimitiveArray,
    String,
)
from qpcells.projects.javastream.writer import Writer

_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _varies(leaf: Leaf) -> bool:
    """Whatever gives an object its meaning (names, flags, planes, child counts) may not vary."""
    if isinstance(leaf, String):
        return bool(_UUID.fullmatch(leaf.data))
    if isinstance(leaf, Primitive):
        return leaf.field.code in "DFJ" or leaf.field.name == "nVertices"
    return isinstance(leaf, PrimitiveArray) or len(leaf.data) == 8


class _Tracer(Writer):
    def __init__(self, is_shared: Callable[[Node], bool]) -> None:
        self.literals = io.BytesIO()
        super().__init__(self.literals)
        self.is_shared = is_shared
        self.next_handle = 0
        self.steps: list[tuple[int, int, int, int]] = []
        self.leaves: dict[Leaf, int] = {}
        self.references: list[tuple[int, Node]] = []

    def gap(self, kind: int, size: int) -> None:
        start = sum(self.steps[-1][:2]) if self.steps else 0
        self.steps.append((start, self.literals.tell() - start, kind, size))

    def is_defined(self, node: Node) -> bool:
        return node in self.handles or self.is_shared(node)

    def reference(self, node: Node) -> None:
        if node in self.handles:
            self.gap(kernels.OWN_HANDLE, self.handles[node])
        else:
            self.references.append((self.literals.tell(), node))
            self.literals.write(bytes(4))

    def leaf(self, leaf: Leaf) -> None:
        if not _varies(leaf):
            super().leaf(leaf)
            return
        self.leaves[leaf] = len(self.steps)
        if isinstance(leaf, PrimitiveArray):
            self.gap(kernels.COUNTED, leaf.item_size)
        else:
            self.gap(kernels.FIXED, len(leaf.data))


class Template:
    """Stands for every object that differs from `example` only in its `leaves`."""

    def __init__(self, example: Instance, is_shared: Callable[[Node], bool]) -> None:
        """`is_shared` tells the nodes that records refer to from those that each one holds."""
        tracer = _Tracer(is_shared)
        tracer.item(example)
        tracer.gap(kernels.FIXED, 0)
        self.example = example
        self.own = list(tracer.handles)
        self.leaves = tracer.leaves
        self.references = tracer.references
        self.steps = np.array(tracer.steps, np.int64)
        self._literals = tracer.literals.getvalue()

    def literals(self, handle_of: Callable[[Node], int]) -> Bytes:
        """Return the shared bytes, with references numbered for one stream."""
        literals = bytearray(self._literals)
        for position, node in self.references:
            literals[position : position + 4] = handle_of(node).to_bytes(4)
        return np.frombuffer(literals, np.uint8)

    def gaps(self, data: Bytes, starts: Integers) -> Integers:
        """Return (records, steps, 2): the start and length of each gap. See `leaves`."""
        return kernels.locate_gaps(data, starts, self.steps, data)

    def unpack(self, data: Bytes, gaps: Integers) -> list[Node]:
        """Return the nodes of one record in handle order, the object itself first."""
        copies: dict[Any, Any] = {item: copy.copy(item) for item in {*self.own, *self.leaves}}
        for node in copies.values():
            if isinstance(node, Instance):
                node.levels = [[copies.get(item, item) for item in level] for level in node.levels]
            elif isinstance(node, ObjectArray):
                node.items = [copies.get(item, item) for item in node.items]
            elif isinstance(node, EnumConstant):
                node.name = copies.get(node.name, node.name)
        for leaf, step in self.leaves.items():
            start, length = gaps[step]
            copies[leaf].data = data[start : start + length].tobytes()
        return [copies[node] for node in self.own]

    def fill(
        self, count: int, columns: Mapping[Leaf, tuple[NDArray, Integers | int]]
    ) -> tuple[Bytes, Integers]:
        """Make records and return their bytes and lengths. The shared bytes come on writing.

        `columns` gives each leaf's big-endian values, and each record's share of their bytes.
        """
        sizes, values = np.zeros((len(self.steps), count), np.int64), []
        for leaf, step in self.leaves.items():
            column, sizes[step] = columns[leaf]
            values.append(np.ascontiguousarray(column).reshape(-1).view(np.uint8))
        shared = len(self._literals) + 4 * np.count_nonzero(self.steps[:, 2] != kernels.FIXED)
        lengths = sizes.sum(axis=0) + shared
        data = np.zeros(lengths.sum(), np.uint8)
        kernels.fill_records(self.steps, np.concatenate(values), sizes, data)
        return data, lengths


def compile_programs(
    templates: Sequence[Template], handle_of: Callable[[Node], int]
) -> tuple[Integers, Integers, Bytes]:
    """Join templates into the (steps, programs, literals) that the kernels take."""
    literals = [template.literals(handle_of) for template in templates]
    steps, programs, literal_start, first = [], [], 0, 0
    for template, own_literals in zip(templates, literals, strict=True):
        steps.append(template.steps + np.array([literal_start, 0, 0, 0]))
        programs.append((first, first + len(template.steps), len(template.own)))
        first += len(template.steps)
        literal_start += len(own_literals)
    return np.concatenate(steps), np.array(programs, np.int64), np.concatenate(literals)
