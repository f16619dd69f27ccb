"""What the compact network should output for labelled nuclei, and the loss on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qpcells.core.compiled import compiled
from qpcells.core.ragged import offsets_of
from qpcells.models.compact import layout
from qpcells.models.compact.layout import CENTRE_SIGMA_PX, STRIDE_PX, TYPICAL_RADIUS_PX

_CLICK_OFFSET_WEIGHT = 0.4  # a click is a rougher centre than a centroid
_TERM_WEIGHTS = {"centre": 0.5, "offset": 1.0, "outline": 3.0, "class": 0.7}
_CELLS_A_NUCLEUS = 40
"""A fixed divisor keeps a nucleus's weight the same in sparse and in crowded batches."""
_TEACHER_CENTRE_WEIGHT = 0.5  # where labels and teacher disagree on a nucleus, the labels lead


class Targets(NamedTuple):
    centre: Tensor
    """This and `known` are dense maps."""
    known: Tensor
    lean: Tensor
    """How far the centre logits should exceed what the labels say."""
    cell_index: Tensor
    """This and the next three have a row for each grid cell near a nucleus."""
    weight: Tensor
    offset: Tensor
    owner: Tensor
    log_rays: Tensor
    """This and the rest have a row for each nucleus."""
    outlined: Tensor
    allowed_classes: Tensor


@compiled
def _nearest(xy_px: NDArray, offsets: NDArray, side: int) -> tuple[NDArray, NDArray]:
    """Return each grid cell's nearest nucleus in its own crop, and the squared distance."""
    owner = np.zeros((len(offsets) - 1, side, side), np.int32)
    distance2 = np.full(owner.shape, np.float32(1e6))
    axis = (np.arange(side).astype(np.float32) + np.float32(0.5)) * np.float32(STRIDE_PX)
    for crop in range(len(owner)):
        for nucleus in range(offsets[crop], offsets[crop + 1]):
            dx2 = (axis - xy_px[nucleus, 0]) ** 2
            for row in range(side):
                dy2 = (axis[row] - xy_px[nucleus, 1]) ** 2
                if dy2 < 48**2:  # further than any nucleus gathers votes
                    for column in range(side):
                        if dx2[column] + dy2 < distance2[crop, row, column]:
                            distance2[crop, row, column] = dx2[column] + dy2
                            owner[crop, row, column] = nucleus
    return owner.ravel(), distance2.ravel()


def _inner(side: int) -> NDArray[np.float32]:
    """A nucleus on the crop's rim is cut, so its centre cannot be judged."""
    return np.pad(np.ones((side - 2, side - 2), np.float32), 1)


