"""Timing, and the large inputs."""

import os
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile

DATA = Path(__file__).parents[2] / "shared" / "data"
_TILE_PX = 256
_CROWDED_NUCLEI = 600  # in 512 x 512 pixels


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    printed: str

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s wall {self.cpu_s:6.2f} s CPU {self.peak_mb:6.0f} MB"


def measured(*command: object, env: dict[str, str] | None = None) -> Cost:
    """Run a command, and count its children's time with its own. Linux only."""
    # A small go-between, since a child's peak memory starts from its parent's.
    probe = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "u = r.getrusage(r.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss / 1024)"
    )
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", probe, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    printed, _, usage = done.stdout.rstrip().rpartition("\n")
    return Cost(time.perf_counter() - started, *map(float, usage.split()), printed)


def qpcells(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    return measured(sys.executable, "-m", "qpcells", *arguments, env=env)


def _nuclei_in_corner(labels: Path) -> int:
    return int((np.loadtxt(labels, delimiter=",", skiprows=1, usecols=(1, 2)) < 512).all(1).sum())


def write_dense_slide(
    path: Path, area_mm2: float, pixel_um: float = 0.5, codec: str = "jpeg", crowded: bool = False
) -> float:
    """Fill a pyramid with Lizard's test fields, edge to edge. Return its exact area."""
    zoom = round(0.5 / pixel_um)
    blocks = []
    for file in sorted((DATA / "he/lizard/test").glob("*.jpg")):
        if crowded and _nuclei_in_corner(file.with_suffix(".csv")) < _CROWDED_NUCLEI:
            continue
        rgb = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)[:512, :512]
        if rgb.shape[:2] == (512, 512):
            blocks.append(cv2.resize(rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC))
    return write_mosaic(path, blocks, area_mm2, pixel_um, codec)


def write_mosaic(
    path: Path, blocks: list, area_mm2: float, pixel_um: float, codec: str = "jpeg"
) -> float:
    """Fill a pyramid with square pictures, edge to edge. Return its exact area."""
    side = len(blocks[0])
    across = int(np.ceil(np.sqrt(area_mm2) * 1000 / (side * pixel_um)))
    layout = np.fromiter(cycle(range(len(blocks))), int, across**2).reshape(across, across)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step in (1, 4, 16):
            small = np.stack(
                [cv2.resize(b, (side // step,) * 2, interpolation=cv2.INTER_AREA) for b in blocks]
            )
            tiff.write(
                _tiles(small, layout, codec),
                shape=(across * side // step,) * 2 + (3,),
                dtype="uint8",
                tile=(_TILE_PX, _TILE_PX),
                photometric="ycbcr" if codec == "jpeg" else "rgb",
                subsampling=(2, 2) if codec == "jpeg" else None,
                compression=codec,
                subfiletype=int(step > 1),
                resolution=(1e4 / pixel_um / step,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return (across * side * pixel_um / 1000) ** 2


def _tiles(blocks: np.ndarray, layout: np.ndarray, codec: str) -> object:
    side, encoded = blocks.shape[1], {}
    for top in range(0, len(layout) * side, _TILE_PX):
        for left in range(0, len(layout) * side, _TILE_PX):
            y, x = (
                np.arange(start, start + _TILE_PX).clip(max=len(layout) * side - 1)
                for start in (top, left)
            )
            which = layout[np.ix_(y // side, x // side)]
            key = (which[::32, ::32].tobytes(), top % side, left % side)
            if key not in encoded:
                rgb = blocks[which, (y % side)[:, None], x % side]
                encoded[key] = (
                    imagecodecs.jpeg_encode(rgb, level=80)
                    if codec == "jpeg"
                    else imagecodecs.jpeg2k_encode(rgb, level=38, codecformat="j2k")
                )
            yield encoded[key]
