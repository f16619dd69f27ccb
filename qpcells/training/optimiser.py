"""Muon for the hidden convolutions and AdamW for the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


class ConvolutionMuon(torch.optim.Optimizer):
    """Momentum whose step is made orthogonal (Jordan et al., 2024).

    PyTorch's own Muon takes only matrices, and only in bfloat16, which is slow on most CPUs.
    """

    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state: dict[str, Any] = self.state[weight]
                momentum = state.setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.05)
                # In this axis order a channels-last weight flattens without a copy.
                ahead = weight.grad.lerp(momentum, 0.95).permute(0, 2, 3, 1)
                step = _orthogonalise(ahead.flatten(1).to(self.dtype)).reshape(ahead.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(step.permute(0, 3, 1, 2), alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        gram = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        matrix = torch.addmm(matrix, gram, matrix, beta=3.4445)
    return matrix


def make_optimisers(
    network: nn.Module, rate: float, weight_decay: float, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Return optimisers that between them cover every parameter."""
    kernels = [p for p in network.parameters() if p.ndim == 4]
    hidden = kernels[1:-1]
    rest = [p for p in network.parameters() if not any(p is kernel for kernel in hidden)]
    return [
        ConvolutionMuon(hidden, rate, weight_decay, dtype),
        torch.optim.AdamW(rest, rate / 4, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    ]


@dataclass(frozen=True)
class Schedule:
    """A short warm-up, a plateau, then a straight fall to zero."""

    crops_per_step: int = 16
    rate: float = 0.01
    weight_decay: float = 0.03
    falling_share: float = 0.7
    warm_up_steps: int = 100

    def apply(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        factor = min((step + 1) / self.warm_up_steps, 1, (1 - progress) / self.falling_share)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * factor
