"""What every network that finds cells has in common."""

import copy
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.pixels import Rgb
from qpcells.models.compact.layout import ALIGN_PX
from qpcells.models.devices import Device


@dataclass(frozen=True)
class Nuclei:
    """The nuclei of one tile, in the model's pixels."""

    cell_px: NDArray[np.int64]
    """(N, 2) x and y of the grid cell that found each, from the corner of the tile's core."""
    outline_px: NDArray[np.float64]
    """(N, RAYS, 2), from `cell_px`, so that no digit depends on the tiling."""
    score: NDArray[np.float32]
    class_probabilities: NDArray[np.float32]


class Finder(nn.Module):
    margin_px: ClassVar[int]
    """Pixels further than this from a tile's core do not change the cells found in it."""
    largest_tile_px: int | None = None
    """For a network whose activations would fill memory at the usual size."""

    def folded(self) -> Self:
        """Return a copy for inference."""
        return copy.deepcopy(self).eval().requires_grad_(False)

    def find(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> list[Nuclei]:
        """Take tiles from `normalise`, with margins. `corner_px` is their core's in the slide."""
        raise NotImplementedError


def normalise(rgb: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Turn (B, H, W, 3) bytes into (B, 3, H, W) channels-last input, exactly in any dtype."""
    return rgb.to(dtype).sub_(192).mul_(1 / 64).permute(0, 3, 1, 2)


def find_nuclei(folded: Finder, rgb: Rgb, threshold: float, device: Device) -> Nuclei:
    """Run a folded network on a whole picture. Outlines count from the picture's corner."""
    margin = folded.margin_px
    pads = [(margin, margin + -side % ALIGN_PX) for side in rgb.shape[:2]]
    padded = torch.from_numpy(np.pad(rgb, [*pads, (0, 0)], constant_values=255))
    (found,) = folded.find(
        normalise(padded[None].to(device.where), device.dtype), threshold, (0, 0)
    )
    return replace(
        found, outline_px=found.outline_px + found.cell_px[:, None], cell_px=0 * found.cell_px
    )
