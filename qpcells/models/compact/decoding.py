"""From the compact network's output grid to nuclei, on the device that holds it.

Each grid cell names a centre and votes for it. A nucleus is a cell that gathers enough votes
and lies inside no better one. Both steps look a fixed distance around, never along a chain
of neighbours, so a tile's result does not depend on where the tile ends.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qpcells.models.compact import layout
from qpcells.models.compact.layout import OUTPUT_MARGIN_PX, STRIDE_PX, TYPICAL_RADIUS_PX
from qpcells.models.finding import Nuclei

_VOTE_REACH = 1  # in grid cells; both reaches are part of MARGIN_PX
_RIVAL_REACH = 3
_VOTE_SIGMA_PX = 3.0
_SHAPE_SHARPNESS = 4  # a loose vote counts for a nucleus, but would blur its outline
_CLOSEST_PX = 3.0
_LEAST_VOTE = 0.2  # fainter cells may vote, but as candidates they give false nuclei
_CANDIDATES_IN_CACHE = 16384
_DIRECTIONS = torch.from_numpy(layout.RAY_DIRECTIONS.T.copy()).float()
_RAY_RANGE_PX = (1.0, 60.0)  # a positive minimum keeps every outline simple after rounding


def _neighbourhood(reach: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a column of flat index steps, in raster order, and columns of x and y in pixels."""
    axis = torch.arange(-reach, reach + 1, device=device, dtype=torch.int32)
    dy, dx = (d.reshape(-1, 1) for d in torch.meshgrid(axis, axis, indexing="ij"))
    return dy * width + dx, torch.stack([dx, dy]).float() * STRIDE_PX


def _ray_lengths(log_rays: Tensor) -> Tensor:
    return (log_rays.float().exp() * TYPICAL_RADIUS_PX).clamp(*_RAY_RANGE_PX)


