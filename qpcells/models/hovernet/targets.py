"""What HoVer-Net should output for labelled nuclei, and the loss on it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

UNKNOWN_TYPE = -1
_LEAST_AREA_UM2 = 30 * 0.25**2


def distance_maps(instances: NDArray[np.int32], pixel_size_um: float) -> NDArray[np.float32]:
    """Return (2, H, W): each pixel's place in its nucleus, from -1 to 1 across and down."""
    maps, (y, x) = np.zeros((2, *instances.shape), np.float32), np.nonzero(instances)
    owners = instances[y, x]
    areas = np.maximum(np.bincount(owners), 1)
    large = (areas * pixel_size_um**2 >= _LEAST_AREA_UM2)[owners]
    for plane, along in zip(maps, (x, y), strict=True):
        offsets = along - np.floor(np.bincount(owners, along) / areas + 0.5)[owners]
        sides, reach = 2 * owners + (offsets > 0), np.ones(2 * len(areas))
        np.maximum.at(reach, sides, np.abs(offsets))
        plane[y, x] = large * offsets / reach[sides]
    return maps


def _class_losses(logits: Tensor, classes: Tensor, known: Tensor) -> Tensor:
    """Return cross-entropy plus Dice, which is summed over the classes."""
    log_p = logits.log_softmax(dim=1)
    true = functional.one_hot(classes.clamp(min=0), logits.shape[1]).movedim(-1, 1) * known[:, None]
    p, axes = log_p.exp() * known[:, None], (0, 2, 3)
    dice = 1 - (2 * (p * true).sum(axes) + 1e-3) / (p.sum(axes) + true.sum(axes) + 1e-3)
    return dice.sum() - (log_p * true).sum() / known.sum().clamp(min=1)


def hovernet_losses(
    output: Tensor, types: Tensor, maps: Tensor, known: Tensor
) -> dict[str, Tensor]:
    """`types` is 0 for background and `UNKNOWN_TYPE` for a nucleus with no class."""
    output, inside = output.float(), types != 0
    error = output[:, 2:4] - maps
    down, across = torch.meshgrid(*[torch.arange(-2.0, 3, device=output.device)] * 2, indexing="ij")
    kernels = torch.stack([across, down])[:, None] / (across**2 + down**2).clamp(min=1)
    slope_error = functional.conv2d(error, kernels, padding=2, groups=2)

    def mean_square(values: Tensor, where: Tensor) -> Tensor:
        return (values.square().mean(dim=1) * where).sum() / where.sum().clamp(min=1)

    losses = {
        "nucleus": _class_losses(output[:, :2], inside.long(), known),
        "distance": mean_square(error, known),
        "slope": mean_square(slope_error, known & inside),
    }
    if output.shape[1] > 4:
        losses["type"] = _class_losses(output[:, 4:], types, known & (types != UNKNOWN_TYPE))
    return losses
