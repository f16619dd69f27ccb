"""Stain normalisation after Macenko et al. (2009)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

_LIGHT, _FAINTEST, _LEAST_PIXELS = 240, 0.15, 100
# The reference that implementations of the method commonly use.
_STAINS = np.array([(0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581)])
_STRONGEST = np.array([1.9705, 1.0308])
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / _LIGHT)


def fit(sample: Rgb) -> NDArray[np.float64]:
    """Return the matrix that takes this picture's densities to the reference's."""
    density = _DENSITY[sample.reshape(-1, 3)].astype(float)
    stained = density[(density > _FAINTEST).all(axis=1)]
    if len(stained) < _LEAST_PIXELS:
        return np.eye(3)
    axes = np.linalg.eigh(stained.T @ stained)[1][:, :0:-1]
    axes *= np.sign(axes[0] + 1e-12)
    along, across = (stained @ axes).T
    angles = np.percentile(np.arctan2(across, along), (1, 99))
    stains = np.column_stack([np.cos(angles), np.sin(angles)]) @ axes.T
    unmix = np.linalg.pinv(stains[np.argsort(-stains[:, 0])])  # haematoxylin absorbs more red
    strongest = np.maximum(np.percentile(density @ unmix, 99, axis=0), 0.05)
    return (unmix * (_STRONGEST / strongest)) @ _STAINS


def apply(rgb: Rgb, matrix: NDArray[np.float64]) -> Rgb:
    light = cv2.exp(np.minimum(cv2.transform(cv2.LUT(rgb, _DENSITY), -matrix.T), 1))
    return np.asarray(cv2.convertScaleAbs(light, alpha=_LIGHT), np.uint8)
