"""Object IDs in bulk: a UUID is a row of two unsigned integers, and zeros mean no ID."""

import os
import uuid
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled

Ids = NDArray[np.uint64]

_DIGITS = np.array([i for i in range(36) if i not in (8, 13, 18, 23)])
_NIBBLES = np.full(256, 255, np.uint8)
_NIBBLES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _from_bytes(raw: NDArray) -> Ids:
    return np.ascontiguousarray(raw).reshape(-1).view(">u8").astype(np.uint64).reshape(-1, 2)


def new_ids(count: int) -> Ids:
    """Return random version 4 UUIDs."""
    raw = np.frombuffer(bytearray(os.urandom(16 * count)), np.uint8).reshape(-1, 16)
    raw[:, 6] = raw[:, 6] & 0x0F | 0x40
    raw[:, 8] = raw[:, 8] & 0x3F | 0x80
    return _from_bytes(raw)


def ids_of(values: Iterable[uuid.UUID | None]) -> Ids:
    raw = b"".join(value.bytes if value else bytes(16) for value in values)
    return _from_bytes(np.frombuffer(raw, np.uint8))


@compiled
def parse_ids(text: NDArray[np.uint8]) -> Ids:
    """Read (N, 36) characters. A row that is not a UUID gets no ID."""
    ids = np.zeros((len(text), 2), np.uint64)
    for row in range(len(text)):
        seen = 0
        for half in range(2):
            value = np.uint64(0)
            for digit in range(16 * half, 16 * half + 16):
                nibble = _NIBBLES[text[row, _DIGITS[digit]]]
                value, seen = value << np.uint64(4) | np.uint64(nibble), seen | nibble
            ids[row, half] = value
        if seen == 255:
            ids[row] = 0
    return ids


def format_ids(ids: Ids) -> NDArray[np.uint8]:
    """Return (N, 36) characters."""
    text = np.full((len(ids), 36), ord("-"), np.uint8)
    digits = ids.astype(">u8").tobytes().hex().encode()
    text[:, _DIGITS] = np.frombuffer(digits, np.uint8).reshape(-1, 32)
    return text


def id_strings(ids: Ids) -> list[str | None]:
    strings = format_ids(ids).view("S36")[:, 0].astype(str).tolist()
    return [
        text if known else None
        for text, known in zip(strings, ids.max(axis=1).tolist(), strict=True)
    ]


def find_ids(wanted: Ids, among: Ids) -> NDArray[np.intp]:
    """Return the first row of `among` that holds each wanted ID, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    # Random factors keep any file's IDs from crowding one part of the table.
    factors = new_ids(1)[0] | np.uint64(1)
    return _hash_join(np.ascontiguousarray(wanted), np.ascontiguousarray(among), factors)


@compiled
def _hash_join(wanted: Ids, among: Ids, factors: NDArray[np.uint64]) -> NDArray[np.intp]:
    bits = int(np.log2(len(among))) + 2
    table = np.full(1 << bits, -1, np.int32)

    def slot(high: np.uint64, low: np.uint64) -> int:
        mixed = high * factors[0] + low
        at = int(np.intp((mixed ^ mixed >> np.uint64(32)) * factors[1] >> np.uint64(64 - bits)))
        while table[at] >= 0 and (among[table[at], 0] != high or among[table[at], 1] != low):
            at = (at + 1) & (len(table) - 1)
        return at

    for row in range(len(among) - 1, -1, -1):
        if among[row, 0] or among[row, 1]:
            table[slot(among[row, 0], among[row, 1])] = row
    found = np.empty(len(wanted), np.intp)
    for row in range(len(wanted)):
        found[row] = table[slot(wanted[row, 0], wanted[row, 1])]
    return found
