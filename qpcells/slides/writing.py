"""Write a pyramidal OME-TIFF of any size, a block at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
import tifffile

from qpcells.core.images import PixelSize
from qpcells.core.pixels import Rgb

BLOCK_PX = 1024
_TILE_PX, _SHRINK = 512, 4
_BAND_BLOCKS = 4


def blocks(width: int, height: int) -> list[tuple[int, int, int, int]]:
    """Return boxes in narrow bands, so that what neighbours share can stay in a small cache."""
    band = _BAND_BLOCKS * BLOCK_PX
    return [
        (x, y, min(BLOCK_PX, width - x), min(BLOCK_PX, height - y))
        for left in range(0, width, band)
        for y in range(0, height, BLOCK_PX)
        for x in range(left, min(left + band, width), BLOCK_PX)
    ]


class _Level:
    """A level's tiles in a scratch file, since a TIFF takes them only row by row."""

    def __init__(self, file: BinaryIO, width: int, height: int) -> None:
        self.width, self.height, self._file = width, height, file
        self.grid = -(-height // _TILE_PX), -(-width // _TILE_PX)
        self._offsets: dict[tuple[int, int], int] = {}

    def put(self, left: int, top: int, rgb: Rgb) -> None:
        for y in range(0, len(rgb), _TILE_PX):
            for x in range(0, rgb.shape[1], _TILE_PX):
                self._offsets[(top + y) // _TILE_PX, (left + x) // _TILE_PX] = self._file.seek(
                    0, os.SEEK_END
                )
                np.save(self._file, rgb[y : y + _TILE_PX, x : x + _TILE_PX])

    def tile(self, row: int, column: int) -> Rgb:
        self._file.seek(self._offsets[row, column])
        return np.load(self._file)

    def tiles(self) -> Iterator[Rgb]:
        return (self.tile(row, column) for row, column in np.ndindex(self.grid))

    def smaller(self) -> _Level:
        level = _Level(self._file, self.width // _SHRINK, self.height // _SHRINK)
        for place in np.ndindex(level.grid):
            rows, columns = (
                range(_SHRINK * at, min(_SHRINK * (at + 1), n))
                for at, n in zip(place, self.grid, strict=True)
            )
            whole = np.vstack([np.hstack([self.tile(r, c) for c in columns]) for r in rows])
            height, width = (side // _SHRINK for side in whole.shape[:2])
            small = cv2.resize(
                whole[: _SHRINK * height, : _SHRINK * width],
                (width, height),
                interpolation=cv2.INTER_AREA,
            )
            level.put(place[1] * _TILE_PX, place[0] * _TILE_PX, np.asarray(small, np.uint8))
        return level


def write_ome_tiff(
    path: Path,
    pictures: Iterable[Rgb],
    width: int,
    height: int,
    size: PixelSize,
    about: str,
    scratch: BinaryIO,
) -> None:
    """`pictures` are those of `blocks`, in that order."""
    levels = [_Level(scratch, width, height)]
    for (left, top, _, _), rgb in zip(blocks(width, height), pictures, strict=True):
        levels[0].put(left, top, rgb)
    while (
        max(levels[-1].width, levels[-1].height) > 2 * _TILE_PX
        and min(levels[-1].width, levels[-1].height) >= _SHRINK
    ):
        levels.append(levels[-1].smaller())
    metadata = {
        "axes": "YXS",
        "Description": about,
        "PhysicalSizeX": size.width_um,
        "PhysicalSizeY": size.height_um,
    }
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level in levels:
            tiff.write(
                level.tiles(),
                shape=(level.height, level.width, 3),
                dtype="uint8",
                tile=(_TILE_PX, _TILE_PX),
                photometric="rgb",
                compression="zlib",
                compressionargs={"level": 2},
                predictor=True,
                buffersize=64 << 20,
                **(
                    {"subifds": len(levels) - 1, "metadata": metadata}
                    if level is levels[0]
                    else {"subfiletype": 1}
                ),
            )
