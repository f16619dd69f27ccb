"""What the compact network should output for labelled nuclei, and the loss on it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qpcells.models.compact import layout
from qpcells.models.compact.layout import CENTRE_SIGMA_PX, STRIDE_PX, TYPICAL_RADIUS_PX

_CLICK_OFFSET_WEIGHT = 0.4  # a click is a rougher centre than a centroid


class Targets(NamedTuple):
    """Dense `centre` and `known` maps, then one row for each grid cell near a nucleus."""

    centre: Tensor
    known: Tensor
    cell_index: Tensor
    weight: Tensor
    offset: Tensor
    log_rays: Tensor
    outlined: Tensor
    allowed_classes: Tensor


def make_targets(
    xy_px: list[NDArray[np.float32]],
    rays_px: list[NDArray[np.float32]],
    allowed_classes: list[NDArray[np.bool_]],
    known: NDArray[np.float32],
) -> Targets:
    """Build the targets of a batch of square crops.

    Each list holds one array a crop: centres (N, 2); rays (N, RAYS), NaN for a click;
    and the classes that each nucleus may have (N, classes), all of them when unknown.
    `known` is 1 at the grid cells where every nucleus is labelled; elsewhere only class is taught.
    """
    side = known.shape[1]
    axis = (np.arange(side, dtype=np.float32) + 0.5) * STRIDE_PX
    centre = np.zeros((len(xy_px), side * side), np.float32)
    # A nucleus on the crop's rim is cut, so its centre cannot be judged.
    inner = np.pad(np.ones((side - 2, side - 2), np.float32), 1)
    parts = []
    for crop, (xy, rays, allowed) in enumerate(zip(xy_px, rays_px, allowed_classes, strict=True)):
        if not len(xy):
            xy = np.full((1, 2), -1e3, np.float32)  # too far away to claim a cell
            rays = np.ones((1, layout.RAYS), np.float32)
            allowed = np.ones((1, allowed.shape[1]), bool)
        dx2, dy2 = (axis[:, None] - xy[:, 0]) ** 2, (axis[:, None] - xy[:, 1]) ** 2
        distance2 = (dy2[:, None] + dx2[None]).reshape(side * side, -1)
        owner = distance2.argmin(axis=1)
        distance2 = distance2[np.arange(side * side), owner]
        centre[crop] = np.exp(np.maximum(distance2 / (-2 * CENTRE_SIGMA_PX**2), -30))
        # A large nucleus has an uncertain centre, so more of its cells learn to vote for it.
        reach = np.fmax(0.45 * rays.mean(axis=1), 1.15 * CENTRE_SIGMA_PX)[owner]
        near = np.flatnonzero((distance2 < 4.5 * reach**2) & (inner.ravel() > 0))
        owner, reach = owner[near], reach[near]
        weight = np.exp(distance2[near] / (-2 * reach**2)) * STRIDE_PX**2 / (2 * np.pi * reach**2)
        offset = xy[owner] - np.stack([axis[near % side], axis[near // side]], axis=1)
        parts.append((near + crop * side * side, weight, offset, rays[owner], allowed[owner]))
    index, weight, offset, rays, allowed = (np.concatenate(p) for p in zip(*parts, strict=True))
    return Targets(
        centre=torch.from_numpy(centre.reshape(-1, side, side)),
        known=torch.from_numpy(known * inner),
        cell_index=torch.from_numpy(index),
        weight=torch.from_numpy(weight),
        offset=torch.from_numpy(offset / STRIDE_PX),
        log_rays=torch.from_numpy(np.nan_to_num(np.log(rays / TYPICAL_RADIUS_PX))),
        outlined=torch.from_numpy(~np.isnan(rays[:, 0])),
        allowed_classes=torch.from_numpy(allowed),
    )


def compact_losses(output: Tensor, targets: Targets, class_weights: Tensor) -> dict[str, Tensor]:
    """Return the weighted loss terms, each masked to what is labelled; train on their sum."""
    grid = output.permute(0, 2, 3, 1)
    # A fixed divisor keeps a nucleus's weight the same in sparse and in crowded batches.
    nuclei = targets.centre.numel() / 40
    centre = functional.binary_cross_entropy_with_logits(
        grid[..., layout.CENTRE].float(), targets.centre, targets.known, reduction="sum"
    )
    near = grid.reshape(-1, grid.shape[-1]).index_select(0, targets.cell_index).float()
    offset = (near[:, layout.OFFSET] - targets.offset).square().sum(1).add(0.01).sqrt()
    offset = offset * torch.where(targets.outlined, 1.0, _CLICK_OFFSET_WEIGHT)

    # Minus the logarithm of the overlap of two star shapes with one centre.
    log_rays = near[:, layout.LOG_RAYS]
    union = torch.logsumexp(2 * torch.maximum(log_rays, targets.log_rays), dim=1)
    overlap = torch.logsumexp(2 * torch.minimum(log_rays, targets.log_rays), dim=1)

    # A coarse label allows several classes; any of them is right.
    allowed = targets.allowed_classes
    log_p = near[:, layout.CLASS_LOGITS].log_softmax(dim=1)
    wrong_class = -torch.logsumexp(log_p.masked_fill(~allowed, -1e4), dim=1)
    class_weight = torch.where(allowed, class_weights, torch.inf).amin(dim=1)

    weight = targets.weight / nuclei
    placed = weight * targets.known.flatten().index_select(0, targets.cell_index)
    return {
        "centre": centre / nuclei * 0.5,
        "offset": (placed * offset).sum(),
        "outline": (placed * targets.outlined * (union - overlap)).sum() * 3.0,
        "class": (weight * class_weight * wrong_class).sum() * 0.7,
    }