def _pick(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, several times faster than indexing does on a CPU."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


class _Votes(NamedTuple):
    """A row for each neighbour and a column for each candidate: long rows are quick on a CPU."""

    voters: Tensor
    xy_px: Tensor
    """(2, neighbours, candidates): the centres that they name, from the candidate's cell."""
    agreement: Tensor
    weight: Tensor

    def sums(self) -> Tensor:
        """Return three rows: each candidate's votes, and their weighted x and y."""
        return torch.cat([self.weight.sum(dim=0)[None], (self.xy_px * self.weight).sum(dim=1)])


def _votes(maps: Tensor, cells: Tensor, width: int) -> _Votes:
    """`maps` has three rows: each cell's vote, and the x and y of its offset in pixels."""
    steps, steps_px = _neighbourhood(_VOTE_REACH, width, maps.device)
    voters = cells + steps
    picked = maps.new_empty(3, voters.numel())
    for source, target in zip(maps, picked, strict=True):
        torch.index_select(source, 0, voters.flatten(), out=target)
    picked = picked.view(3, *voters.shape)
    xy = picked[1:].add_(steps_px)
    dx, dy = xy - xy[:, len(steps) // 2, None]
    agreement = dx.mul_(dx).addcmul_(dy, dy).mul_(-0.5 / _VOTE_SIGMA_PX**2).clamp_(min=-15).exp_()
    return _Votes(voters, xy, agreement, picked[0].mul_(agreement))


def decode(output: Tensor, threshold: float) -> list[Nuclei]:
    """Find the nuclei in the core of each tile's output, which includes `OUTPUT_MARGIN_PX`."""
    count, channels, height, width = output.shape
    grid = output.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    maps = grid.new_empty(3, len(grid), dtype=torch.float32)
    maps.copy_(grid[:, : len(maps)].contiguous().T)  # one pass over the grid, not one a row
    maps[layout.CENTRE].sigmoid_()
    maps[layout.OFFSET] *= STRIDE_PX

    margin = OUTPUT_MARGIN_PX // STRIDE_PX
    rim = margin - _RIVAL_REACH
    likely = maps[layout.CENTRE].view(-1, height, width)[:, rim:-rim, rim:-rim]
    likely = functional.pad(likely > min(_LEAST_VOTE, threshold), [rim] * 4)
    cells = likely.flatten().nonzero()[:, 0].int()
    parts = cells.split(_CANDIDATES_IN_CACHE) if cells.is_cpu else [cells]
    sums = torch.cat([_votes(maps, part, width).sums() for part in parts], dim=1)
    centre_px, score = sums[1:] / sums[0], sums[0] / layout.FULL_VOTE

    enough = (score >= threshold).nonzero()[:, 0]
    cells, score, centre_px = _pick(cells, enough), _pick(score, enough), centre_px[:, enough]
    place = torch.stack([cells % width, cells // width % height]) - margin
    in_core = (place >= 0).all(dim=0)
    in_core &= (place[0] < width - 2 * margin) & (place[1] < height - 2 * margin)
    kept = _unrivalled(in_core.nonzero()[:, 0], cells, score, centre_px, grid, width)

    cells = _pick(cells, kept)
    votes = _votes(maps, cells, width)
    shares = votes.weight * votes.agreement ** (_SHAPE_SHARPNESS - 1)
    shares /= shares.sum(dim=0)
    agreed = grid.new_zeros(len(cells), channels, dtype=torch.float32)
    for voters, share in zip(votes.voters, shares, strict=True):
        agreed.addcmul_(_pick(grid, voters).float(), share[:, None])
    sharp_px = (votes.xy_px * shares).sum(dim=1) + STRIDE_PX / 2
    rays = _ray_lengths(agreed[:, layout.LOG_RAYS])
    corners = [
        torch.addcmul(middle[:, None], rays, direction)
        for middle, direction in zip(sharp_px, _DIRECTIONS.to(grid.device), strict=True)
    ]
    found = [
        column.cpu().numpy()
        for column in (
            place.T[kept].long() * STRIDE_PX,
            torch.stack(corners, dim=2),
            _pick(score, kept).clamp(max=1),
            agreed[:, layout.CLASS_LOGITS].T.softmax(dim=0).T,
        )
    ]
    edges = cells.cpu().numpy().searchsorted([n * height * width for n in range(count + 1)])
    return [Nuclei(*(column[first:end] for column in found)) for first, end in pairwise(edges)]


def _unrivalled(
    tested: Tensor, cells: Tensor, score: Tensor, centre_px: Tensor, grid: Tensor, width: int
) -> Tensor:
    """Return those of the tested candidates whose centre lies inside no better one."""
    device = grid.device
    number = torch.zeros(len(grid), dtype=torch.int32, device=device)
    number[cells] = torch.arange(len(cells), dtype=torch.int32, device=device)
    scores = torch.zeros(len(grid), device=device)
    scores[cells] = score
    # Most duplicates lie right beside a better cell, so a short look first saves most of the work.
    for reach in (1, _RIVAL_REACH):
        steps, steps_px = _neighbourhood(reach, width, device)
        around, own = _pick(cells, tested) + steps, _pick(score, tested)
        theirs, earlier = _pick(scores, around), len(steps) // 2
        better = torch.cat([theirs[:earlier] >= own, theirs[earlier:] > own])
        step, column = better.nonzero().T.contiguous()
        rival_cell = _pick(around.flatten(), step * len(tested) + column)
        rival, loser = _pick(number, rival_cell), _pick(tested, column)
        dx, dy = (
            _pick(centre, loser) - _pick(centre, rival) - _pick(away[:, 0], step)
            for centre, away in zip(centre_px, steps_px, strict=True)
        )
        ray = (torch.atan2(dy, dx) * (layout.RAYS / (2 * math.pi))).round_().long() % layout.RAYS
        ray += rival_cell.long() * grid.shape[1] + layout.LOG_RAYS.start
        reach_px = _ray_lengths(_pick(grid.flatten(), ray)).clamp_(min=_CLOSEST_PX)
        inside = (dx.square() + dy.square() < reach_px.square()).float()
        tested = tested[torch.zeros_like(own).index_add_(0, column, inside) == 0]
    return tested
