"""Training the four point detectors, with the paper's settings or with ones that learn sooner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.images import ImageType
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.devices import Device
from qpcells.models.finding import normalise
from qpcells.models.points import base, fcn
from qpcells.models.points.base import PointNetwork
from qpcells.training.augment import adjust
from qpcells.training.fields import Field, FieldStore
from qpcells.training.loop import Validation
from qpcells.training.optimiser import Schedule, make_optimisers
from qpcells.training.sampling import Style, cut, disguise, turned
from qpcells.training.validation import Validator

EPOCH_STEPS = 200
_PATIENCE_EPOCHS, _PLATEAU_FACTOR, _PLATEAU_BATCHES = 25, 0.75, 4
_MOMENTUM = 0.9
_LONE_CROP_STEPS = 6
_REACH_PX = 16  # beyond a crop, within which a point still marks it
THRESHOLDS = tuple(round(0.05 * step, 2) for step in range(1, 19))


@dataclass(frozen=True)
class Settings:
    crop_px: int
    batch: int
    optimiser: str
    rate: float
    steps: int
    schedule: str = "constant"
    """Or `plateau`, which follows the validation loss, or `falling`, as for the compact network."""
    network: Mapping[str, Any] = field(default_factory=dict)
    disguised: bool = False
    """Whether crops get the compact network's artefacts and changes of stain, not the paper's."""
    lone_crop_px: int | None = None
    """Every `_LONE_CROP_STEPS`, one crop of this size stands for the batch."""


SETTINGS = {
    "paper": {
        "fcn": Settings(fcn.PATCH_PX, 32, "adam", 1e-4, 45_000, "plateau"),
        "unet": Settings(256, 1, "sgd", 5e-4, 100 * EPOCH_STEPS),
        "yollo": Settings(256, 4, "adam", 5e-5, 200 * EPOCH_STEPS),
        "lsm": Settings(27, 32, "nesterov", 0.05, 1000 * EPOCH_STEPS),
    },
    "fast": {
        "fcn": Settings(196, 6, "muon", 2e-3, 20_000, "falling", {"dense": False}, True, 380),
        "unet": Settings(96, 12, "muon", 3e-3, 20_000, "falling", {"dropout": 0.0}, True),
        "yollo": Settings(96, 8, "adam", 1e-3, 20_000, "falling"),
        "lsm": Settings(54, 32, "adam", 5e-4, 40_000, "falling", {"dropout": 0.1}),
    },
}


class PointSampler:
    """Picks a kind of region, then a region by area, then a place: half the time near a point."""

    def __init__(
        self, store: FieldStore, kinds: Sequence[str], network: PointNetwork, settings: Settings
    ) -> None:
        self._store, self._network, self._settings = store, network, settings
        zoom = USUAL_PIXEL_UM / network.pixel_size_um
        self._style = (
            Style(settings.crop_px, 0.6, ImageType.IHC, zoom) if settings.disguised else None
        )
        areas = np.array([f.rgb[..., 0].size if f.known is None else f.known.sum() for f in store])
        _, kind = np.unique(kinds, return_inverse=True)
        self._cumulative = np.cumsum(areas / np.maximum(np.bincount(kind, areas), 1)[kind])

    def batch(self, key: Sequence[int]) -> list[Tensor]:
        rng = np.random.default_rng(key)
        sides = [self._settings.crop_px] * self._settings.batch
        if self._settings.lone_crop_px and key[-1] % _LONE_CROP_STEPS == 0:
            sides = [self._settings.lone_crop_px]
        parts = zip(*(self._crop(side, rng) for side in sides), strict=True)
        return [torch.from_numpy(np.stack(part)) for part in parts]

    def _crop(self, side: int, rng: Generator) -> list[NDArray]:
        number = np.searchsorted(self._cumulative, rng.random() * self._cumulative[-1], "right")
        field = self._store.field(int(number))
        turn = turned(rng.uniform(0, 2 * np.pi), rng)
        # The pixel that a lone FCN patch labels lies half a pixel off its centre.
        centre = self._place(field, side, rng) - turn.T @ (0.5, 0.5)
        rgb, xy, known = cut(field, centre, turn, side)
        near = xy[(np.abs(xy - side / 2) < side / 2 + _REACH_PX).all(axis=1)]
        if self._style:
            rgb, visible = disguise(rgb, near, np.full(len(near), np.nan), self._style, rng)
            near = near[visible]
        else:
            rgb = adjust(rgb, rng)
        return [rgb, *self._network.targets(near.astype(np.float32), known)]

    def _place(self, field: Field, side: int, rng: Generator) -> NDArray[np.float64]:
        size = np.array(field.rgb.shape[1::-1])
        if side == fcn.PATCH_PX:  # one label a crop, so its three classes take turns
            rings = [(0, base.BODY_UM), (base.BODY_UM, base.MEMBRANE_UM), None]
            if (ring := rings[rng.integers(3)]) is None or not len(field.xy_px):
                return rng.random(2) * size
            radius, angle = (
                rng.uniform(*ring) / self._network.pixel_size_um,
                rng.uniform(0, 2 * np.pi),
            )
            return rng.choice(field.xy_px) + radius * np.array([np.cos(angle), np.sin(angle)])
        labelled_px = side - (fcn.patch_px(side) if isinstance(self._network, fcn.Fcn) else 0)
        centre = rng.random(2) * size
        if len(field.xy_px) and rng.random() < 0.5:
            centre = rng.choice(field.xy_px) + rng.uniform(-0.4, 0.4, 2) * labelled_px
        inset = np.minimum(0.35 * labelled_px, 0.45 * size)
        return np.clip(centre, inset, size - inset)


@dataclass
class PointTask:
    network: nn.Module
    sampler: PointSampler
    held_out: PointSampler
    validator: Validator
    settings: Settings

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        return self.sampler.batch(key)

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        assert isinstance(self.network, PointNetwork)
        rgb, *targets = batch
        with torch.autocast(rgb.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = network(normalise(rgb, dtype))
        return {"points": self.network.loss(output, *targets)}

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        weights, rate, kind = self.network.parameters(), self.settings.rate, self.settings.optimiser
        if kind == "muon":
            return make_optimisers(self.network, rate, Schedule.weight_decay, dtype)
        if kind == "adam":
            return [torch.optim.Adam(weights, rate, fused=True)]
        return [torch.optim.SGD(weights, rate, _MOMENTUM, nesterov=kind == "nesterov")]

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        if self.settings.schedule == "falling":
            Schedule(warm_up_steps=50).apply(optimisers, step, progress)
        elif self.settings.schedule == "plateau" and step and step % EPOCH_STEPS == 0:
            # The state lives in the optimiser, so that a checkpoint holds it.
            group, loss = optimisers[0].param_groups[0], self._held_out_loss()
            group["waited"] = (
                0 if loss < group.get("least", math.inf) else group.get("waited", 0) + 1
            )
            group["least"] = min(loss, group.get("least", math.inf))
            if group["waited"] == _PATIENCE_EPOCHS:
                group.update(lr=group["lr"] * _PLATEAU_FACTOR, waited=0)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        where, total = next(self.network.parameters()).device, 0.0
        self.network.eval()
        for number in range(_PLATEAU_BATCHES):
            batch = [part.to(where) for part in self.held_out.batch([number])]
            total += self.losses(self.network, batch, torch.float32)["points"].item()
        self.network.train()
        return total

    def validate(self, device: Device) -> Validation:
        assert isinstance(self.network, PointNetwork)
        usable = [t for t in THRESHOLDS if t >= self.network.least_threshold]
        return self.validator(self.network, device, usable)
