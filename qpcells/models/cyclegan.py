"""The networks of the CycleGAN that Remedios et al. use, under their checkpoints' names."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

ALIGN_PX = 4


def _norm(kind: str) -> Callable[[int], nn.Module]:
    return {"batch": nn.BatchNorm2d, "instance": nn.InstanceNorm2d}[kind]


def _initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class _Residual(nn.Module):
    def __init__(self, width: int, norm: str) -> None:
        super().__init__()

        def half() -> list[nn.Module]:
            conv = nn.Conv2d(width, width, 3, bias=norm != "batch")
            return [nn.ReflectionPad2d(1), conv, _norm(norm)(width)]

        self.conv_block = nn.Sequential(*half(), nn.ReLU(inplace=True), *half())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv_block(x)


class Generator(nn.Module):
    """Maps channels from -1 to 1 to others. With `own_statistics`, inference normalises each
    tile by itself, as the authors' checkpoints need.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int = 3,
        width: int = 64,
        blocks: int = 9,
        norm: str = "batch",
        own_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.own_statistics, bias = own_statistics, norm != "batch"

        def unit(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
            return [conv, _norm(norm)(conv.out_channels), nn.ReLU(inplace=True)]

        widths = (width, 2 * width, 4 * width)
        layers = [nn.ReflectionPad2d(3), *unit(nn.Conv2d(inputs, width, 7, bias=bias))]
        for a, b in pairwise(widths):
            layers += unit(nn.Conv2d(a, b, 3, 2, 1, bias=bias))
        layers += [_Residual(widths[-1], norm) for _ in range(blocks)]
        for a, b in pairwise(widths[::-1]):
            layers += unit(nn.ConvTranspose2d(a, b, 3, 2, 1, 1, bias=bias))
        self.model = nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(width, outputs, 7))
        _initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(self.model(x))

    def for_inference(self) -> Generator:
        for layer in self.eval().requires_grad_(False).modules():
            if self.own_statistics and isinstance(layer, nn.BatchNorm2d):
                layer.running_mean = layer.running_var = None
        return self


def discriminator(inputs: int, width: int = 64, norm: str = "batch") -> nn.Sequential:
    """Return a PatchGAN, each of whose outputs judges 70 x 70 pixels."""
    layers: list[nn.Module] = [nn.Conv2d(inputs, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for factor, stride in ((1, 2), (2, 2), (4, 1)):
        conv = nn.Conv2d(factor * width, 2 * factor * width, 4, stride, 1, bias=norm != "batch")
        layers += [conv, _norm(norm)(conv.out_channels), nn.LeakyReLU(0.2, inplace=True)]
    network = nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, 1, 1))
    _initialise(network)
    return network
