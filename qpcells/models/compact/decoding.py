"""From the compact network's output grid to nuclei, on the device that holds it.

Each grid cell names a centre and votes for it. A nucleus is a cell that gathers enough votes
and lies inside no better one. Both steps look a fixed distance around, never along a chain
of neighbours, so a tile's result does not depend on where the tile ends.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qpcells.models.compact import layout
from qpcells.models.compact.layout import MARGIN_PX, STRIDE_PX, TYPICAL_RADIUS_PX

_VOTE_REACH = 2  # in grid cells; both reaches are part of MARGIN_PX
_RIVAL_REACH = 3
_VOTE_SIGMA_PX = 1.5
_CLOSEST_PX = 3.0
_LEAST_VOTE = 0.08
_INSIDE = 1.0  # the share of a better nucleus's ray within which a centre is a duplicate
_RAY_RANGE_PX = (1.0, 60.0)  # a positive minimum keeps every outline simple after rounding
_FULL_VOTE = 2 * math.pi * layout.CENTRE_SIGMA_PX**2 / STRIDE_PX**2


@dataclass(frozen=True)
class Nuclei:
    """The nuclei of one tile, in the model's pixels."""

    cell_px: NDArray[np.int64]
    """(N, 2) x and y of the grid cell that found each, from the corner of the tile's core."""
    outline_px: NDArray[np.float64]
    """(N, RAYS, 2), from `cell_px`, so that no digit depends on the tiling."""
    score: NDArray[np.float32]
    class_probabilities: NDArray[np.float32]


def _neighbourhood(reach: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the flat index steps, in raster order, and their (x, y) in pixels."""
    axis = torch.arange(-reach, reach + 1, device=device)
    dy, dx = (d.flatten() for d in torch.meshgrid(axis, axis, indexing="ij"))
    return dy * width + dx, torch.stack([dx, dy], dim=1).float() * STRIDE_PX


def _ray_lengths(log_rays: Tensor) -> Tensor:
    return (log_rays.float().exp() * TYPICAL_RADIUS_PX).clamp(*_RAY_RANGE_PX)


def decode(output: Tensor, threshold: float) -> Nuclei:
    """Find the nuclei in the core of one tile's (C, H/4, W/4) output, margin included."""
    channels, height, width = output.shape
    grid = output.permute(1, 2, 0).reshape(-1, channels)
    vote = grid[:, layout.CENTRE].float().sigmoid()
    offset = grid[:, layout.OFFSET].float() * STRIDE_PX

    margin = MARGIN_PX // STRIDE_PX
    rim = margin - _RIVAL_REACH
    rows, columns = (vote.view(height, width)[rim:-rim, rim:-rim] > _LEAST_VOTE).nonzero().T + rim
    cells = rows * width + columns

    steps, steps_px = _neighbourhood(_VOTE_REACH, width, grid.device)
    voters = cells[:, None] + steps
    voted_px = offset[voters] + steps_px
    miss = voted_px - offset[cells, None]
    miss2 = miss[..., 0].square() + miss[..., 1].square()
    votes = vote[voters] * (miss2 / (-2 * _VOTE_SIGMA_PX**2)).clamp_(min=-30).exp_()
    score = votes.sum(dim=1) / _FULL_VOTE

    strong = (score >= threshold).nonzero()[:, 0]
    cells, rows, columns, score = cells[strong], rows[strong], columns[strong], score[strong]
    share = votes[strong] / votes[strong].sum(dim=1, keepdim=True)
    centre_px = (share[..., None] * voted_px[strong]).sum(dim=1)

    kept = ~_inside_a_better_one(grid, width, cells, centre_px, score)
    kept &= (rows >= margin) & (rows < height - margin)
    kept &= (columns >= margin) & (columns < width - margin)

    opinions, share = grid[voters[strong[kept]]].float(), share[kept, :, None]
    rays_px = _ray_lengths((share * opinions[..., layout.LOG_RAYS]).sum(dim=1))
    probabilities = (share * opinions[..., layout.CLASS_LOGITS]).sum(dim=1).softmax(dim=1)
    cell_px = (torch.stack([columns[kept], rows[kept]], dim=1) - margin) * STRIDE_PX
    centre = centre_px[kept].cpu().numpy() + STRIDE_PX / 2
    return Nuclei(
        cell_px=cell_px.cpu().numpy(),
        outline_px=centre[:, None] + rays_px.cpu().numpy()[..., None] * layout.RAY_DIRECTIONS,
        score=score[kept].clamp(max=1).cpu().numpy(),
        class_probabilities=probabilities.cpu().numpy(),
    )


def _inside_a_better_one(
    grid: Tensor, width: int, cells: Tensor, centre_px: Tensor, score: Tensor
) -> Tensor:
    slot = torch.full((len(grid),), -1, device=grid.device)
    slot[cells] = torch.arange(len(cells), device=grid.device)
    steps, steps_px = _neighbourhood(_RIVAL_REACH, width, grid.device)
    rivals = slot[cells[:, None] + steps]
    own, step = (rivals >= 0).nonzero().T
    rival = rivals[own, step]
    better = (score[rival] > score[own]) | ((score[rival] == score[own]) & (rival < own))
    own, step, rival = own[better], step[better], rival[better]

    apart = centre_px[own] - centre_px[rival] - steps_px[step]
    turn = torch.atan2(apart[:, 1], apart[:, 0]) / (2 * math.pi)
    ray = (turn * layout.RAYS).round().long() % layout.RAYS
    reach_px = _INSIDE * _ray_lengths(grid[cells[rival], layout.LOG_RAYS.start + ray])
    inside = torch.zeros(len(cells), dtype=torch.bool, device=grid.device)
    inside[own[apart.norm(dim=1) < reach_px.clamp(min=_CLOSEST_PX)]] = True
    return inside
