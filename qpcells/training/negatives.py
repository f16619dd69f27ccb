"""Rendered things that are not nuclei: glass, red cells, ink and dust."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

_INKS = np.array(
    [(20, 20, 25), (25, 50, 150), (20, 110, 190), (20, 120, 80), (50, 150, 140), (200, 40, 40)]
)
_SUBPIXEL_BITS = 3


def add_negatives(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Draw at most one kind of artefact on a square crop; also say which nuclei still show."""
    size = len(rgb)
    visible = np.ones(len(xy_px), bool)
    kind = rng.random()
    if kind < 0.06:
        glass = rng.uniform(225, 252) + rng.normal(0, 3, 3)
        ink = _INKS[rng.integers(len(_INKS))] * rng.uniform(0.6, 1.2) + rng.normal(0, 10, 3)
        patch = _smooth_noise(size, 3, rng) > rng.uniform(-1.5, 0.5)
        visible = ~patch[tuple(np.clip(xy_px[:, ::-1].astype(int), 0, size - 1).T)]
        cover = patch.astype(np.uint8) * 255
        for (x, y), radius, shown in zip(xy_px, radius_px, visible, strict=True):
            # A nucleus is hidden whole or not at all, so that its label stays true.
            _ellipse(cover, x, y, 1.3 * radius + 1, 1.3 * radius + 1, 0, 0 if shown else 255)
        if rng.random() < 0.5:
            rgb = _blend(rgb, glass, cover)
        else:
            grain = _smooth_noise(size, int(rng.integers(8, 50)), rng) * rng.uniform(0.1, 0.6)
            density = np.exp(grain)[..., None] * np.log(np.clip(ink, 5, 250) / 255)
            rgb = _blend(rgb, 255 * np.exp(density * rng.uniform(0.4, 1.1)), cover)
        if rng.random() < 0.6:
            rgb = _add_specks(rgb, xy_px[visible], radius_px[visible], rng)
    elif kind < 0.10:
        rgb = _add_specks(rgb, xy_px, radius_px, rng)
    elif kind < 0.15:
        rgb = _add_red_cells(rgb, xy_px, radius_px, rng)
    return rgb, visible


def _add_specks(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
) -> NDArray[np.uint8]:
    """Draw grey or brown dust, or drops of ink in colours that no nucleus has."""
    colour = rng.uniform(10, 130) * np.array([1, rng.uniform(0.9, 1.1), rng.uniform(0.7, 1)])
    if rng.random() < 0.3:
        colour = _INKS[rng.integers(2, 5)] * rng.uniform(0.6, 1.2)
    cover = np.zeros(rgb.shape[:2], np.uint8)
    for x, y in _free_spots(rng.uniform(0, len(rgb), (12, 2)), xy_px, radius_px + 8):
        radius = rng.uniform(1, 6)
        for dx, dy in rng.normal(0, radius / 2, (rng.integers(1, 4), 2)):
            short = radius * rng.uniform(0.3, 1)
            _ellipse(cover, x + dx, y + dy, radius, short, rng.uniform(0, 180), 235)
    return _blend(rgb, colour, cover, blur_px=rng.uniform(0.5, 2))


def _add_red_cells(
    rgb: NDArray[np.uint8],
    xy_px: NDArray[np.float32],
    radius_px: NDArray[np.float32],
    rng: Generator,
) -> NDArray[np.uint8]:
    colour = np.array([rng.uniform(175, 240), rng.uniform(35, 100), rng.uniform(65, 125)])
    spots = rng.uniform(0, len(rgb), 2) + rng.normal(0, rng.uniform(12, 45), (40, 2))
    cover = np.zeros(rgb.shape[:2], np.uint8)
    for x, y in _free_spots(spots, xy_px, radius_px + 6):
        radius, flat, angle = rng.uniform(4, 6.5), rng.uniform(0.45, 1), rng.uniform(0, 180)
        for scale, opacity in ((1.15, 60), (1, 240), (0.4, rng.uniform(130, 240))):
            _ellipse(cover, x, y, radius * scale, radius * scale * flat, angle, opacity)
    return _blend(rgb, colour, cover)


def _free_spots(spots: NDArray, xy_px: NDArray, clearance_px: NDArray) -> NDArray:
    return np.asarray(spots[(np.linalg.norm(spots[:, None] - xy_px, axis=2) > clearance_px).all(1)])


def _smooth_noise(size: int, knots: int, rng: Generator) -> NDArray[np.float32]:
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
