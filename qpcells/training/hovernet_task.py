"""Training HoVer-Net."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.raster import paint_labels
from qpcells.models.compact.layout import RAY_DIRECTIONS, STRIDE_PX, TYPICAL_RADIUS_PX
from qpcells.models.devices import Device
from qpcells.models.finding import normalise
from qpcells.models.hovernet.network import INSET_PX, HoverNet
from qpcells.models.hovernet.targets import UNKNOWN_TYPE, distance_maps, hovernet_losses
from qpcells.models.hovernet.watershed import FOREGROUND
from qpcells.training.loop import Validation
from qpcells.training.optimiser import Schedule, make_optimisers
from qpcells.training.sampling import Sampler
from qpcells.training.validation import Validator

PAPER_EPOCHS, PAPER_HOVER_BATCH, PAPER_STEP_PX = 50, 4, 164
_PAPER_RATE, _NARROW_RATE = 1e-4, 0.01


@dataclass
class HoverNetTask:
    network: nn.Module
    sampler: Sampler
    validator: Validator
    pixel_size_um: float
    batch_size: int
    narrow: bool
    """The narrow network learns in one stage, with the compact network's optimisers."""
    pretrained: bool
    """Whether a first stage trains around a frozen encoder."""

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        rng = np.random.default_rng(key)
        parts = zip(*(self._example(rng) for _ in range(self.batch_size)), strict=True)
        return [torch.from_numpy(np.stack(part)) for part in parts]

    def _example(self, rng: Generator) -> list[NDArray]:
        assert isinstance(self.network, HoverNet)
        crop, inset = self.sampler.crop(rng), INSET_PX[self.network.mode]
        side, clicked = len(crop.rgb), np.isnan(crop.rays_px[:, 0])
        rays = np.nan_to_num(crop.rays_px, nan=1.5 * TYPICAL_RADIUS_PX)
        instances = paint_labels(crop.xy_px[:, None] + rays[..., None] * RAY_DIRECTIONS, side, side)
        allowed = crop.allowed_classes
        types = np.append(
            0, np.where(allowed.sum(axis=1) == 1, allowed.argmax(axis=1) + 1, UNKNOWN_TYPE)
        )
        known = (crop.known > 0).repeat(STRIDE_PX, 0).repeat(STRIDE_PX, 1)
        core = np.s_[..., inset : side - inset, inset : side - inset]
        # A click does not say which pixels are its nucleus, so those around it teach nothing.
        known = known[core] & ~np.append(False, clicked)[instances[core]]
        return [
            crop.rgb,
            types[instances[core]],
            distance_maps(instances, self.pixel_size_um)[core],
            known,
        ]

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        rgb, *targets = batch
        with torch.autocast(rgb.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = network(normalise(rgb, dtype))
        return hovernet_losses(output, *targets)

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        if self.narrow:
            return make_optimisers(self.network, _NARROW_RATE, 0.01, dtype)
        return [torch.optim.Adam(self.network.parameters(), _PAPER_RATE, fused=True)]

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        assert isinstance(self.network, HoverNet)
        if self.narrow:
            Schedule(warm_up_steps=20).apply(optimisers, step, progress)
            return
        stage, within = divmod(2 * progress, 1) if self.pretrained else (1.0, progress)
        (group,) = optimisers[0].param_groups
        if group.setdefault("stage", stage) != stage:
            group["stage"] = stage
            optimisers[0].state.clear()
        group["lr"] = _PAPER_RATE * (1 if within < 0.5 else 0.1)
        for part in self.network.pretrained_parts():
            part.requires_grad_(stage > 0)

    def validate(self, device: Device) -> Validation:
        assert isinstance(self.network, HoverNet)
        return self.validator(self.network, device, [FOREGROUND])
