"""Random, augmented crops of labelled fields."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.core.images import ImageType
from qpcells.core.raster import STORED_RAYS
from qpcells.models.compact.layout import RAY_DIRECTIONS, STRIDE_PX, TYPICAL_RADIUS_PX
from qpcells.models.compact.targets import Targets, make_targets
from qpcells.training.augment import relight, rescan, restain
from qpcells.training.fields import Field, FieldStore
from qpcells.training.negatives import add_negatives

_RARE_CLASS_SHARE = 0.05  # of nuclei with a single class
_RARE_CROP_SHARE = 0.08
_LONE_LABEL_PX = 1500  # the area of complete labels that a lone label is worth


class Crop(NamedTuple):
    rgb: NDArray[np.uint8]
    xy_px: NDArray[np.float32]
    rays_px: NDArray[np.float32]
    allowed_classes: NDArray[np.bool_]
    known: NDArray[np.float32]
    """On the network's output grid."""
    lean: float = 0


class Style(NamedTuple):
    """How crops are cut and disguised."""

    crop_px: int = 160
    gentle_share: float = 0.4
    """Colour tells eosinophils from neutrophils, so this share of crops nearly keeps its own."""
    stain: ImageType = ImageType.HE
    zoom: float = 1
    """How much finer than usual the pixels are. Blur and artefacts keep their size on the slide."""


class Sampler:
    """Draws batches. A batch depends only on its key, so training can resume."""

    def __init__(
        self, store: FieldStore, style: Style, shares: Sequence[tuple[float, Sequence[int]]] = ()
    ) -> None:
        """Each group of fields gets its share of the crops, spread over them by labelled area."""
        self.store, self.style = store, style
        areas, counts = [], []
        for field in store:
            known = field.rgb[..., 0].size if field.known is None else np.count_nonzero(field.known)
            areas.append(known or _LONE_LABEL_PX * len(field.xy_px))
            counts.append(
                np.bincount(field.classes + 1, minlength=field.allowed_classes.shape[1] + 1)[1:]
            )
        chances = np.array(areas, float)
        for share, numbers in shares:
            chances[list(numbers)] *= share / chances[list(numbers)].sum()
        self._cumulative, self._counts = np.cumsum(chances), np.cumsum(counts, axis=0)
        self.class_counts = self._counts[-1]
        self._rare = np.flatnonzero(
            (self.class_counts > 0)
            & (self.class_counts < _RARE_CLASS_SHARE * self.class_counts.sum())
        )

    def batch(self, key: Sequence[int], crops: int) -> tuple[torch.Tensor, Targets]:
        """Return (crops, H, W, 3) bytes and their targets."""
        rng = np.random.default_rng(key)
        drawn = (self.crop(rng) for _ in range(crops))
        rgb, xy, rays, allowed, known, lean = map(list, zip(*drawn, strict=True))
        return torch.from_numpy(np.stack(rgb)), make_targets(
            xy, rays, allowed, np.stack(known), lean, TYPICAL_RADIUS_PX * self.style.zoom
        )

    def crop(self, rng: Generator) -> Crop:
        field, centre = self._place(rng)
        rgb, xy, rays, allowed, known, *_ = warp(
            field, centre, _random_transform(rng), self.style.crop_px
        )
        rgb, visible = disguise(rgb, xy, rays.mean(axis=1), self.style, rng)
        return Crop(rgb, xy[visible], rays[visible], allowed[visible], known, field.lean)

    def _place(self, rng: Generator) -> tuple[Field, NDArray[np.float64]]:
        if len(self._rare) and rng.random() < _RARE_CROP_SHARE:
            kind = self._rare[rng.integers(len(self._rare))]
            nucleus = rng.integers(self.class_counts[kind])
            number = int(np.searchsorted(self._counts[:, kind], nucleus, side="right"))
            field = self.store.field(number)
            xy = field.xy_px[field.classes == kind][nucleus - self._counts[number, kind]]
            centre = xy + rng.uniform(-0.35, 0.35, 2) * self.style.crop_px
        else:
            field = self.store.field(
                int(np.searchsorted(self._cumulative, rng.random() * self._cumulative[-1]))
            )
            centre = rng.random(2) * field.rgb.shape[1::-1]
            if field.known is not None and not field.known.any():
                centre = rng.choice(field.xy_px) + rng.uniform(-0.3, 0.3, 2) * self.style.crop_px
        size = np.array(field.rgb.shape[1::-1])
        inset = np.minimum(0.35 * self.style.crop_px, 0.45 * size)
        return field, np.round(np.clip(centre, inset, size - inset))


