"""Cells drawn over their pixels."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qpcells.core.cells import Cells
from qpcells.core.classes import UNCLASSIFIED, class_colour
from qpcells.core.files import replacing
from qpcells.core.objects import Colour
from qpcells.core.pixels import Rgb

_ZOOM, _OVERSAMPLE = 2, 2
_LINE_PX, _COLUMNS = 30, 3


def write_overlay(
    path: Path,
    rgb: Rgb,
    corner_px: tuple[int, int],
    batches: Iterable[Cells],
    colours: Mapping[str, Colour],
    title: str,
) -> None:
    """Draw outlines on full-resolution pixels that start at `corner_px`, with a legend below."""
    size, factor = np.array(rgb.shape[1::-1]), _ZOOM * _OVERSAMPLE
    picture = Image.fromarray(rgb).resize(tuple(size * factor), Image.Resampling.BICUBIC)
    pen, counts = ImageDraw.Draw(picture), Counter[str]()
    for batch in batches:
        cells = batch.take(
            ((batch.index.xy_px >= corner_px) & (batch.index.xy_px < corner_px + size)).all(axis=1)
        )
        counts.update(cells.index.class_counts())
        rings = np.split(
            (cells.outlines.vertices - corner_px) * factor, cells.outlines.offsets[1:-1]
        )
        for ring, row in zip(rings, cells.index.class_index, strict=False):
            colour = class_colour(cells.index.class_names[row], colours)
            pen.line(
                np.vstack([ring, ring[:1]]).ravel().tolist(),
                colour,
                width=2 * _OVERSAMPLE,
                joint="curve",
            )

    width, height = (size * _ZOOM).tolist()
    page = Image.new(
        "RGB", (width, height + _LINE_PX * (2 + (len(counts) - 1) // _COLUMNS) + 16), "white"
    )
    page.paste(picture.reduce(_OVERSAMPLE))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    pen.text((12, height + 10), title, "black", font)
    for place, (name, count) in enumerate(counts.most_common()):
        x, y = (
            12 + place % _COLUMNS * width // _COLUMNS,
            height + 10 + (1 + place // _COLUMNS) * _LINE_PX,
        )
        pen.ellipse((x, y + 2, x + 18, y + 20), class_colour(name, colours))
        pen.text((x + 28, y), f"{name or UNCLASSIFIED} ({count})", "black", font)
    with replacing(path) as partial:
        page.save(partial, "PNG")
