"""The patch classifier of Remedios et al.: ResNet-18 with instance norm, on 41 x 41 pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.core.pixels import Rgb

PATCH_PX = 41


class _Standardise(torch.autograd.Function):
    """Instance norm with no affine terms. PyTorch's own doubles a step's cost at this size."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        centred = x - x.mean((2, 3), keepdim=True)
        gain = torch.rsqrt(centred.square().mean((2, 3), keepdim=True) + 1e-5).to(x.dtype)
        context.save_for_backward(y := centred.mul_(gain), gain)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (y, gain), (gradient,) = context.saved_tensors, gradients
        along = (gradient * y).mean((2, 3), keepdim=True)
        return (
            (gradient - gradient.mean((2, 3), keepdim=True)).addcmul_(y, along, value=-1).mul_(gain)
        )


class _InstanceNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Standardise.apply(x)  # type: ignore[no-untyped-call]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs)
        shortcut = (
            [nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)] if stride > 1 else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(y + self.downsample(x))


class PatchResNet(nn.Module):
    """Maps (B, 41, 41, 3) colours from 0 to 1 to logits. Its tensors have torchvision's names.

    Instance norm discards how dark a patch is; `batch_norm` is for tasks where that is the signal.
    """

    log_prior: Tensor

    def __init__(self, classes: int, batch_norm: bool = False) -> None:
        super().__init__()

        def norm(width: int) -> nn.Module:
            return nn.BatchNorm2d(width) if batch_norm else _InstanceNorm()

        def layer(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_Block(inputs, outputs, norm), _Block(outputs, outputs, norm))

        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), norm(64)
        self.layer1, self.layer2 = layer(64, 64), layer(64, 128)
        self.layer3, self.layer4 = layer(128, 256), layer(256, 512)
        self.fc = nn.Linear(512, classes)
        # Balanced sampling teaches that all classes are equally common; adding this undoes it.
        self.register_buffer("log_prior", torch.zeros(classes))

    def forward(self, patches: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(patches.permute(0, 3, 1, 2))).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(dim=(2, 3)))


def cut_patches(rgb: Rgb, xy_px: NDArray[np.floating]) -> Rgb:
    """Return (N, 41, 41, 3) patches around points. White lies beyond the picture."""
    half = PATCH_PX // 2
    padded = np.pad(rgb, ((half, half), (half, half), (0, 0)), constant_values=255)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (PATCH_PX, PATCH_PX, 3))
    x, y = np.clip(xy_px, 0, np.array(rgb.shape[1::-1]) - 1).astype(int).T
    return windows[y, x, 0]
