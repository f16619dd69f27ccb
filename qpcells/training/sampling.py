"""Random, augmented crops of labelled fields."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.models.compact.layout import RAY_DIRECTIONS, TYPICAL_RADIUS_PX
from qpcells.models.compact.targets import Targets, make_targets
from qpcells.training.augment import rescan, restain
from qpcells.training.datasets import STORED_RAYS, Field
from qpcells.training.negatives import add_negatives

_RARE_CLASS_SHARE = 0.05  # of nuclei with a single class
_RARE_CROP_SHARE = 0.08
_GENTLE_SHARE = 0.4  # colour tells eosinophils from neutrophils, so some crops keep theirs


class Crop(NamedTuple):
    rgb: NDArray[np.uint8]
    xy_px: NDArray[np.float32]
    rays_px: NDArray[np.float32]
    allowed_classes: NDArray[np.bool_]


class Sampler:
    """Draws batches. A batch depends only on the seed and its step, so training can resume."""

    def __init__(
        self, datasets: Sequence[tuple[float, Sequence[Field]]], crop_px: int, seed: int = 0
    ) -> None:
        """Each dataset gets its share of the crops, spread over its fields by area."""
        self.crop_px, self.seed = crop_px, seed
        self.fields = [field for _, fields in datasets for field in fields]
        chances = []
        for share, fields in datasets:
            areas = np.array([field.rgb.size for field in fields], float)
            chances.append(share * areas / areas.sum())
        self.cumulative = np.cumsum(np.concatenate(chances))
        certain = [
            f.allowed_classes & (f.allowed_classes.sum(1) == 1)[:, None] for f in self.fields
        ]
        self.class_counts = np.concatenate(certain).sum(axis=0)
        rare = (self.class_counts > 0) & (
            self.class_counts < _RARE_CLASS_SHARE * self.class_counts.sum()
        )
        self.rare_nuclei = [
            [(f, xy) for f, c in zip(self.fields, certain, strict=True) for xy in f.xy_px[c[:, k]]]
            for k in np.flatnonzero(rare)
        ]

    def batch(self, step: int, crops: int) -> tuple[torch.Tensor, Targets]:
        """Return (crops, H, W, 3) bytes and their targets."""
        rng = np.random.default_rng([self.seed, step])
        rgb, xy, rays, allowed = zip(*(self.crop(rng) for _ in range(crops)), strict=True)
        targets = make_targets(list(xy), list(rays), list(allowed), self.crop_px)
        return torch.from_numpy(np.stack(rgb)), targets

    def crop(self, rng: Generator) -> Crop:
        field, centre = self._place(rng)
        crop = warp(field, centre, _random_transform(rng), self.crop_px)
        radius = np.nan_to_num(crop.rays_px.mean(axis=1), nan=TYPICAL_RADIUS_PX)
        rgb, visible = add_negatives(crop.rgb, crop.xy_px, radius, rng)
        strength = 0.3 if rng.random() < _GENTLE_SHARE else 1.0
        rgb = rescan(restain(rgb, rng, strength), rng, strength)
        return Crop(rgb, crop.xy_px[visible], crop.rays_px[visible], crop.allowed_classes[visible])

    def _place(self, rng: Generator) -> tuple[Field, NDArray[np.float64]]:
        if self.rare_nuclei and rng.random() < _RARE_CROP_SHARE:
            nuclei = self.rare_nuclei[rng.integers(len(self.rare_nuclei))]
            field, xy = nuclei[rng.integers(len(nuclei))]
            centre = xy + rng.uniform(-0.35, 0.35, 2) * self.crop_px
        else:
            field = self.fields[
                np.searchsorted(self.cumulative, rng.random() * self.cumulative[-1])
            ]
            centre = rng.random(2) * field.rgb.shape[1::-1]
        size = np.array(field.rgb.shape[1::-1])
        inset = np.minimum(0.35 * self.crop_px, 0.45 * size)
        return field, np.round(np.clip(centre, inset, size - inset))


def _random_transform(rng: Generator) -> NDArray[np.float64]:
    # Some crops are only turned by right angles, since resampling softens the finest detail.
    exact = rng.random() < 0.25
    angle = rng.integers(4) * np.pi / 2 if exact else rng.uniform(0, 2 * np.pi)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    turn[:, 0] *= rng.choice([-1, 1])
    if exact:
        return turn.round()
    scale = np.exp(np.clip(rng.normal(0, 0.16), -0.4, 0.4))
    return np.asarray(scale * (np.eye(2) + rng.normal(0, 0.06, (2, 2))) @ turn)


def warp(field: Field, centre: NDArray, transform: NDArray, size_px: int) -> Crop:
    """Cut a square around `centre` through a 2x2 transform. White lies beyond the field."""
    shift = size_px / 2 - transform @ centre
    # OpenCV puts a pixel's centre at whole numbers.
    matrix = np.column_stack([transform, shift + transform.sum(axis=1) / 2 - 0.5])
    rgb = cv2.warpAffine(
        field.rgb, matrix, (size_px, size_px), flags=cv2.INTER_CUBIC, borderValue=(255, 255, 255)
    )
    xy = field.xy_px @ transform.T + shift
    inside = (np.abs(xy - size_px / 2) < size_px / 2 + 6).all(axis=1)

    source = RAY_DIRECTIONS @ np.linalg.inv(transform).T
    position = np.arctan2(source[:, 1], source[:, 0]) / (2 * np.pi) * STORED_RAYS
    below = np.floor(position).astype(int)
    stored, part = field.rays_px[inside], position - below
    rays = stored[:, below % STORED_RAYS] * (1 - part) + stored[:, (below + 1) % STORED_RAYS] * part
    return Crop(
        np.asarray(rgb, np.uint8),
        xy[inside].astype(np.float32),
        (rays / np.linalg.norm(source, axis=1)).astype(np.float32),
        field.allowed_classes[inside],
    )
