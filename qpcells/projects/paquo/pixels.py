"""Pixels from QuPath's own image servers, for what Python cannot open."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb
from qpcells.projects.paquo.session import JvmError, Session
from qpcells.projects.qpproj import stored_description

_SEGMENT_PX = 1024
_keys = itertools.count()


def _relocated(part: Any, find: Callable[[str], Path]) -> Any:
    if isinstance(part, list):
        return [_relocated(item, find) for item in part]
    if not isinstance(part, dict):
        return part
    moved = {key: _relocated(value, find) for key, value in part.items()}
    if str(part.get("uri")).lower().startswith("file:"):
        moved["uri"] = find(part["uri"]).as_uri()
    return moved


class QuPathReader(Reader):
    """Works in QuPath's coordinates, with every wrapping server already applied."""

    def __init__(self, session: Session, image: ImageEntry, find: Callable[[str], Path]) -> None:
        self._session, self._key = session, next(_keys)
        try:
            seen = session.call(
                "open_server",
                self._key,
                json.dumps(_relocated(image.builder, find)),
                _SEGMENT_PX**2,
            )
        except JvmError as error:
            raise QpcellsError(
                f"QuPath cannot open it either: {error}. Check that it opens in QuPath itself."
            ) from error
        original, shown = stored_description(seen["original"]), stored_description(seen["shown"])
        if (original.width, original.height) != (shown.width, shown.height):
            self.close()
            raise QpcellsError(
                f"The project says that it is {shown.width} x {shown.height} pixels, but QuPath "
                f"reads its slide as {original.width} x {original.height}. Check that this is "
                "the right file."
            )
        self.description = shown if shown.is_rgb else replace(shown, dtype="float32")
        self.channels_together = 3 if shown.is_rgb else 1

    def segment_size(self, level: int) -> tuple[int, int]:
        return _SEGMENT_PX, _SEGMENT_PX

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        argb = self._region(("read_region",), level, plane, column, row, np.uint32(0xFFFFFFFF))
        return argb.astype(">u4").view(np.uint8).reshape(*argb.shape, 4)[..., 1:]

    def part(self, level: int, plane: Plane, column: int, row: int, number: int) -> NDArray:
        if self.description.is_rgb:
            return self.segment(level, plane, column, row)
        return self._region(("read_channel", number), level, plane, column, row, np.float32(0))[
            ..., None
        ]

    def _region(
        self, call: tuple, level: int, plane: Plane, column: int, row: int, blank: np.generic
    ) -> NDArray:
        downsample = self.description.levels[level].downsample
        span = _SEGMENT_PX * downsample
        x, y = round(column * span), round(row * span)
        size = (
            min(round(span), self.description.width - x),
            min(round(span), self.description.height - y),
        )
        try:
            answer = self._session.call(
                call[0], self._key, *call[1:], downsample, x, y, *size, *plane
            )
        except JvmError as error:
            raise OSError(str(error)) from error
        pixels = np.full((_SEGMENT_PX, _SEGMENT_PX), blank)
        if answer:
            read = np.frombuffer(answer[1], blank.dtype).reshape(-1, answer[0])[
                :_SEGMENT_PX, :_SEGMENT_PX
            ]
            pixels[: len(read), : read.shape[1]] = read
        return pixels

    def close(self) -> None:
        with suppress(JvmError):
            self._session.call("close_server", self._key)
