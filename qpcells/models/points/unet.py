"""U-Net, with spatial dropout."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.models.points import base

_WIDTHS = (32, 64, 128, 256, 512)


def _level(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Dropout2d(dropout),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class UNet(base.PointNetwork):
    margin_px = 112

    def __init__(self, dropout: float = 0.25) -> None:
        super().__init__()
        self.down = nn.ModuleList(_level(a, b, dropout) for a, b in pairwise((3, *_WIDTHS)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in _WIDTHS[-2::-1])
        self.up = nn.ModuleList(_level(2 * w, w, dropout) for w in _WIDTHS[-2::-1])
        self.head = nn.Conv2d(_WIDTHS[0], 3, 1)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(level(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([grow(x), skips.pop()], dim=1))
        return self.head(x)

    def targets(self, xy_px: NDArray[np.float32], known: NDArray[np.bool_]) -> list[NDArray]:
        classes = base.pixel_classes(xy_px, np.arange(len(known)) + 0.5, self.pixel_size_um)
        return [np.where(known, classes, base.UNLABELLED)]

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return base.pixel_loss(output, *targets)

    def points(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> base.Points:
        return base.body_peaks(self(x)[0], self.pixel_size_um, threshold)
