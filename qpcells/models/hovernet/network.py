"""The network. Its tensors have the names of the authors' checkpoints, slashes and all."""

from collections import OrderedDict
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from qpcells.models.finding import Finder, Nuclei
from qpcells.models.hovernet.watershed import decode

FULL_WIDTH, NARROW_WIDTH = 64, 8
INPUT_PX = {"original": 270, "fast": 256}
INSET_PX = {"original": 95, "fast": 46}
"""How far inside its input the output starts."""


def _chain(*layers: tuple[str, nn.Module]) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _activation(prefix: str, width: int) -> list[tuple[str, nn.Module]]:
    return [(f"{prefix}bn", nn.BatchNorm2d(width)), (f"{prefix}relu", nn.ReLU(inplace=True))]


def _conv(inputs: int, outputs: int, kernel: int = 1, **options: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, bias=False, **options)  # type: ignore[arg-type]


def _centre(x: Tensor, like: Tensor) -> Tensor:
    top, left = ((a - b) // 2 for a, b in zip(x.shape[2:], like.shape[2:], strict=True))
    return x[..., top : top + like.shape[2], left : left + like.shape[3]]


class _PadAfter(nn.Module):
    """At stride 2, TensorFlow pads an even side only after it. The weights expect that."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1))


class _Stage(nn.Module):
    def __init__(self, inputs: int, width: int, units: int, stride: int) -> None:
        super().__init__()

        def unit(first: bool) -> nn.Sequential:
            strided = first and stride == 2
            return _chain(
                *([] if first else _activation("preact/", 4 * width)),
                ("conv1", _conv(inputs if first else 4 * width, width)),
                *_activation("conv1/", width),
                *([("pad", _PadAfter())] if strided else []),
                ("conv2", _conv(width, width, 3, stride=1 + strided, padding=int(not strided))),
                *_activation("conv2/", width),
                ("conv3", _conv(width, 4 * width)),
            )

        self.units = nn.ModuleList(unit(number == 0) for number in range(units))
        self.shortcut = _conv(inputs, 4 * width, stride=stride)
        self.blk_bna = _chain(*_activation("", 4 * width))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        for unit in self.units:
            x = shortcut = unit(x).add_(shortcut)
        return self.blk_bna(x)


class _Dense(nn.Module):
    def __init__(self, inputs: int, width: int, units: int, kernel: int) -> None:
        super().__init__()
        sizes = [inputs + number * width // 2 for number in range(units + 1)]
        self.units = nn.ModuleList(
            _chain(
                *_activation("preact_bna/", size),
                ("conv1", _conv(size, 2 * width)),
                *_activation("conv1/", 2 * width),
                ("conv2", _conv(2 * width, width // 2, kernel, groups=4)),
            )
            for size in sizes[:-1]
        )
        self.blk_bna = _chain(*_activation("", sizes[-1]))

    def forward(self, x: Tensor) -> Tensor:
        for unit in self.units:
            new = unit(x)
            x = torch.cat([_centre(x, new), new], dim=1)
        return self.blk_bna(x)


class _Branch(nn.Module):
    def __init__(self, outputs: int, width: int, kernel: int) -> None:
        super().__init__()

        def level(size: int, units: int) -> nn.Sequential:
            return _chain(
                ("conva", _conv(4 * size, size, kernel)),
                ("dense", _Dense(size, width, units, kernel)),
                ("convf", _conv(2 * size, 2 * size)),
            )

        self.u3, self.u2 = level(4 * width, 8), level(2 * width, 4)
        self.u1 = _chain(("conva", _conv(4 * width, width, kernel, padding=kernel // 2)))
        self.u0 = _chain(*_activation("", width), ("conv", nn.Conv2d(width, outputs, 1)))

    def forward(self, x: Tensor, d1: Tensor, d0: Tensor) -> Tensor:
        for level, skip in ((self.u3, d1), (self.u2, d0)):
            x = functional.interpolate(level(x), scale_factor=2)
            x = x.add_(_centre(skip, x))
        return self.u0(self.u1(x))


class HoverNet(Finder):
    """`types` counts the background too; with 0 there is no type branch.

    `enlarge` is how much finer the watershed works, since its constants suit 0.25 µm a pixel.
    """

    largest_tile_px: int | None = 640

    def __init__(self, mode: str, types: int, width: int = FULL_WIDTH, enlarge: float = 1) -> None:
        super().__init__()
        self.mode, self.enlarge = mode, enlarge
        self.margin_px = {"original": 144, "fast": 96}[mode]
        kernel, padding = (3, 3) if mode == "fast" else (5, 0)
        self.conv0 = _chain(("/", _conv(3, width, 7, padding=padding)), *_activation("", width))
        self.d0, self.d1 = _Stage(width, width, 3, 1), _Stage(4 * width, 2 * width, 4, 2)
        self.d2, self.d3 = _Stage(8 * width, 4 * width, 6, 2), _Stage(16 * width, 8 * width, 3, 2)
        self.conv_bot = _conv(32 * width, 16 * width)
        outputs = {"np": 2, "hv": 2, **({"tp": types} if types else {})}
        self.decoder = nn.ModuleDict({k: _Branch(n, width, kernel) for k, n in outputs.items()})
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d) and not name.endswith("u0.conv"):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def pretrained_parts(self) -> list[nn.Module]:
        """Return what the first stage of training leaves as it is."""
        return [self.d0.units, self.d1, self.d2, self.d3]

    def forward(self, x: Tensor) -> Tensor:
        """Take pixels from `normalise`. Return the `np`, `hv` and `tp` channels, in that order."""
        d0 = self.d0(self.conv0(((x.float() * 64 + 192) / 255).to(x.dtype)))
        d1 = self.d1(d0)
        d2 = self.d2(d1)
        bottom = functional.interpolate(self.conv_bot(self.d3(d2)), scale_factor=2).add_(d2)
        return torch.cat([branch(bottom, d1, d0) for branch in self.decoder.values()], dim=1)

    def folded(self) -> Self:
        network = super().folded()
        for chain in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
            for (first, conv), (second, norm) in pairwise(list(chain.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(chain, first, fuse_conv_bn_eval(conv, norm))
                    setattr(chain, second, nn.Identity())
        return network

    def _on_tiles(self, rgb: Tensor) -> tuple[Tensor, int]:
        x = self.normalised(rgb)
        trim = int(self.mode == "original")  # it takes sides of 8n + 6
        output = self(x[..., trim : x.shape[2] - trim, trim : x.shape[3] - trim])
        return output, trim + INSET_PX[self.mode]

    def class_logits(self, rgb: Tensor) -> tuple[Tensor, int]:
        """Return a map of them, and how far inside the input it starts."""
        output, inset = self._on_tiles(rgb)
        return output[:, 5:], inset

    def find(self, rgb: Tensor, threshold: float, corner_px: tuple[int, int]) -> list[Nuclei]:
        outputs, inset = self._on_tiles(rgb)
        return [
            decode(o.float().cpu(), self.margin_px - inset, self.enlarge, threshold)
            for o in outputs
        ]
