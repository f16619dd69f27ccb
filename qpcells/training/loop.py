"""The training loop."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qpcells.core.files import replacing
from qpcells.models.compact.network import CompactNetwork, normalise
from qpcells.models.compact.targets import Targets, compact_losses
from qpcells.models.devices import Device
from qpcells.training.optimiser import make_optimisers
from qpcells.training.sampling import Sampler

log = logging.getLogger(__name__)
_CHECKPOINT_EVERY_S = 60


@dataclass(frozen=True)
class Schedule:
    """A short warm-up, a plateau, then a straight fall to zero."""

    steps: int
    crops_per_step: int = 16
    rate: float = 0.01
    weight_decay: float = 0.03
    falling_share: float = 0.7

    def factor(self, step: int) -> float:
        return min((step + 1) / 100, 1, (self.steps - step) / (self.falling_share * self.steps))


def balance(class_counts: Tensor) -> Tensor:
    """Weight rare classes up by a fourth root: more would make the model over-call them."""
    share = class_counts.clamp(min=1) / class_counts.sum().clamp(min=1)
    weights = share**-0.25
    return (weights / (weights * share).sum()).float()


def fit(
    network: CompactNetwork, sampler: Sampler, schedule: Schedule, device: Device, checkpoint: Path
) -> None:
    """Train in place, going on from `checkpoint` if it exists."""
    network.to(device.where, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    # Half precision would need loss scaling, which bfloat16's range makes needless.
    mixed = device.dtype == torch.bfloat16 or (
        device.where.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    dtype = torch.bfloat16 if mixed else torch.float32
    optimisers = make_optimisers(network, schedule.rate, schedule.weight_decay, dtype)
    first_step = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device.where, weights_only=True)
        first_step = state["step"]
        network.load_state_dict(state["network"])
        for optimiser, saved in zip(optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
    class_weights = balance(torch.from_numpy(sampler.class_counts)).to(device.where)

    saved_at, recent = time.monotonic(), []
    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(sampler.batch, first_step, schedule.crops_per_step)
        for step in range(first_step, schedule.steps):
            rgb, targets = coming.result()
            coming = loader.submit(sampler.batch, step + 1, schedule.crops_per_step)
            with torch.autocast(device.where.type, torch.bfloat16, enabled=mixed):
                output = network(normalise(rgb.to(device.where), dtype))
            targets = Targets(*(tensor.to(device.where) for tensor in targets))
            losses = compact_losses(output, targets, class_weights)
            recent.append(torch.stack(list(losses.values())))
            recent[-1].sum().backward()
            recent[-1].detach_()
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * schedule.factor(step)
                optimiser.step()
                optimiser.zero_grad()

            if time.monotonic() - saved_at > _CHECKPOINT_EVERY_S or step + 1 == schedule.steps:
                state = {"step": step + 1, "network": network.state_dict()}
                state["optimisers"] = [optimiser.state_dict() for optimiser in optimisers]
                with replacing(checkpoint) as partial, partial.open("wb") as file:
                    torch.save(state, file)
                means = zip(losses, torch.stack(recent).mean(dim=0).tolist(), strict=True)
                summary = ", ".join(f"{name} {mean:.3f}" for name, mean in means)
                log.info("Step %d of %d: %s", step + 1, schedule.steps, summary)
                saved_at, recent = time.monotonic(), []
