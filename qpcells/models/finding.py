"""What every network that finds cells has in common."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.pixels import Rgb
from qpcells.core.raster import STORED_RAYS, cast_rays, label_centres
from qpcells.models.compact.layout import ALIGN_PX, RAY_DIRECTIONS, RAYS
from qpcells.models.devices import Device


@dataclass(frozen=True)
class Nuclei:
    """The nuclei of one tile, in the model's pixels."""

    cell_px: NDArray[np.int64]
    """(N, 2) x and y of the grid cell that found each, from the corner of the tile's core."""
    outline_px: NDArray[np.floating]
    """(N, RAYS, 2), from `cell_px`, so that no digit depends on the tiling."""
    score: NDArray[np.float32]
    class_probabilities: NDArray[np.float32]


class Finder(nn.Module):
    margin_px: int
    """Pixels further than this from a tile's core do not change the cells found in it."""
    draws_outlines = True
    largest_tile_px: int | None = None
    """For a network whose activations would fill memory at the usual size."""

    def folded(self) -> Self:
        """Return a copy for inference."""
        return copy.deepcopy(self).eval().requires_grad_(False)

    def normalised(self, rgb: Tensor) -> Tensor:
        return normalise(rgb, next(self.parameters()).dtype)

    def find(self, rgb: Tensor, threshold: float, corner_px: tuple[int, int]) -> list[Nuclei]:
        """Take (B, H, W, 3) bytes, with margins. `corner_px` is their core's in the slide."""
        raise NotImplementedError


def normalise(rgb: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Turn (B, H, W, 3) bytes into (B, 3, H, W) channels-last input, exactly in any dtype."""
    return torch.rsub(rgb.to(dtype), -3, alpha=-1 / 64).permute(0, 3, 1, 2)


@torch.inference_mode()
def find_nuclei(folded: Finder, rgb: Rgb, threshold: float, device: Device) -> Nuclei:
    """Run a folded network on a whole picture. Outlines count from the picture's corner."""
    margin = folded.margin_px
    pads = [(margin, margin + -side % ALIGN_PX) for side in rgb.shape[:2]]
    padded = torch.from_numpy(np.pad(rgb, [*pads, (0, 0)], constant_values=255))
    (found,) = folded.find(padded[None].to(device.where), threshold, (0, 0))
    return replace(
        found, outline_px=found.outline_px + found.cell_px[:, None], cell_px=0 * found.cell_px
    )


def nuclei_of_labels(
    labels: NDArray[np.integer], margin_px: int, scores: NDArray, types: NDArray, threshold: float
) -> Nuclei:
    """Turn a tile's label image into star-shaped outlines, keeping those centred in its core.

    A nucleus gets the means over its pixels of `scores` and of each of the maps in `types`.
    """
    numbered, xy, _ = label_centres(labels)
    inside = np.nonzero(numbered)
    areas, *sums = (
        np.bincount(numbered[inside], w, len(xy) + 1)[1:]
        for w in (None, *(m[inside] for m in (scores, *types)))
    )
    means = (np.array(sums) / areas).astype(np.float32)
    rays = np.maximum(cast_rays(numbered, xy)[:, :: STORED_RAYS // RAYS], 1)
    xy, core = xy - margin_px, np.array(labels.shape[::-1]) - 2 * margin_px
    kept = ((xy >= 0) & (xy < core)).all(axis=1) & (means[0] >= threshold)
    whole, part = np.divmod(xy[kept], 1)
    outlines = part[:, None] + rays[kept, :, None] * RAY_DIRECTIONS
    return Nuclei(whole.astype(np.int64), outlines, means[0, kept], means[1:, kept].T)
