"""Render labelled H&E as DAB immunohistochemistry, and as fluorescence. None of it is real."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.core.fluorescence import Brightness, as_picture
from qpcells.core.pixels import Rgb
from qpcells.core.raster import STORED_ANGLES, STORED_DIRECTIONS, STORED_RAYS, paint_labels
from qpcells.core.stains import OPTICAL_DENSITY
from qpcells.models.compact.layout import TYPICAL_RADIUS_PX
from qpcells.training.fields import Field
from qpcells.training.negatives import smooth_noise

Plane = NDArray[np.float32]

# Colour vectors range from blue to slate purple, and from ochre to chocolate.
_HAEMATOXYLINS = np.array([(0.80, 0.56, 0.20), (0.62, 0.66, 0.42)])
_DABS = np.array([(0.20, 0.46, 0.86), (0.42, 0.61, 0.67)])


def pieces(field: Field, side_px: int = 256) -> Iterator[Field]:
    """Cut a field into near-squares, so that each can be given a look of its own."""
    xs, ys = (
        np.linspace(0, side, max(round(side / side_px), 1) + 1).astype(int)
        for side in field.rgb.shape[1::-1]
    )
    for row, column in np.ndindex(len(ys) - 1, len(xs) - 1):
        low, high = np.array([xs[column], ys[row]]), np.array([xs[column + 1], ys[row + 1]])
        inside = ((field.xy_px >= low) & (field.xy_px < high)).all(axis=1)
        yield Field(
            field.rgb[low[1] : high[1], low[0] : high[0]],
            (field.xy_px[inside] - low).astype(np.float32),
            field.rays_px[inside],
            field.allowed_classes[inside],
        )


class Section:
    """One H&E field, taken apart so that it can be stained anew."""

    def __init__(self, field: Field, rng: Generator) -> None:
        self.field, self.rng, self.shape = field, rng, field.rgb.shape[:2]
        self.rays = np.nan_to_num(field.rays_px, nan=TYPICAL_RADIUS_PX)
        self.nuclei = self.painted(np.ones(len(self.rays)), self.rays)
        # Eosin hardly absorbs red, so that channel shows the haematoxylin.
        red, green = (
            np.maximum(d - np.percentile(d, 1), 0).astype(np.float32)
            for d in (OPTICAL_DENSITY[field.rgb[..., channel]] for channel in (0, 1))
        )
        inside = self.nuclei > 0.5
        typical = float(np.median(red[inside])) if inside.any() else 0.5
        self.chromatin: Plane = red / max(typical, 0.1)
        self.matter: Plane = green / max(float(green.mean()), 0.15)

    def fade_some(self) -> None:
        """Antigen retrieval leaves some nuclei with hardly any counterstain."""
        loss = self.rng.uniform(0, 0.8) * self.rng.random(len(self.rays))
        self.chromatin = self.chromatin * (1 - self.painted(loss, self.rays + 0.5, 1))

    def thin_out(self) -> None:
        """Leave smooth nuclei on bare glass, as in a smear, which must not be taken for dust."""
        flat = self.rng.uniform(0.4, 1)
        self.chromatin = self.nuclei * (flat + (1 - flat) * self.chromatin) + self.rng.uniform(
            0, 0.2
        )
        self.matter = np.ones_like(self.matter)

    def spread(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def noise(self, grain_px: float) -> Plane:
        side = max(self.shape)
        return smooth_noise(side, int(side / grain_px) + 2, self.rng)[
            : self.shape[0], : self.shape[1]
        ]

    def painted(self, values: NDArray, rays: NDArray, blur_px: float = 0.7) -> Plane:
        """Fill each star-shaped outline with its value."""
        rows = np.flatnonzero(values)
        rings = self.field.xy_px[rows, None] + rays[rows, :, None] * STORED_DIRECTIONS
        flat = np.append(0, values[rows]).astype(np.float32)[paint_labels(rings, *self.shape)]
        return np.asarray(cv2.GaussianBlur(flat, (0, 0), blur_px), np.float32)

    def strengths(self, chosen: NDArray[np.bool_], level: float, variety: float) -> NDArray:
        return chosen * level * np.exp(self.rng.normal(0, variety, len(chosen)))

    def membranes(self, strengths: NDArray) -> tuple[Plane, NDArray]:
        """Return uneven rings of stain around nuclei, and the rays to their outer edges."""
        rng, count = self.rng, len(strengths)
        waves = (
            rng.uniform(0, 2 * np.pi, (4, count, 1))
            + np.arange(1, 5)[:, None, None] * STORED_ANGLES
        )
        widths = rng.uniform(1, 2.8) * np.exp(0.4 * np.cos(waves).sum(axis=0))
        outer = self.rays + np.minimum(widths, 6)
        hollow = np.clip(rng.uniform(0.1, 0.9) + rng.normal(0, 0.2, count), 0, 0.95)
        rings = self.painted(strengths, outer, rng.uniform(0.5, 1.1))
        rings -= self.painted(strengths * hollow, self.rays - 0.8, 0.9)
        grain = rng.uniform(0.1, 0.45) * self.noise(2.5) + rng.uniform(0.1, 0.45) * self.noise(7)
        return np.maximum(rings, 0) * np.exp(grain), outer

    def background(self) -> Plane:
        """Return stain that stuck to tissue at large, which most sections lack."""
        level = self.spread(0.01, 0.4) * (self.rng.random() < 0.4)
        return level * self.matter * np.exp(0.5 * self.noise(90)) * (1 - 0.6 * self.nuclei)

    def with_dab(self, dab: Plane, faintest: float = 0.13) -> Rgb:
        rng = self.rng
        counterstain = self.spread(faintest, 0.85) * self.chromatin ** rng.uniform(1, 1.6)
        counterstain *= 1 - rng.uniform(0.1, 0.75) * (1 - self.nuclei)
        counterstain *= 1 - rng.uniform(0, 0.8) * np.minimum(dab, 1)
        blue, brown = (a + rng.random() * (b - a) for a, b in (_HAEMATOXYLINS, _DABS))
        density = 1.4 * counterstain[..., None] * blue + dab[..., None] * brown
        # Thick DAB scatters light, so it turns nearly black.
        density += (0.12 * dab**2 + rng.uniform(0, 0.04) * self.matter)[..., None]
        glass = rng.uniform(210, 253) + rng.normal(0, 2, 3)
        light = 8 + (glass - 8) * 10**-density
        return np.clip(light, 0, 255).astype(np.uint8)


def _one_class(field: Field, rgb: Rgb) -> Field:
    return replace(field, rgb=rgb, allowed_classes=np.ones((len(field.xy_px), 1), bool))


def _enlarged(field: Field, factor: float) -> Field:
    rgb = cv2.resize(field.rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)
    return Field(
        np.asarray(rgb, np.uint8),
        field.xy_px * np.float32(factor),
        field.rays_px * np.float32(factor),
        field.allowed_classes,
    )


def with_any_marker(field: Field, rng: Generator) -> Field:
    """Stain some nuclei, membranes or cytoplasm. Every nucleus keeps its label."""
    if rng.random() < 0.35:  # the nuclei of some cancers are larger than any that were labelled
        field = _enlarged(field, rng.uniform(1.15, 1.6))
    section, kind = Section(field, rng), rng.random()
    section.fade_some()
    if rng.random() < 0.1:
        section.thin_out()
    chosen = rng.random(len(field.xy_px)) < rng.random() ** 1.3
    strengths = section.strengths(chosen, section.spread(0.25, 2.2), rng.uniform(0.15, 0.9))
    dab = section.background()
    if kind < 0.7:
        texture = 0.35 + 0.65 * section.chromatin ** rng.uniform(0.5, 1.5)
        dab += section.painted(strengths, section.rays, rng.uniform(0.6, 1.1)) * texture
    elif kind < 0.85:
        dab += section.membranes(strengths)[0]
    else:
        cytoplasm = section.painted(strengths, section.rays + rng.uniform(3, 8), 1.5)
        dab += 0.6 * cytoplasm * section.matter * (1 - 0.85 * section.nuclei)
    return _one_class(field, section.with_dab(np.minimum(dab, 3.5), faintest=0.05))


def with_stained_lymphocytes(field: Field, lymphocytes: NDArray[np.bool_], rng: Generator) -> Field:
    """Ring some of the lymphocytes. Only those keep their labels, out to the membrane."""
    section = Section(field, rng)
    chosen = lymphocytes & (rng.random(len(lymphocytes)) < rng.uniform(-0.1, 1))
    rings, outer = section.membranes(section.strengths(chosen, section.spread(0.5, 1.7), 0.25))
    # Grazed cells leave shreds of membrane with no nucleus, which nobody counts.
    shreds = np.clip(section.noise(4) - rng.uniform(1.8, 3.2), 0, 0.6) * (1 - section.nuclei)
    dab = section.background() + rings + 1.5 * shreds * np.minimum(section.matter, 1)
    rgb = section.with_dab(np.minimum(dab, 2.5))
    rays = outer[chosen].astype(np.float32)
    return _one_class(Field(rgb, field.xy_px[chosen], rays, field.allowed_classes[chosen]), rgb)


def with_measured_marker(field: Field, marker: Plane, rng: Generator) -> Field:
    """Draw a fluorescence channel of the same section as DAB, and keep the cells that it rings.

    The ground around a cell that is neither clearly positive nor negative is left unlabelled.
    """
    section = Section(field, rng)
    outer = section.rays + 1.5
    cells = paint_labels(
        field.xy_px[:, None] + outer[..., None] * STORED_DIRECTIONS, *section.shape
    )
    sums, areas = (np.bincount(cells.ravel(), w, len(outer) + 1) for w in (marker.ravel(), None))
    mean = (sums / np.maximum(areas, 1))[1:]
    positive = mean > 0.25
    near_positive = section.painted(positive, outer + 3) > 0.5
    doubtful = section.painted(~positive & (mean > 0.1), outer) > 0.5
    known = ~doubtful & (near_positive | (cv2.blur(marker, (7, 7)) < 0.15))
    rgb = section.with_dab(section.background() + section.spread(1, 2.5) * marker)
    rays = np.full((positive.sum(), STORED_RAYS), np.nan, np.float32)
    return _one_class(
        Field(rgb, field.xy_px[positive], rays, field.allowed_classes[positive], known), rgb
    )


def as_fluorescence(field: Field, rng: Generator) -> Field:
    """Make the chromatin glow, on a dim haze of tissue."""
    section = Section(field, rng)
    each = section.strengths(np.ones(len(field.xy_px), bool), 1, rng.uniform(0.1, 0.4))
    texture = section.chromatin ** rng.uniform(0.4, 1.4)
    glow = section.painted(each, section.rays, rng.uniform(0.6, 1.4)) * texture
    glow += rng.uniform(0, 0.6) * section.chromatin**2 + rng.uniform(0, 0.08) * section.matter
    glow += rng.uniform(0, 0.6) * np.asarray(cv2.GaussianBlur(glow, (0, 0), rng.uniform(2, 6)))
    return _one_class(field, as_picture(Brightness.of(np.append(glow, [1.0] * 500)).shares(glow)))
