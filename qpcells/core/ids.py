"""Object IDs in bulk: a UUID is a row of two unsigned integers, and zeros mean no ID."""

import os
import uuid
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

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


def parse_ids(text: NDArray[np.uint8]) -> Ids:
    """Read (N, 36) characters. A row that is not a UUID gets no ID."""
    nibbles = _NIBBLES[text.take(_DIGITS, axis=1)]
    nibbles[(nibbles == 255).any(axis=1)] = 0
    return _from_bytes(nibbles[:, 0::2] << 4 | nibbles[:, 1::2])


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
    wanted_keys, keys = (
        ids[:, 0] * np.uint64(0x9E3779B97F4A7C15) + ids[:, 1] for ids in (wanted, among)
    )
    keys, rows = np.unique(keys, return_index=True)
    # Searching in sorted order keeps a million look-ups in the cache.
    order = np.argsort(wanted_keys)
    found = np.empty(len(wanted), np.intp)
    found[order] = rows[np.searchsorted(keys, wanted_keys[order]).clip(max=len(keys) - 1)]
    return np.where((among[found] == wanted).all(axis=1) & wanted.any(axis=1), found, -1)
