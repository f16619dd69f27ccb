"""Stain vectors and optical density, as QuPath defines them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = tuple[float, float, float]


def optical_density(background: float) -> NDArray[np.float64]:
    """Return the density of each byte value against a background, never negative."""
    return np.maximum(-np.log10(np.maximum(np.arange(256), 1) / background), 0)


OPTICAL_DENSITY = optical_density(255)


@dataclass(frozen=True)
class Stains:
    """Two or three named colour vectors, and the colour of bare glass."""

    names: tuple[str, ...]
    vectors: tuple[Vector, ...]
    background: Vector = (255, 255, 255)

    def matrix(self) -> NDArray[np.float64]:
        """Return one unit row a stain; a missing third is perpendicular to the two."""
        rows = np.array(self.vectors, float)
        if len(rows) == 2:
            rows = np.vstack([rows, np.cross(rows[0], rows[1])])
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    def amounts(self, densities: NDArray[np.floating]) -> dict[str, NDArray[np.floating]]:
        """Turn (..., 3) densities into each stain's. That is linear, so it can follow averaging."""
        each = np.moveaxis(densities @ np.linalg.pinv(self.matrix()), -1, 0).astype(np.float32)
        return {name: a for name, a in zip(self.names, each, strict=False) if name != "Residual"}

    @property
    def usable(self) -> bool:
        """Whether colours can be unmixed with it at all."""
        with np.errstate(all="ignore"):
            return bool(np.isfinite(self.matrix()).all() and min(self.background) > 0)

    def same_as(self, other: Stains) -> bool:
        """Compare to within the digits that QuPath keeps when it saves."""
        if self == other:
            return True
        return np.allclose(self.matrix(), other.matrix(), atol=1e-4) and np.allclose(
            self.background, other.background, atol=0.01
        )


H_AND_E = Stains(("Hematoxylin", "Eosin"), ((0.65, 0.70, 0.29), (0.2159, 0.8012, 0.5581)))
H_DAB = Stains(("Hematoxylin", "DAB"), ((0.65, 0.70, 0.29), (0.27, 0.57, 0.78)))
