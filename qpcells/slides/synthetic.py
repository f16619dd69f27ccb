"""Render H&E-like tissue at 0.5 µm a pixel, for the demo and the tests. It is not real."""

from pathlib import Path

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

_HAEMATOXYLIN, _EOSIN = np.array([0.62, 0.74, 0.26]), np.array([0.10, 0.92, 0.30])
_GLASS = np.array([244, 243, 246])
_GLAND_SPACING_PX = 190
_DARKNESS = {"Tumor": 0.62, "Lymphocyte": 1.15, "Fibroblast": 0.7}
_BITS = 3


class _Canvas:
    def __init__(self, width: int, height: int, seed: int) -> None:
        self.rng, self.size = np.random.default_rng(seed), (width, height)
        self.haematoxylin = np.full((height, width), 0.07, np.float32)
        self.eosin = np.zeros((height, width), np.float32)
        self.taken = np.zeros((height, width), np.uint8)
        self.centres: list[tuple[float, float]] = []
        self.names: list[str] = []

    def noise(self, grain_px: float) -> NDArray[np.float32]:
        knots = [int(side / grain_px) + 2 for side in reversed(self.size)]
        noise = self.rng.standard_normal(knots, np.float32)
        return np.asarray(cv2.resize(noise, self.size, interpolation=cv2.INTER_CUBIC), np.float32)

    @staticmethod
    def ellipse(
        layer: NDArray,
        x: float,
        y: float,
        a: float,
        b: float,
        turn: float,
        value: float,
        line: int = -1,
    ) -> None:
        x, y, a, b = (round(length * 2**_BITS) for length in (x - 0.5, y - 0.5, a, b))
        cv2.ellipse(
            layer, (x, y), (a, b), np.degrees(turn), 0, 360, (value,), line, cv2.LINE_8, _BITS
        )

    def nucleus(self, x: float, y: float, a: float, b: float, turn: float, name: str) -> None:
        darkness = _DARKNESS[name] * self.rng.uniform(0.85, 1.15)
        self.ellipse(self.haematoxylin, x, y, a, b, turn, darkness)
        self.ellipse(self.haematoxylin, x, y, a - 0.5, b - 0.5, turn, max(darkness, 0.85), line=1)
        self.ellipse(self.eosin, x, y, a, b, turn, 0.12)
        self.ellipse(self.taken, x, y, a + 7, b + 7, turn, 1)
        self.centres.append((x, y))
        self.names.append(name)

    def gland(self, x: float, y: float) -> None:
        radius = self.rng.uniform(55, 75)
        self.ellipse(self.taken, x, y, radius + 9, radius + 9, 0, 1)
        for share, haematoxylin, eosin in ((1, 0.27, 0.26), (0.62, 0.17, 0.27), (0.22, 0.02, 0.02)):
            self.ellipse(self.haematoxylin, x, y, radius * share, radius * share, 0, haematoxylin)
            self.ellipse(self.eosin, x, y, radius * share, radius * share, 0, eosin)
        for turn in self.rng.uniform(0, 2 * np.pi, 7):
            for layer in (self.haematoxylin, self.eosin):  # a goblet of pale mucus
                self.ellipse(
                    layer,
                    x + 0.42 * radius * np.cos(turn),
                    y + 0.42 * radius * np.sin(turn),
                    12,
                    8,
                    turn,
                    0.05,
                )
        for turn in np.linspace(0, 2 * np.pi, int(radius * 0.42), endpoint=False):
            out = radius - self.rng.uniform(11, 15)
            self.nucleus(
                x + out * np.cos(turn),
                y + out * np.sin(turn),
                self.rng.uniform(7.5, 10),
                4.3,
                turn,
                "Tumor",
            )


def render_section(
    width: int, height: int, seed: int = 0
) -> tuple[Rgb, NDArray[np.float64], list[str]]:
    """Return a piece of glandular tissue on glass, and its nuclei's (N, 2) centres and kinds."""
    canvas = _Canvas(width, height, seed)
    rng, y, x = canvas.rng, *np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    tissue = (np.hypot(x, y) + 0.04 * canvas.noise(200) < 0.85).astype(np.uint8)
    depth = cv2.distanceTransform(np.pad(tissue, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    fibres = cv2.blur(canvas.noise(2.5), (13, 1))
    canvas.eosin[:] = np.clip(0.22 + 0.16 * fibres + 0.04 * canvas.noise(40), 0.02, None)

    for row, top in enumerate(range(0, height, int(_GLAND_SPACING_PX * 0.87))):
        for left in range(row % 2 * _GLAND_SPACING_PX // 2, width, _GLAND_SPACING_PX):
            if depth[top, left] > 110 and rng.random() < 0.8:
                canvas.gland(left + rng.uniform(-12, 12), top + rng.uniform(-12, 12))
    crowded = canvas.noise(220) > 0.5
    for column, row in (rng.random((width * height // 110, 2)) * (width, height)).astype(int):
        if depth[row, column] < 16 or canvas.taken[row, column]:
            continue
        if crowded[row, column] or rng.random() < 0.02:
            radius = rng.uniform(4.2, 5.2)
            canvas.nucleus(column, row, radius, radius * 0.92, rng.uniform(0, np.pi), "Lymphocyte")
        elif rng.random() < 0.06:
            canvas.nucleus(
                column,
                row,
                rng.uniform(8, 12),
                rng.uniform(2.4, 3.4),
                rng.normal(0, 0.3),
                "Fibroblast",
            )

    haematoxylin = canvas.haematoxylin * (1 + 0.16 * canvas.noise(1.6)) * tissue
    eosin = canvas.eosin * (1 + 0.12 * canvas.noise(2)) * tissue
    density = haematoxylin[..., None] * _HAEMATOXYLIN.astype(np.float32) + eosin[
        ..., None
    ] * _EOSIN.astype(np.float32)
    light = _GLASS.astype(np.float32) * 10 ** -np.asarray(cv2.GaussianBlur(density, (0, 0), 0.7))
    return (
        np.clip(light, 0, 255).round().astype(np.uint8),
        np.array(canvas.centres).reshape(-1, 2),
        canvas.names,
    )


def write_pyramid(path: Path, rgb: Rgb, pixel_um: float, compression: str = "jpeg") -> None:
    """Save a tiled, pyramidal TIFF that OpenSlide and so QuPath can open."""
    with tifffile.TiffWriter(path) as tiff:
        for level, step in enumerate((1, 4)):
            whole = rgb[: len(rgb) // step * step, : rgb.shape[1] // step * step]
            tiff.write(
                cv2.resize(whole, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                photometric="rgb",
                compression=compression,
                subfiletype=level,
                description="Synthetic, rendered by qpcells" if level == 0 else None,
                resolution=(1e4 / pixel_um / step,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
