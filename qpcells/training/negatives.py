"""Rendered things that are not nuclei: glass, red cells, ink, dust, pigment and folds."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.core.fluorescence import Brightness, as_picture
from qpcells.core.images import ImageType

_INKS = np.array(
    [(20, 20, 25), (25, 50, 150), (20, 110, 190), (20, 120, 80), (50, 150, 140), (200, 40, 40)]
)
_SUBPIXEL_BITS = 3


def add_negatives(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
    stain: ImageType,
    zoom: float = 1,
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Draw at most one kind of artefact on a square crop; also say which nuclei still show."""
    size = len(rgb)
    visible = np.ones(len(xy_px), bool)
    kind, ihc = rng.random(), stain is ImageType.IHC
    if stain is ImageType.FLUORESCENCE:
        return (_bare_noise(size, rng), ~visible) if kind < 0.03 else (rgb, visible)
    if kind < 0.06:
        glass = rng.uniform(225, 252) + rng.normal(0, 3, 3)
        ink = _INKS[rng.integers(len(_INKS))] * rng.uniform(0.6, 1.2) + rng.normal(0, 10, 3)
        patch = smooth_noise(size, 3, rng) > rng.uniform(-1.5, 0.5)
        visible = ~patch[tuple(np.clip(xy_px[:, ::-1].astype(int), 0, size - 1).T)]
        cover = patch.astype(np.uint8) * 255
        for (x, y), radius, shown in zip(xy_px, radius_px, visible, strict=True):
            # A nucleus is hidden whole or not at all, so that its label stays true.
            _ellipse(cover, x, y, 1.3 * radius + 1, 1.3 * radius + 1, 0, 0 if shown else 255)
        if rng.random() < 0.5:
            rgb = _blend(rgb, glass, cover)
        else:
            grain = smooth_noise(size, int(rng.integers(8, 50)), rng) * rng.uniform(0.1, 0.6)
            density = np.exp(grain)[..., None] * np.log(np.clip(ink, 5, 250) / 255)
            rgb = _blend(rgb, 255 * np.exp(density * rng.uniform(0.4, 1.1)), cover)
        if rng.random() < 0.6:
            rgb = _add_specks(rgb, xy_px[visible], radius_px[visible], rng, ihc, zoom)
    elif kind < 0.10:
        rgb = _add_specks(rgb, xy_px, radius_px, rng, ihc, zoom)
    elif kind < 0.15:
        rgb = (_add_pigment if ihc else _add_red_cells)(rgb, xy_px, radius_px, rng, zoom)
    elif kind < 0.22 and ihc:
        rgb = (_add_fold if kind < 0.18 else _add_wash)(rgb, rng)
    elif kind < 0.4 and ihc:
        return _cut_off(rgb, xy_px, rng)
    return rgb, visible


