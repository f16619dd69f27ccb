"""A small U-shaped network whose every block folds to one convolution."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from qpcells.models.compact import bands, cpu
from qpcells.models.compact.decoding import decode
from qpcells.models.compact.layout import (
    ALIGN_PX,
    CENTRE,
    CLASS_LOGITS,
    LOG_RAYS,
    MARGIN_PX,
    OFFSET,
    OUTPUT_MARGIN_PX,
    RAYS,
    STRIDE_PX,
)
from qpcells.models.finding import Finder, Nuclei

WIDTHS, _DEPTH = (16, 64, 96, 160), 2


class Unit(nn.Module):
    """Convolution, batch norm, an optional identity path, and ReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, residual: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        self.residual = residual
        if residual:
            nn.init.constant_(self.norm.weight, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        return torch.relu_(y + x if self.residual else y)

    @torch.no_grad()
    def fold(self) -> None:
        """Absorb the norm and the identity path into the convolution."""
        assert isinstance(self.norm, nn.BatchNorm2d)
        self.conv = fuse_conv_bn_eval(self.conv, self.norm)
        if self.residual:
            self.conv.weight[:, :, 1, 1] += torch.eye(self.conv.out_channels).to(self.conv.weight)
        self.norm, self.residual = nn.Identity(), False


def _blocks(width: int, count: int) -> list[Unit]:
    return [Unit(width, width, 3, residual=True) for _ in range(count)]


def _trimmed(x: Tensor, cells: int) -> Tensor:
    return x[..., cells:-cells, cells:-cells] if cells else x


def _joined(coarse: Tensor, fine: Tensor) -> Tensor:
    """Add each coarse cell to the four beneath it, in one pass over memory."""
    count, channels, height, width = coarse.shape
    blocks = fine.permute(0, 2, 3, 1).reshape(count, height, 2, width, 2, channels)
    joined = blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return joined.reshape(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


class CompactNetwork(Finder):
    """Maps (B, 3, H, W) pixels from `normalise` to the (B, C, H/4, W/4) grid of `layout`.

    Only the coarsest level's depth is free, because the margins follow from kernels and depths.
    With `turned`, cells are found in the mean of two views, half a turn apart.
    """

    def __init__(
        self,
        classes: int,
        widths: Sequence[int] = WIDTHS,
        depth: int = _DEPTH,
        turned: bool = False,
    ) -> None:
        super().__init__()
        self.options: dict[str, Any] = {"widths": list(widths), "depth": depth, "turned": turned}
        self.margin_px = MARGIN_PX + 16 * (depth - _DEPTH)
        w2, w4, w8, w16 = widths
        self.down4 = nn.Sequential(Unit(3, w2, 4, 2), Unit(w2, w4, 3, 2), *_blocks(w4, 1))
        self.down8 = nn.Sequential(Unit(w4, w8, 3, 2), *_blocks(w8, 2))
        self.down16 = nn.Sequential(Unit(w8, w16, 2, 2), *_blocks(w16, depth), Unit(w16, w8, 1))
        self.up8 = nn.Sequential(*_blocks(w8, 1), Unit(w8, w4, 1))
        self.up4 = nn.Sequential(*_blocks(w4, 1), Unit(w4, w4, 1, residual=False))
        self.head = nn.Conv2d(w4, CLASS_LOGITS.start + classes, 1)
        assert self.head.bias is not None
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        nn.init.constant_(self.head.bias[CENTRE], -3.0)

    def forward(self, x: Tensor, trim_px: int = 0) -> Tensor:
        x4 = self.down4(x)
        x8 = self.down8(x4)
        x16 = _trimmed(self.down16(x8), trim_px // 16)
        x8 = self.up8(_joined(x16, _trimmed(x8, trim_px // 8)))
        x4 = self.up4(_joined(x8, _trimmed(x4, trim_px // 4)))
        output: Tensor = self.head(x4)
        return output

    def on_tiles(self, rgb: Tensor) -> Tensor:
        """Take tiles with `margin_px`, and spend no work on output beyond `OUTPUT_MARGIN_PX`."""
        output = self._one_view(rgb)
        if self.options["turned"]:
            other = self._one_view(rgb.flip(1, 2)).flip(2, 3)
            other[:, OFFSET] *= -1
            other[:, LOG_RAYS] = other[:, LOG_RAYS].roll(RAYS // 2, dims=1)
            output.lerp_(other, 0.5)
        return output

    def _one_view(self, rgb: Tensor) -> Tensor:
        inset_px, weight = self.margin_px - OUTPUT_MARGIN_PX, self.head.weight
        if not cpu.can_fuse(weight):
            output = self.forward(self.normalised(rgb), inset_px - inset_px % ALIGN_PX)
            return _trimmed(output, inset_px % ALIGN_PX // STRIDE_PX)
        sides = [(side - 2 * inset_px) // STRIDE_PX for side in rgb.shape[1:3]]
        output = cpu.large_empty((len(rgb), *sides, len(weight)), weight.dtype)
        for tile, target in zip(rgb, output, strict=True):
            bands.fill(target, self._in_bands(tile), inset_px // STRIDE_PX)
        return output.permute(0, 3, 1, 2)

    def _in_bands(self, tile: Tensor) -> bands.Map:
        def pixels(rows: slice, columns: slice) -> Tensor:
            return self.normalised(tile[None, rows, columns])[0].permute(1, 2, 0)

        def through(part: nn.Module, x: bands.Map) -> bands.Map:
            for conv in (m for m in part.modules() if isinstance(m, nn.Conv2d)):
                x = bands.convolved(x, conv, self._fused[conv])
            return x

        x4 = bands.Remembered(through(self.down4, pixels), self.margin_px // 4, shared=True)
        x8 = bands.Remembered(through(self.down8, x4), self.margin_px // 8, shared=True)
        up8 = through(self.up8, bands.joined(through(self.down16, x8), x8))
        return through(self.head, through(self.up4, bands.joined(up8, x4)))

    @cached_property
    def _fused(self) -> dict[nn.Conv2d, Callable[[Tensor], Tensor]]:
        hidden = {unit.conv: cpu.fused(unit.conv) for unit in self._units()}
        return hidden | {self.head: cpu.fused(self.head, "none")}

    def _units(self) -> list[Unit]:
        return [module for module in self.modules() if isinstance(module, Unit)]

    def class_logits(self, rgb: Tensor) -> tuple[Tensor, int]:
        """Return a map of them, and how far inside the input it starts."""
        return self.on_tiles(rgb)[:, CLASS_LOGITS], self.margin_px - OUTPUT_MARGIN_PX

    def find(self, rgb: Tensor, threshold: float, corner_px: tuple[int, int]) -> list[Nuclei]:
        return decode(self.on_tiles(rgb), threshold)

    def with_classes(self, blend: Tensor) -> CompactNetwork:
        """Return a copy with a class for each row of `blend`, which mixes the old ones' logits."""
        network, weights = CompactNetwork(len(blend), **self.options), self.state_dict()
        for key in ("head.weight", "head.bias"):
            rows = torch.tensordot(blend, weights[key][CLASS_LOGITS], 1)
            weights[key] = torch.cat([weights[key][: CLASS_LOGITS.start], rows])
        network.load_state_dict(weights)
        return network

    def folded(self) -> Self:
        """Return a copy for inference, with one convolution and one ReLU a unit."""
        network = super().folded()
        for unit in network._units():
            unit.fold()
        return network
