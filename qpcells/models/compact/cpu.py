"""Folded, unpadded convolutions with their ReLU, as fast as a CPU can run them.

A 3x3 one in fp32 uses Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which needs a quarter of the
multiplications. oneDNN, which does the products, has no such algorithm for x86.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.compiled import compiled

Floats = NDArray[np.float32]

_KERNEL_TRANSFORM = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_PATCHES_AT_ONCE = 96  # enough to reuse the weights, and few enough to stay in the cache
_ON_X86 = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
)
_TWO, _FOUR, _FIVE, _EIGHT = map(np.float32, (2, 4, 5, 8))


def _one_dnn(
    weight: Tensor, bias: Tensor | None, stride: int, groups: int, after: str
) -> Callable[[Tensor], Tensor]:
    """These are the operators that `torch.compile` emits, without its minute of compiling."""
    shape = ((0, 0), (stride, stride), (1, 1), groups)
    usual_input = (1, weight.shape[1] * groups, 1 if groups > 1 else 64, _PATCHES_AT_ONCE)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        weight.contiguous(memory_format=torch.channels_last), *shape, usual_input
    )

    def run(picture: Tensor) -> Tensor:
        x = picture.contiguous()[None].permute(0, 3, 1, 2)
        y: Tensor = torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *shape, after, [], "")
        return y[0].permute(1, 2, 0)

    return run


def can_fuse(weight: Tensor) -> bool:
    if not (_ON_X86 and weight.is_cpu and torch.is_inference_mode_enabled()):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def large_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages, which are quicker to fill and to pick from. PyTorch does not."""
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def fused(conv: nn.Conv2d, after: str = "relu") -> Callable[[Tensor], Tensor]:
    """Return a function of (rows, columns, channels)."""
    assert conv.bias is not None
    if (conv.kernel_size, conv.stride, conv.weight.dtype) != ((3, 3), (1, 1), torch.float32):
        return _one_dnn(conv.weight, conv.bias, conv.stride[0], 1, after)
    spread = _KERNEL_TRANSFORM @ conv.weight @ _KERNEL_TRANSFORM.T
    weight = spread.permute(2, 3, 0, 1).reshape(-1, conv.in_channels, 1, 1)
    return partial(_winograd, _one_dnn(weight, None, 1, 36, "none"), conv.bias.numpy())


def _winograd(multiply: Callable[[Tensor], Tensor], bias: Floats, x: Tensor) -> Tensor:
    picture, height, width = x.contiguous().numpy(), x.shape[0] - 2, x.shape[1] - 2
    result = torch.empty(height, width, len(bias))
    patches = torch.zeros(1, _PATCHES_AT_ONCE, 36 * x.shape[2])
    spread, count = patches.numpy().reshape(-1, 6, 6, x.shape[2]), -(-height // 4) * -(-width // 4)
    for first in range(0, count, _PATCHES_AT_ONCE):
        _spread(picture, first, spread[: count - first])
        products = multiply(patches).numpy()  # for another shape, oneDNN would repack the weights
        _collect(products.reshape(-1, 6, 6, len(bias)), bias, first, result.numpy())
    return result


@compiled
def _spread_six(a: Floats, b: Floats) -> None:
    for c in range(a.shape[1]):
        even, odd = a[4, c] - _FOUR * a[2, c], a[3, c] - _FOUR * a[1, c]
        near, far = a[4, c] - a[2, c], _TWO * (a[3, c] - a[1, c])
        first = _FOUR * a[0, c] - _FIVE * a[2, c] + a[4, c]
        last = _FOUR * a[1, c] - _FIVE * a[3, c] + a[5, c]
        b[0, c], b[1, c], b[2, c] = first, even + odd, even - odd
        b[3, c], b[4, c], b[5, c] = near + far, near - far, last


@compiled
def _collect_six(a: Floats, b: Floats) -> None:
    for c in range(a.shape[1]):
        near, far = a[1, c] + a[2, c], a[3, c] + a[4, c]
        near_odd, far_odd = a[1, c] - a[2, c], a[3, c] - a[4, c]
        first, last = a[0, c] + near + far, near_odd + _EIGHT * far_odd + a[5, c]
        b[0, c], b[1, c], b[2, c], b[3, c] = (
            first,
            near_odd + _TWO * far_odd,
            near + _FOUR * far,
            last,
        )


@compiled
def _spread(picture: Floats, first: int, patches: Floats) -> None:
    """Transform the 6x6 patches from number `first` on. Beyond the picture lies zero."""
    height, width, channels = picture.shape
    across = -(-(width - 2) // 4)
    patch = np.empty((6, 6, channels), np.float32)
    for number in range(len(patches)):
        top, left = (first + number) // across * 4, (first + number) % across * 4
        for row in range(6):
            if top + row < height and left <= width - 6:
                _spread_six(picture[top + row, left : left + 6], patch[row])
                continue
            edge = np.zeros((6, channels), np.float32)
            for column in range(min(width - left, 6) * (top + row < height)):
                edge[column] = picture[top + row, left + column]
            _spread_six(edge, patch[row])
        _spread_six(patch.reshape(6, -1), patches[number].reshape(6, -1))


@compiled
def _collect(products: Floats, bias: Floats, first: int, picture: Floats) -> None:
    height, width, channels = picture.shape
    across = -(-width // 4)
    rows, line = np.empty((4, 6, channels), np.float32), np.empty((4, channels), np.float32)
    for number in range(len(products)):
        top, left = (first + number) // across * 4, (first + number) % across * 4
        _collect_six(products[number].reshape(6, -1), rows.reshape(4, -1))
        for row in range(min(height - top, 4)):
            _collect_six(rows[row], line)
            for column in range(min(width - left, 4)):
                target = picture[top + row, left + column]
                for c in range(channels):
                    target[c] = max(line[column, c] + bias[c], np.float32(0))
