"""Training the compact network, from scratch or from another model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.core.objects import SAME_NUCLEUS_UM
from qpcells.evaluation.matching import match_points
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.compact.targets import Targets, compact_losses, taught_losses
from qpcells.models.devices import Device
from qpcells.models.finding import find_nuclei, normalise
from qpcells.models.store import Model
from qpcells.training.counts import place_count
from qpcells.training.fields import Field, rays_of
from qpcells.training.loop import Validation
from qpcells.training.optimiser import Schedule, make_optimisers
from qpcells.training.sampling import Sampler
from qpcells.training.validation import THRESHOLDS, Validator


def balance(class_counts: Tensor) -> Tensor:
    """Weight rare classes up by a fourth root: more would make the model over-call them."""
    share = class_counts.clamp(min=1) / class_counts.clamp(min=1).sum()
    weights = share**-0.25
    return (weights / (weights * share).sum()).float()


class Teacher:
    """A larger model with the same classes, which sees each crop enlarged to its own scale."""

    def __init__(self, model: Model, pixel_size_um: float, device: Device) -> None:
        self._network, self._dtype = device.place(model.finder().folded()), device.dtype
        self._zoom = pixel_size_um / model.card.pixel_size_um

    @torch.no_grad()
    def output(self, rgb: Tensor) -> Tensor:
        side = round(rgb.shape[1] * self._zoom)
        enlarged = functional.interpolate(normalise(rgb), side, mode="bicubic")
        return self._network(enlarged.to(self._dtype, memory_format=torch.channels_last))


@dataclass
class CompactTask:
    network: nn.Module
    sampler: Sampler
    validator: Validator
    schedule: Schedule
    fixed_threshold: float | None = None
    """Given when no label says where nuclei are not: then only the classes are learned."""
    teacher: Teacher | None = None

    def __post_init__(self) -> None:
        self._class_weights = balance(torch.from_numpy(self.sampler.class_counts))
        self.network.train(self.fixed_threshold is None)
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(self.fixed_threshold is None or name.startswith("head."))

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        rgb, targets = self.sampler.batch(key, self.schedule.crops_per_step)
        return rgb, *targets

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        rgb, *targets = batch
        with torch.autocast(rgb.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = network(normalise(rgb, dtype))
        self._class_weights = self._class_weights.to(rgb.device)
        losses = compact_losses(output, Targets(*targets), self._class_weights)
        return losses | taught_losses(output, self.teacher.output(rgb)) if self.teacher else losses

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        if self.fixed_threshold is not None:
            return [
                torch.optim.Adam([p for p in self.network.parameters() if p.requires_grad], 0.01)
            ]
        return make_optimisers(self.network, self.schedule.rate, self.schedule.weight_decay, dtype)

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        self.schedule.apply(optimisers, step, progress)

    def validate(self, device: Device) -> Validation:
        assert isinstance(self.network, CompactNetwork)
        return self.validator(
            self.network, device, [self.fixed_threshold] if self.fixed_threshold else THRESHOLDS
        )


class Start:
    """The model that is fine-tuned, and how its classes fall among the user's."""

    def __init__(self, model: Model, classes: int, device: Device) -> None:
        network = model.network()
        assert isinstance(network, CompactNetwork)
        self.model, self.network, self._device = model, network, device
        self._folded = device.place(network.folded())
        self._together = np.full((classes, len(model.card.classes)), 1e-3)

    def study(self, field: Field) -> Field:
        """Count how the classes meet, and lend our outlines to the nuclei that were only clicked.

        Without those, training on clicks would let the outlines decay.
        """
        if field.count is not None:
            return place_count(field, self._folded, self._device)
        nuclei = find_nuclei(self._folded, field.rgb, min(THRESHOLDS), self._device)
        centres = nuclei.outline_px.mean(axis=1)
        match = match_points(field.xy_px, centres, SAME_NUCLEUS_UM / self.model.card.pixel_size_um)
        named = match.where(field.classes[match.label_index] >= 0)
        np.add.at(
            self._together,
            field.classes[named.label_index],
            nuclei.class_probabilities[named.prediction_index],
        )
        clicks = match.where(np.isnan(field.rays_px[match.label_index, 0]))
        xy, rays = field.xy_px.copy(), field.rays_px.copy()
        xy[clicks.label_index] = centres[clicks.prediction_index]
        rays[clicks.label_index] = rays_of(nuclei.outline_px[clicks.prediction_index])
        return replace(field, xy_px=xy, rays_px=rays)

    def renamed(self, classes: Sequence[str]) -> NDArray[np.intp]:
        """Return the user's class for each of the model's: its namesake, or what it meets most."""
        most = self._together.argmax(axis=0)
        return np.array(
            [
                classes.index(n) if n in classes else m
                for n, m in zip(self.model.card.classes, most, strict=True)
            ]
        )

    def adapted(self, classes: Sequence[str]) -> CompactNetwork:
        """Return the network with the user's classes, each starting as a blend of the old ones."""
        blend = self._together / self._together.sum(axis=1, keepdims=True)
        for column, name in enumerate(self.model.card.classes):
            if name in classes:
                blend[classes.index(name)] = np.eye(blend.shape[1])[column]
        return self.network.with_classes(torch.from_numpy(blend).float())