def make_targets(
    xy_px: list[NDArray[np.float32]],
    rays_px: list[NDArray[np.float32]],
    allowed_classes: list[NDArray[np.bool_]],
    known: NDArray[np.float32],
    lean: Sequence[float] | float = 0,
    click_radius_px: float = TYPICAL_RADIUS_PX,
) -> Targets:
    """Build the targets of a batch of square crops.

    Each list holds one array a crop: centres (N, 2); rays (N, RAYS), NaN for a click;
    and the classes that each nucleus may have (N, classes), all of them when unknown.
    `known` is 1 at the grid cells where every nucleus is labelled; elsewhere only class is taught.
    """
    side = known.shape[1]
    xy, rays = (np.concatenate(parts, dtype=np.float32) for parts in (xy_px, rays_px))
    outlined = ~np.isnan(rays[:, 0])
    rays[~outlined] = click_radius_px
    owner, distance2 = _nearest(xy, offsets_of(np.array([len(part) for part in xy_px])), side)
    centre = np.exp(np.maximum(distance2 / (-2 * CENTRE_SIGMA_PX**2), -30))
    # A large nucleus has an uncertain centre, so more of its cells learn to vote for it.
    reach = np.append(np.maximum(0.45 * rays.mean(axis=1), 1.15 * CENTRE_SIGMA_PX), np.float32(0))
    inner = _inner(side)
    near = np.flatnonzero((distance2 < 4.5 * reach[owner] ** 2) & np.resize(inner > 0, owner.shape))
    owner, reach2 = owner[near], reach[owner[near]] ** 2
    weight = np.exp(distance2[near] / (-2 * reach2)) * STRIDE_PX**2 / (2 * np.pi * reach2)
    cell = np.stack([near % side, near // side % side], axis=1).astype(np.float32) + 0.5
    arrays = (
        centre.reshape(known.shape),
        known * inner,
        np.full(len(known), lean, np.float32)[:, None, None],
        near,
        weight,
        xy[owner] / STRIDE_PX - cell,
        owner,
        np.log(rays / TYPICAL_RADIUS_PX),
        outlined,
        np.concatenate(allowed_classes),
    )
    return Targets(*map(torch.from_numpy, arrays))


def _shape_errors(cells: Tensor, offset: Tensor, log_rays: Tensor) -> tuple[Tensor, Tensor]:
    """Return the miss of the centre, and minus the logarithm of the two star shapes' overlap."""
    miss = (cells[..., layout.OFFSET] - offset).square().sum(-1).add(0.01).sqrt()
    own = cells[..., layout.LOG_RAYS]
    union = torch.logsumexp(2 * torch.maximum(own, log_rays), dim=-1)
    return miss, union - torch.logsumexp(2 * torch.minimum(own, log_rays), dim=-1)


def _weighted(sums: dict[str, Tensor], cells: int) -> dict[str, Tensor]:
    return {term: sums[term] * (w * _CELLS_A_NUCLEUS / cells) for term, w in _TERM_WEIGHTS.items()}


def compact_losses(output: Tensor, targets: Targets, class_weights: Tensor) -> dict[str, Tensor]:
    """Return the weighted loss terms, each masked to what is labelled; train on their sum."""
    grid = output.permute(0, 2, 3, 1)
    logits = grid[..., layout.CENTRE].float() - targets.lean
    near = grid.reshape(-1, grid.shape[-1]).index_select(0, targets.cell_index).float()
    log_rays, outlined, allowed = (
        column.index_select(0, targets.owner)
        for column in (targets.log_rays, targets.outlined, targets.allowed_classes)
    )
    miss, mismatch = _shape_errors(near, targets.offset, log_rays)

    # A coarse label allows several classes; any of them is right.
    log_p = near[:, layout.CLASS_LOGITS].log_softmax(dim=1)
    wrong_class = -torch.logsumexp(log_p.masked_fill(~allowed, -1e4), dim=1)
    class_weight = torch.where(allowed, class_weights, torch.inf).amin(dim=1)

    placed = targets.weight * targets.known.flatten().index_select(0, targets.cell_index)
    sums = {
        "centre": functional.binary_cross_entropy_with_logits(
            logits, targets.centre, targets.known, reduction="sum"
        ),
        "offset": (placed * miss * torch.where(outlined, 1.0, _CLICK_OFFSET_WEIGHT)).sum(),
        "outline": (placed * outlined * mismatch).sum(),
        "class": (targets.weight * class_weight * wrong_class).sum(),
    }
    return _weighted(sums, targets.centre.numel())


def taught_losses(output: Tensor, teacher: Tensor) -> dict[str, Tensor]:
    """Return the same terms against a teacher's output for the same crops, at a finer scale."""
    side, finer = output.shape[-1], teacher.shape[-1]
    zoom = finer / side
    own, theirs = (torch.arange(n, device=output.device) + 0.5 for n in (side, finer))

    # The teacher's peaks are narrower on the slide, so they are blurred to the width of ours.
    blur = CENTRE_SIGMA_PX / STRIDE_PX * math.sqrt(zoom**2 - 1)
    spread = ((own[:, None] * zoom - theirs) / blur).square().div(-2).exp()
    spread *= zoom / (blur * math.sqrt(2 * math.pi))
    centre = (spread @ teacher[:, layout.CENTRE].float().sigmoid() @ spread.T).clamp(max=1)

    # All else is taken from the nearest cell, since a mean would mix neighbours.
    nearest = (own * zoom).long()
    taught = teacher.permute(0, 2, 3, 1)[:, nearest][:, :, nearest].float()
    apart = theirs[nearest] / zoom - own
    offset = taught[..., layout.OFFSET] / zoom + torch.stack(
        torch.meshgrid(apart, apart, indexing="xy"), dim=-1
    )
    grid = output.permute(0, 2, 3, 1).float()
    miss, mismatch = _shape_errors(grid, offset, taught[..., layout.LOG_RAYS] - math.log(zoom))
    shares, log_p = (
        taught[..., layout.CLASS_LOGITS].softmax(-1),
        grid[..., layout.CLASS_LOGITS].log_softmax(-1),
    )
    inner = functional.pad(centre.new_ones(side - 2, side - 2), (1, 1, 1, 1))
    weight = centre * inner / layout.FULL_VOTE
    sums = {
        "centre": functional.binary_cross_entropy_with_logits(
            grid[..., layout.CENTRE], centre, inner * _TEACHER_CENTRE_WEIGHT, reduction="sum"
        ),
        "offset": (weight * miss).sum(),
        "outline": (weight * mismatch).sum(),
        "class": -(weight * (shares * log_p).sum(-1)).sum(),
    }
    return {f"taught {term}": loss for term, loss in _weighted(sums, centre.numel()).items()}
