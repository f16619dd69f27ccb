"""Compiled loops over packed records.

A program is a list of steps. Each is a row (literal start, literal length, kind, size): bytes
that must be as in the template, then a gap of one of the kinds below.
"""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.ragged import copy_bytes

FIXED, COUNTED, OWN_HANDLE = 0, 1, 2
"""`size` bytes; an int32 count of `size`-byte items; or the record's `size`-th handle."""

_CHECK, _PATCH, _LOCATE = 0, 1, 2

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]


@compiled
def _differ(first: Bytes, at: int, second: Bytes, start: int, length: int) -> bool:
    bits = np.uint8(0)
    for i in range(length):
        bits |= first[np.uint64(at + i)] ^ second[np.uint64(start + i)]
    return bool(bits)


@compiled
def _walk(
    data: Bytes, at: int, steps: Integers, literals: Bytes, handle: int, mode: int, gaps: Integers
) -> int:
    """Follow a program from `at`. Return where the record ends, or -1 if it does not fit."""
    for index in range(len(steps)):
        start, length, kind, size = (
            steps[index, 0],
            steps[index, 1],
            steps[index, 2],
            steps[index, 3],
        )
        if at + length + (size if kind == FIXED else 4) > len(data):
            return -1
        if mode == _CHECK and _differ(data, at, literals, start, length):
            return -1
        if mode == _PATCH:
            copy_bytes(literals, start, data, at, length)
        at += length
        if kind != FIXED:
            if kind == OWN_HANDLE and mode == _PATCH:
                for i in range(4):
                    data[at + i] = (handle + size) >> (24 - 8 * i) & 0xFF
            number = 0
            for i in range(4):
                number = number * 256 + int(data[at + i])
            if kind == OWN_HANDLE and mode == _CHECK and number != handle + size:
                return -1
            at += 4
            size = number * size if kind == COUNTED else 0
        if mode == _LOCATE:
            gaps[2 * index], gaps[2 * index + 1] = at, size
        at += size
    return at if at <= len(data) else -1


@compiled
def match_records(
    data: Bytes,
    at: int,
    steps: Integers,
    programs: Integers,
    literals: Bytes,
    handle: int,
    found: Integers,
) -> int:
    """Fill `found` with (end, program) of each record from `at` on; return how many there are.

    A row of `programs` is (first step, end step, handles that a record takes).
    """
    program = 0
    for count in range(len(found)):
        end = -1
        for _ in range(len(programs)):  # neighbours are mostly alike, so the last fit goes first
            first, last, handles = programs[program]
            end = _walk(data, at, steps[first:last], literals, handle, _CHECK, found[count])
            if end >= 0:
                found[count, 0], found[count, 1] = end, program
                at, handle = end, handle + handles
                break
            program = (program + 1) % len(programs)
        if end < 0:
            return count
    return len(found)


@compiled
def renumber_records(
    data: Bytes,
    starts: Integers,
    kinds: Integers,
    steps: Integers,
    programs: Integers,
    literals: Bytes,
    handle: int,
) -> int:
    """Overwrite the records' references in place; return the next free handle."""
    for index in range(len(starts)):
        first, last, handles = programs[kinds[index]]
        _walk(data, starts[index], steps[first:last], literals, handle, _PATCH, starts)
        handle += handles
    return handle


@compiled
def fill_records(steps: Integers, values: Bytes, sizes: Integers, data: Bytes) -> None:
    """Fill the gaps of records that lie end to end, but for their handles.

    `sizes` is (steps, records), in bytes, and `values` has the gaps' contents in that order.
    """
    totals = sizes.sum(axis=1)
    at, taken = 0, np.cumsum(totals) - totals
    for record in range(sizes.shape[1]):
        for index in range(len(steps)):
            kind, size = steps[index, 2], sizes[index, record]
            at += steps[index, 1] + 4 * (kind != FIXED)
            if kind == COUNTED:
                for i in range(4):
                    data[at - 4 + i] = size // steps[index, 3] >> (24 - 8 * i) & 0xFF
            copy_bytes(values, taken[index], data, at, size)
            at, taken[index] = at + size, taken[index] + size


@compiled
def locate_gaps(data: Bytes, starts: Integers, steps: Integers, literals: Bytes) -> Integers:
    """Return (records, steps, 2): where each gap's content starts, and its length in bytes."""
    gaps = np.zeros((len(starts), 2 * len(steps)), np.int64)
    for index in range(len(starts)):
        if _walk(data, starts[index], steps, literals, 0, _LOCATE, gaps[index]) < 0:
            raise ValueError("a record changed while it was being read")
    return gaps.reshape(len(starts), len(steps), 2)
