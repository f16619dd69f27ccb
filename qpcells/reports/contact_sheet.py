"""Many labelled fields on one picture, so that a wrong label catches the eye."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qpcells.core.classes import class_colour
from qpcells.core.objects import Colour
from qpcells.core.pixels import Rgb

MOST_FIELDS = 60
_SIDE_PX, _TEXT_PX, _COLUMNS, _DOT_PX = 300, 24, 5, 3


class ContactSheet:
    """Shows an even sample of the fields. What is not fully labelled is greyed."""

    def __init__(self, colours: Mapping[str, Colour]) -> None:
        self._colours, self._font = {**colours, "": (0, 0, 0)}, ImageFont.load_default(15)
        self._tiles: list[Image.Image] = []
        self._counts: Counter[str] = Counter()
        self._seen, self._every = 0, 1

    def add(
        self,
        title: str,
        rgb: Rgb,
        xy_px: np.ndarray,
        names: Sequence[str],
        known: np.ndarray | None,
    ) -> None:
        self._counts.update(names)
        self._seen += 1
        if (self._seen - 1) % self._every:
            return
        if known is not None:
            rgb = np.where(known[..., None], rgb, rgb // 3 + 140)
        scale = _SIDE_PX / max(rgb.shape[:2])
        tile = Image.new("RGB", (_SIDE_PX + 6, _SIDE_PX + _TEXT_PX), "white")
        tile.paste(
            Image.fromarray(rgb).resize(
                [max(round(n * scale), 1) for n in rgb.shape[1::-1]], Image.Resampling.LANCZOS
            )
        )
        pen = ImageDraw.Draw(tile)
        for (x, y), name in zip((xy_px * scale).tolist(), names, strict=True):
            pen.circle((x, y), _DOT_PX, class_colour(name, self._colours), "white")
        pen.text((0, _SIDE_PX + 2), title, "black", self._font)
        self._tiles.append(tile)
        if len(self._tiles) > MOST_FIELDS:
            self._tiles, self._every = self._tiles[::2], 2 * self._every

    def save(self, path: Path) -> None:
        columns, (width, height) = min(max(len(self._tiles), 2), _COLUMNS), self._tiles[0].size
        top = -(-len(self._tiles) // columns) * height + 6
        sheet = Image.new(
            "RGB", (columns * width, top + -(-len(self._counts) // columns) * _TEXT_PX + 6), "white"
        )
        for place, tile in enumerate(self._tiles):
            sheet.paste(tile, (place % columns * width, place // columns * height))
        pen = ImageDraw.Draw(sheet)
        for place, (name, count) in enumerate(self._counts.most_common()):
            x, y = place % columns * width, top + place // columns * _TEXT_PX
            pen.circle((x + 9, y + 9), 8, class_colour(name, self._colours))
            pen.text((x + 24, y), f"{name or 'Unknown class'} ({count:,})", "black", self._font)
        sheet.save(path, "PNG")
