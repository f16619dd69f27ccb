"""The fully convolutional classifier of a patch's central pixel."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.models.points import base

PATCH_PX, STRIDE_PX = 284, 4
LABELLED_PX = 142
"""The row and column of the pixel that a patch's output describes."""

_POOLED_LAYERS, _NEAR_LAYERS = 2, 6
_FAR_PX = 92  # on each side, which only the outer weights of the later layers see
_LAYERS = (  # channels, kernel, dilation
    *((32, 5, 1), (64, 5, 1), (128, 3, 1), (128, 3, 2), (256, 3, 2), (256, 3, 4)),
    *((256, 3, 4), (384, 3, 8), (384, 3, 8), (448, 4, 3), (512, 1, 1), (3, 1, 1)),
)


def patch_px(crop_px: int) -> int:
    """Return how much of a training crop one label sees."""
    return PATCH_PX if crop_px >= PATCH_PX else PATCH_PX - 2 * _FAR_PX


class Fcn(base.PointNetwork):
    """With `dense`, inference labels every pixel; else every fourth, at a sixteenth the cost.

    A crop smaller than a patch trains all but the later layers' outer weights, and much sooner.
    """

    pixel_size_um = 0.24
    margin_px = 176

    def __init__(self, dense: bool = True) -> None:
        super().__init__()
        self.dense, self.largest_tile_px = dense, 256 if dense else 1024
        inputs = (3, *(channels for channels, _, _ in _LAYERS))
        self.layers = nn.ModuleList(
            nn.Conv2d(before, channels, kernel, dilation=dilation)
            for before, (channels, kernel, dilation) in zip(inputs, _LAYERS, strict=False)
        )
        self.initialise()
        self._narrow()

    @torch.no_grad()
    def _narrow(self) -> None:
        """Start with most weight on each kernel's middle, so that the centre pixel is heard."""
        for number, layer in list(enumerate(self.layers))[_POOLED_LAYERS + 1 :]:
            assert isinstance(layer, nn.Conv2d)
            side = layer.kernel_size[0]
            taps = torch.where(
                (torch.arange(side) - (side - 1) / 2).abs() < 1, 1.0, 0.2 * (number < _NEAR_LAYERS)
            )
            window = torch.outer(taps, taps)
            layer.weight *= window / window.square().mean().sqrt()

    def forward(self, x: Tensor, dense: bool = False) -> Tensor:
        """Dense output drops the pools' strides, and dilates all later layers to make up."""
        spread, near = 1, x.shape[-1] < PATCH_PX
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Conv2d)
            weight = layer.weight
            if near and number >= _NEAR_LAYERS and layer.kernel_size[0] > 1:
                weight = weight[..., 1:-1, 1:-1].contiguous(memory_format=torch.channels_last)
            x = functional.conv2d(x, weight, layer.bias, dilation=layer.dilation[0] * spread)
            if layer is not self.layers[-1]:
                x = torch.relu_(x)
            if number < _POOLED_LAYERS:
                x = functional.max_pool2d(x, 2, stride=1 if dense else 2, dilation=spread)
                spread *= 2 if dense else 1
        return x

    def targets(self, xy_px: NDArray[np.float32], known: NDArray[np.bool_]) -> list[NDArray]:
        seen = patch_px(len(known))
        axis = seen // 2 + np.arange(0, len(known) - seen + 1, STRIDE_PX)
        classes = base.pixel_classes(xy_px, axis + 0.5, self.pixel_size_um)
        return [np.where(known[np.ix_(axis, axis)], classes, base.UNLABELLED)]

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return base.pixel_loss(output, *targets)

    def points(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> base.Points:
        step = 1 if self.dense else STRIDE_PX
        xy, score = base.body_peaks(self(x, self.dense)[0], step * self.pixel_size_um, threshold)
        return (xy - 0.5) * step + LABELLED_PX + 0.5, score