def _cut_off(
    rgb: NDArray[np.uint8], xy_px: NDArray, rng: Generator
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """End the picture early. A cell that is cut counts only if its centre is still in it."""
    axis, end, rgb = int(rng.integers(2)), int(rng.uniform(0.55, 0.9) * len(rgb)), rgb.copy()
    flipped = rng.random() < 0.5
    rgb.swapaxes(0, 1 - axis)[:: -1 if flipped else 1][end:] = 255
    return rgb, (len(rgb) - xy_px[:, axis] if flipped else xy_px[:, axis]) < end


def _add_specks(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
    ihc: bool,
    zoom: float,
) -> NDArray[np.uint8]:
    """Draw grey or brown dust, or drops of ink in colours that no nucleus has."""
    colour = rng.uniform(10, 130) * np.array([1, rng.uniform(0.9, 1.1), rng.uniform(0.7, 1)])
    if ihc:  # a brown or blue speck could pass for a cell
        colour = colour[[0, 0, 0]] * rng.uniform(0.95, 1.05, 3)
    if rng.random() < 0.3:
        colour = _INKS[rng.integers(2 + ihc, 5)] * rng.uniform(0.6, 1.2)
    cover = np.zeros(rgb.shape[:2], np.uint8)
    for x, y in _free_spots(rng.uniform(0, len(rgb), (12, 2)), xy_px, radius_px + 8 * zoom):
        radius = rng.uniform(1, 6 * zoom)
        for dx, dy in rng.normal(0, radius / 2, (rng.integers(1, 4), 2)):
            short = radius * rng.uniform(0.3, 1)
            _ellipse(cover, x + dx, y + dy, radius, short, rng.uniform(0, 180), 235)
    return _blend(rgb, colour, cover, blur_px=rng.uniform(0.5, 2))


def _add_red_cells(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
    zoom: float,
) -> NDArray[np.uint8]:
    colour = np.array([rng.uniform(175, 240), rng.uniform(35, 100), rng.uniform(65, 125)])
    spots = rng.uniform(0, len(rgb), 2) + rng.normal(0, rng.uniform(12, 45) * zoom, (40, 2))
    cover = np.zeros(rgb.shape[:2], np.uint8)
    for x, y in _free_spots(spots, xy_px, radius_px + 6 * zoom):
        radius, flat, angle = rng.uniform(4, 6.5) * zoom, rng.uniform(0.45, 1), rng.uniform(0, 180)
        for scale, opacity in ((1.15, 60), (1, 240), (0.4, rng.uniform(130, 240))):
            _ellipse(cover, x, y, radius * scale, radius * scale * flat, angle, opacity)
    return _blend(rgb, colour, cover)


def _add_pigment(
    rgb: NDArray[np.uint8], xy_px: NDArray, radius_px: NDArray, rng: Generator, zoom: float
) -> NDArray[np.uint8]:
    """Scatter granules, from the gold of haemosiderin to the black of soot."""
    colour = np.array([1, rng.uniform(0.65, 0.95), rng.uniform(0.3, 0.8)]) * rng.uniform(15, 170)
    spots = rng.uniform(0, len(rgb), (3, 1, 2)) + rng.normal(0, rng.uniform(3, 25), (3, 20, 2))
    cover = np.zeros(rgb.shape[:2], np.uint8)
    for x, y in _free_spots(spots.reshape(-1, 2), xy_px, radius_px + 2):
        long, short = rng.uniform(0.4, 1.6, 2) * zoom
        _ellipse(cover, x, y, long, short, rng.uniform(0, 180), 240)
    return _blend(rgb, colour, cover, blur_px=0.5)


def _add_fold(rgb: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Darken a band with streaks of more tissue, out of focus, through which cells still show."""
    size = len(rgb)
    turn = cv2.getRotationMatrix2D((size / 2, size / 2), rng.uniform(0, 180), 1.5)
    across = np.abs(np.arange(size) - rng.uniform(0.3, 0.7) * size + 3 * smooth_noise(size, 4, rng))
    streaks = cv2.blur(smooth_noise(size, size // 3, rng), (1, size // 4))
    band = np.clip((rng.uniform(5, 30) - across) / 2, 0, 1) * np.exp(np.asarray(streaks))
    hue = np.array([rng.uniform(0.7, 1.1), 1, rng.uniform(0.5, 1)]) * rng.uniform(0.3, 1.1)
    return _absorb(rgb, cv2.warpAffine(band.astype(np.float32), turn, (size, size)), hue)


def _add_wash(rgb: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Pour brown stain over a patch that is far larger than a cell."""
    patch = np.clip(smooth_noise(len(rgb), int(rng.integers(2, 5)), rng) * rng.uniform(1, 4), 0, 1)
    grain = np.exp(rng.uniform(0, 0.3) * smooth_noise(len(rgb), len(rgb) // 3, rng))
    hue = np.array([rng.uniform(0.4, 0.75), 1, rng.uniform(1.1, 1.8)]) * rng.uniform(0.15, 0.7)
    return _absorb(rgb, patch * grain, hue)


def _absorb(rgb: NDArray[np.uint8], amount: NDArray, hue: NDArray) -> NDArray[np.uint8]:
    return np.asarray(rgb * np.exp(-amount[..., None] * hue.astype(np.float32)), np.uint8)


def _bare_noise(size: int, rng: Generator) -> NDArray[np.uint8]:
    """Draw an empty fluorescence slide, whose camera noise the scaling has stretched."""
    noise = smooth_noise(size, int(size / rng.uniform(1, 1.8)), rng)
    noise += rng.uniform(0, 1) * smooth_noise(size, 3, rng)
    return as_picture(Brightness.of(noise).shares(noise) * np.float32(rng.uniform(0.05, 1)))


def _free_spots(spots: NDArray, xy_px: NDArray, clearance_px: NDArray) -> NDArray:
    return np.asarray(spots[(np.linalg.norm(spots[:, None] - xy_px, axis=2) > clearance_px).all(1)])


def smooth_noise(size: int, knots: int, rng: Generator) -> NDArray[np.float32]:
    noise = rng.standard_normal((knots, knots), np.float32)
    return np.asarray(cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC), np.float32)


def _ellipse(
    cover: NDArray[np.uint8], x: float, y: float, a: float, b: float, angle: float, opacity: float
) -> None:
    x, y, a, b = (int(value * 2**_SUBPIXEL_BITS) for value in (x - 0.5, y - 0.5, a, b))
    cv2.ellipse(cover, (x, y), (a, b), angle, 0, 360, (opacity,), -1, cv2.LINE_8, _SUBPIXEL_BITS)


def _blend(
    rgb: NDArray[np.uint8], colour: NDArray, cover: NDArray[np.uint8], blur_px: float = 0.7
) -> NDArray[np.uint8]:
    opacity = np.asarray(cv2.GaussianBlur(cover, (0, 0), blur_px), np.float32) / 255
    paint = np.empty_like(rgb)
    paint[:] = np.clip(colour, 0, 255)
    return np.asarray(cv2.blendLinear(paint, rgb, opacity, 1 - opacity), np.uint8)
