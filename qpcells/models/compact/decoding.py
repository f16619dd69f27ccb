"""From the compact network's output grid to nuclei, on the device that holds it.

Each grid cell names a centre and votes for it. A nucleus is a cell that gathers enough votes
and lies inside no better one. Both steps look a fixed distance around, never along a chain
of neighbours, so a tile's result does not depend on where the tile ends.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from qpcells.models.compact import layout
from qpcells.models.compact.layout import OUTPUT_MARGIN_PX, STRIDE_PX, TYPICAL_RADIUS_PX
from qpcells.models.finding import Nuclei

_VOTE_REACH = 2  # in grid cells; both reaches are part of MARGIN_PX
_RIVAL_REACH = 3
_VOTE_SIGMA_PX = 2.5
_SHAPE_SHARPNESS = 3  # a loose vote counts for a nucleus, but would blur its outline
_CLOSEST_PX = 3.0
_LEAST_VOTE = 0.1
_DIRECTIONS = torch.from_numpy(layout.RAY_DIRECTIONS).float()
_RAY_RANGE_PX = (1.0, 60.0)  # a positive minimum keeps every outline simple after rounding


def _neighbourhood(reach: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the flat index steps, in raster order, and their (x, y) in pixels."""
    axis = torch.arange(-reach, reach + 1, device=device)
    dy, dx = (d.flatten() for d in torch.meshgrid(axis, axis, indexing="ij"))
    return dy * width + dx, torch.stack([dx, dy], dim=1).float() * STRIDE_PX


def _ray_lengths(log_rays: Tensor) -> Tensor:
    return (log_rays.float().exp() * TYPICAL_RADIUS_PX).clamp(*_RAY_RANGE_PX)


def _pick(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, several times faster than indexing does on a CPU."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


def decode(output: Tensor, threshold: float) -> list[Nuclei]:
    """Find the nuclei in the core of each tile's output, which includes `OUTPUT_MARGIN_PX`."""
    count, channels, height, width = output.shape
    grid = output.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    vote = grid[:, layout.CENTRE].float().sigmoid()
    offset_x, offset_y = grid[:, layout.OFFSET].T.float().contiguous() * STRIDE_PX

    margin = OUTPUT_MARGIN_PX // STRIDE_PX
    rim = margin - _RIVAL_REACH
    least = min(_LEAST_VOTE, threshold)
    tiles, rows, columns = (vote.view(-1, height, width)[:, rim:-rim, rim:-rim] > least).nonzero().T
    rows, columns = rows + rim, columns + rim
    cells = (tiles * height + rows) * width + columns

    steps, steps_px = _neighbourhood(_VOTE_REACH, width, grid.device)
    voters = cells[:, None] + steps
    x, y = _pick(offset_x, voters) + steps_px[:, 0], _pick(offset_y, voters) + steps_px[:, 1]
    own = len(steps) // 2
    miss2 = (x - x[:, own, None]).square_() + (y - y[:, own, None]).square_()
    agreement = miss2.div_(-2 * _VOTE_SIGMA_PX**2).clamp_(min=-15).exp_()
    votes = _pick(vote, voters) * agreement
    total = votes.sum(dim=1)
    centre_px = (
        torch.stack([(votes * x).sum(dim=1), (votes * y).sum(dim=1)], dim=1) / total[:, None]
    )
    score = total / layout.FULL_VOTE

    kept = (score >= threshold).nonzero()[:, 0]
    slot = torch.full((len(grid),), -1, device=grid.device)
    slot[cells[kept]] = kept
    # Most duplicates lie right beside a better cell, so a short look first saves most of the work.
    for reach in (1, _RIVAL_REACH):
        steps, steps_px = _neighbourhood(reach, width, grid.device)
        rivals = _pick(slot, _pick(cells, kept)[:, None] + steps)
        kept = kept[~_inside_a_rival(kept, rivals, steps_px, centre_px, score, grid, cells)]
    cell_px = (torch.stack([columns[kept], rows[kept]], dim=1) - margin) * STRIDE_PX
    core_px = torch.tensor([width, height], device=grid.device) * STRIDE_PX - 2 * OUTPUT_MARGIN_PX
    in_core = ((cell_px >= 0) & (cell_px < core_px)).all(dim=1)
    kept, cell_px = kept[in_core], cell_px[in_core]

    shares = _pick(votes, kept) * _pick(agreement, kept) ** (_SHAPE_SHARPNESS - 1)
    shares /= shares.sum(dim=1, keepdim=True)
    agreed = (shares[:, None] @ _pick(grid, _pick(voters, kept)).float())[:, 0]
    sharp_px = torch.stack([(shares * _pick(axis, kept)).sum(dim=1) for axis in (x, y)], dim=1)
    spokes = _ray_lengths(agreed[:, layout.LOG_RAYS, None]) * _DIRECTIONS.to(grid.device)
    found = [
        column.cpu().numpy()
        for column in (
            cell_px,
            spokes.add_(sharp_px[:, None] + STRIDE_PX / 2),
            score[kept].clamp(max=1),
            agreed[:, layout.CLASS_LOGITS].softmax(dim=1),
        )
    ]
    edges = tiles[kept].cpu().numpy().searchsorted(range(count + 1))
    return [Nuclei(*(column[first:end] for column in found)) for first, end in pairwise(edges)]


def _inside_a_rival(
    tested: Tensor,
    rivals: Tensor,
    steps_px: Tensor,
    centre_px: Tensor,
    score: Tensor,
    grid: Tensor,
    cells: Tensor,
) -> Tensor:
    """Mark each tested candidate whose centre lies inside a better one of its `rivals`."""
    lead = _pick(score, rivals.clamp(min=0)) - _pick(score, tested)[:, None]
    better = (rivals >= 0) & ((lead > 0) | ((lead == 0) & (rivals < tested[:, None])))
    row, step = better.nonzero().T.contiguous()
    rival = _pick(rivals.flatten(), row * rivals.shape[1] + step)

    apart = _pick(centre_px, _pick(tested, row)) - _pick(centre_px, rival) - _pick(steps_px, step)
    dx, dy = apart.T.contiguous()
    ray = (torch.atan2(dy, dx) * (layout.RAYS / (2 * math.pi))).round().long() % layout.RAYS
    log_ray = _pick(
        grid.flatten(), _pick(cells, rival) * grid.shape[1] + layout.LOG_RAYS.start + ray
    )
    reach_px = _ray_lengths(log_ray).clamp_(min=_CLOSEST_PX)
    inside = torch.zeros(len(tested), dtype=torch.bool, device=grid.device)
    inside[row[dx.square() + dy.square() < reach_px.square()]] = True
    return inside
