"""The locality sensitive method, after Sirinukunwattana et al. (2016)."""

from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.models.points import base

PATCH_PX, PEAKS, REACH_PX = 27, 2, 4
_SHIFTS_PX = (0, 5, 11, 16, 22)
_LEAST = 1e-6


def constrained(triples: Tensor, cut_off: bool = True) -> Tensor:
    """Draw (N, PEAKS, 3) of x, y and height as (N, 27, 27): a pixel follows its nearest peak."""
    axis = torch.arange(PATCH_PX, device=triples.device)
    x, y, height = triples[..., None, None].unbind(2)
    first, second = ((axis - x).square() + (axis[:, None] - y).square()).unbind(1)
    squared = torch.minimum(first, second)
    drawn = torch.where(first <= second, height[:, 0], height[:, 1]) / (1 + squared / 2)
    return drawn * (squared <= REACH_PX**2) if cut_off else drawn


class Lsm(base.PointNetwork):
    margin_px = 48

    def __init__(self, dropout: float = 0.5) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 64, 4), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(64, 128, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(3200, 1024), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(512, 3 * PEAKS),
        )
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        """Cut (B, 3, H, W) into patches, and return their maps put together as (B, H, W)."""
        batch, _, height, width = x.shape
        grid = (batch, height // PATCH_PX, width // PATCH_PX)
        patches = x.unfold(2, PATCH_PX, PATCH_PX).unfold(3, PATCH_PX, PATCH_PX)
        patches = patches.permute(0, 2, 3, 4, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)
        triples = self.layers(patches).float().sigmoid().view(-1, PEAKS, 3)
        # With the cut-off, a badly placed peak would get no gradient and could only fade.
        maps = constrained(
            triples * triples.new_tensor([PATCH_PX - 1, PATCH_PX - 1, 1]), not self.training
        )
        return maps.view(*grid, PATCH_PX, PATCH_PX).transpose(2, 3).reshape(batch, height, width)

    def targets(self, xy_px: NDArray[np.float32], known: NDArray[np.bool_]) -> list[NDArray]:
        squared = base.squared_distances(xy_px, np.arange(len(known)) + 0.5).min(axis=0)
        return [(squared <= REACH_PX**2) / (1 + squared / 2), known]

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        """Weight each pixel by its target plus the ratio of marked to empty pixels."""
        true, known = targets
        marked = torch.count_nonzero(true).clamp(min=1)
        weights = (true + marked / (true.numel() - marked).clamp(min=1)) * known
        errors = functional.binary_cross_entropy(
            output.clamp(_LEAST, 1 - _LEAST), true, weights, reduction="sum"
        )
        return errors / weights.sum().clamp(min=1)

    def points(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> base.Points:
        total = torch.zeros(x.shape[2:], device=x.device)
        for shifts in product(_SHIFTS_PX, repeat=2):
            # Patches lie on a grid that is fixed to the slide, so tiles agree with each other.
            starts = [(s - at) % PATCH_PX for s, at in zip(shifts, corner_px[::-1], strict=True)]
            rows, columns = (
                slice(start, side - (side - start) % PATCH_PX)
                for start, side in zip(starts, total.shape, strict=True)
            )
            total[rows, columns] += self(x[..., rows, columns])[0]
        mean = total / len(_SHIFTS_PX) ** 2
        return base.peaks(mean.cpu().numpy(), self.pixel_size_um, threshold)