def disguise(
    rgb: NDArray[np.uint8], xy_px: NDArray, radius_px: NDArray, style: Style, rng: Generator
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Add artefacts and change the look. Also return which nuclei can still be seen."""
    _, gentle_share, stain, zoom = style
    radius = np.nan_to_num(radius_px, nan=TYPICAL_RADIUS_PX * zoom)
    rgb, visible = add_negatives(rgb, xy_px, radius, rng, stain, zoom)
    strength = 0.3 if rng.random() < gentle_share else 1.0
    if stain is ImageType.FLUORESCENCE:
        return relight(rgb, rng, strength), visible
    return rescan(restain(rgb, rng, strength, stain), rng, strength, zoom), visible


def turned(angle: float, rng: Generator) -> NDArray[np.float64]:
    """Return a rotation that half the time also mirrors."""
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    turn[:, 0] *= rng.choice([-1, 1])
    return turn


def _random_transform(rng: Generator) -> NDArray[np.float64]:
    # Some crops are only turned by right angles, since resampling softens the finest detail.
    exact = rng.random() < 0.25
    angle = rng.integers(4) * np.pi / 2 if exact else rng.uniform(0, 2 * np.pi)
    turn = turned(angle, rng)
    if exact:
        return turn.round()
    scale = np.exp(np.clip(rng.normal(0, 0.16), -0.4, 0.4))
    return np.asarray(scale * (np.eye(2) + rng.normal(0, 0.06, (2, 2))) @ turn)


def cut(
    field: Field, centre: NDArray, transform: NDArray, size_px: int
) -> tuple[NDArray[np.uint8], NDArray, NDArray[np.bool_]]:
    """Cut a square around `centre` through a 2x2 transform. White lies beyond the field.

    Returns its pixels, all the field's labels in its coordinates, and what is fully labelled.
    """
    shift = size_px / 2 - transform @ centre
    # OpenCV puts a pixel's centre at whole numbers.
    matrix = np.column_stack([transform, shift + transform.sum(axis=1) / 2 - 0.5])
    rgb = cv2.warpAffine(
        field.rgb, matrix, (size_px, size_px), flags=cv2.INTER_CUBIC, borderValue=(255, 255, 255)
    )
    known = np.ones((size_px, size_px), bool)
    if field.known is not None:
        warped = cv2.warpAffine(
            field.known.view(np.uint8), matrix, (size_px, size_px), flags=cv2.INTER_NEAREST
        )
        known[:] = warped
    return np.asarray(rgb, np.uint8), field.xy_px @ transform.T + shift, known


def warp(field: Field, centre: NDArray, transform: NDArray, size_px: int) -> Crop:
    """Return a `cut` with the outlines turned to match."""
    rgb, xy, known = cut(field, centre, transform, size_px)
    inside = (np.abs(xy - size_px / 2) < size_px / 2 + 6).all(axis=1)

    source = RAY_DIRECTIONS @ np.linalg.inv(transform).T
    position = np.arctan2(source[:, 1], source[:, 0]) / (2 * np.pi) * STORED_RAYS
    below = np.floor(position).astype(int)
    stored, part = field.rays_px[inside], position - below
    rays = stored[:, below % STORED_RAYS] * (1 - part) + stored[:, (below + 1) % STORED_RAYS] * part
    return Crop(
        rgb,
        xy[inside].astype(np.float32),
        (rays / np.linalg.norm(source, axis=1)).astype(np.float32),
        field.allowed_classes[inside],
        known[STRIDE_PX // 2 :: STRIDE_PX, STRIDE_PX // 2 :: STRIDE_PX].astype(np.float32),
    )
