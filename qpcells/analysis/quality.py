"""Signs that a brightfield slide will be counted badly."""

from collections.abc import Iterator, Mapping, Sequence

import cv2
import numpy as np

from qpcells.core.pixels import Rgb

_SHARP = 0.2  # sharp H&E fields give over 0.26, and a blur of 1 µm under 0.19
_BLURRED_SHARE = 0.25
_PALE, _DARK = 0.13, 0.75  # in optical density
_INKED_SHARE, _DOMINANT_SHARE, _LEAST_CELLS = 0.005, 0.95, 200


def sharpness(patch: Rgb) -> float:
    """Return the finest detail's contrast over that at a nucleus's scale, at 0.5 µm a pixel."""
    grey = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, middle, broad = (np.asarray(cv2.GaussianBlur(grey, (0, 0), s)) for s in (0.7, 1.4, 6))
    coarse = float(np.std(middle - broad))
    return float(np.std(fine - middle)) / coarse if coarse > 2 else np.nan


def picture_flags(patches: Sequence[Rgb], inked_share: float) -> Iterator[str]:
    blurred = [value < _SHARP for value in map(sharpness, patches) if not np.isnan(value)]
    if blurred and (share := np.mean(blurred)) >= _BLURRED_SHARE:
        yield f"Blur: {share:.0%} of the sampled places are out of focus."
    if inked_share >= _INKED_SHARE:
        yield f"Ink: pen marks cover {inked_share:.1%} of the slide. Cover any on tissue."
    grey = np.concatenate([patch.mean(axis=2).ravel()[::5] for patch in patches])
    darkest, middle = -np.log10(np.percentile(grey, (2, 50)).clip(1) / 255)
    if darkest < _PALE:
        yield f"Odd stain: it is very pale, with a density of at most {darkest:.2f}."
    elif middle > _DARK:
        yield f"Odd stain: it is very dark, with a median density of {middle:.2f}."


def class_flags(counts: Mapping[str, int]) -> Iterator[str]:
    """`counts` has every class that could be given, so a model of one class raises nothing."""
    if len(counts) > 1 and (total := sum(counts.values())) >= _LEAST_CELLS:
        name = max(counts, key=lambda name: counts[name])
        if counts[name] >= _DOMINANT_SHARE * total:
            yield f"One class: {counts[name] / total:.0%} are {name or 'unclassified'}."
