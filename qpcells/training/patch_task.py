"""Training the ResNet-18 patch classifier, with the settings of Remedios et al.'s code."""

import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.core.pixels import Rgb
from qpcells.evaluation.metrics import f1_score, mean_defined
from qpcells.models.devices import Device
from qpcells.models.resnet import PATCH_PX, PatchResNet, cut_patches
from qpcells.training.fields import Field
from qpcells.training.loop import Validation

PAPER_STEPS, PAPER_BATCH = 20_000, 256
_PEAK_RATE, _RISING_SHARE = 1e-3, 0.3
_VALIDATION_PATCHES = 100  # of each class
_HSV_LIMITS = np.array([0.4, 0.4, 0.2], np.float32)
_PATCH_SHAPE = (PATCH_PX, PATCH_PX, 3)


class Patches:
    """The patch of every nucleus that has one class, in a nameless file."""

    def __init__(self, fields: Iterable[Field], classes: int, file: BinaryIO) -> None:
        self._file, self._lock, self._start = file, threading.Lock(), file.seek(0, os.SEEK_END)
        labels = [np.empty(0, np.int16)]
        for field in fields:
            named = field.classes >= 0
            file.write(cut_patches(field.rgb, field.xy_px[named]).tobytes())
            labels.append(field.classes[named].astype(np.int16))
        self.by_class = [
            np.flatnonzero(np.concatenate(labels) == kind).astype(np.uint32)
            for kind in range(classes)
        ]

    def read(self, numbers: Iterable[int]) -> Rgb:
        size, parts = math.prod(_PATCH_SHAPE), []
        with self._lock:
            for number in numbers:
                self._file.seek(self._start + int(number) * size)
                parts.append(self._file.read(size))
        return np.frombuffer(b"".join(parts), np.uint8).reshape(-1, *_PATCH_SHAPE)


def _augmented(patch: Rgb, rng: Generator) -> NDArray[np.float32]:
    turned = np.rot90(patch[:: rng.choice([-1, 1])], int(rng.integers(4)))
    colours = (turned / 255).astype(np.float32, order="C")
    if rng.random() < 0.5:
        return colours
    hsv = (
        cv2.cvtColor(colours, cv2.COLOR_RGB2HSV)
        + rng.uniform(-1, 1, 3).astype(np.float32) * _HSV_LIMITS
    )
    return np.asarray(
        cv2.cvtColor(np.clip(hsv, 0, np.array([360, 1, 1], np.float32)), cv2.COLOR_HSV2RGB),
        np.float32,
    )


class PatchTask:
    def __init__(
        self,
        network: PatchResNet,
        training: Patches,
        validation: Patches,
        classes: Sequence[str],
        batch: int,
    ) -> None:
        self.network: nn.Module = network.train()
        self._training, self._classes, self._batch = training, classes, batch
        counts = np.array([len(numbers) for numbers in training.by_class])
        self._present = np.flatnonzero(counts)
        network.log_prior.copy_(torch.from_numpy(np.log((counts + 0.5) / (counts + 0.5).sum())))
        chosen = [
            np.random.default_rng(0).permutation(n)[:_VALIDATION_PATCHES]
            for n in validation.by_class
        ]
        self._held_out = torch.from_numpy(validation.read(np.concatenate(chosen)) / np.float32(255))
        # Weighted so, the balanced sample stands for all the validation cells.
        self._weights = torch.tensor(
            [len(a) / max(len(n), 1) for a, n in zip(validation.by_class, chosen, strict=True)]
        )
        self._truth = torch.from_numpy(np.repeat(np.arange(len(chosen)), [len(n) for n in chosen]))

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        rng = np.random.default_rng(key)
        kinds = rng.choice(self._present, self._batch)
        patches = self._training.read([rng.choice(self._training.by_class[kind]) for kind in kinds])
        return torch.from_numpy(
            np.stack([_augmented(patch, rng) for patch in patches])
        ), torch.from_numpy(kinds)

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        patches, kinds = batch
        with torch.autocast(patches.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = network(patches)
        return {"class": functional.cross_entropy(logits.float(), kinds)}

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        return [torch.optim.AdamW(self.network.parameters(), _PEAK_RATE, fused=True)]

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        """Follow PyTorch's one-cycle policy, whose own class must know the steps in advance."""
        rising = progress < _RISING_SHARE
        part = progress / _RISING_SHARE if rising else (1 - progress) / (1 - _RISING_SHARE)
        height, floor = (1 - math.cos(math.pi * part)) / 2, 1 / 25 if rising else 1 / 25e4
        optimisers[0].param_groups[0].update(
            lr=_PEAK_RATE * (floor + (1 - floor) * height), betas=(0.95 - 0.1 * height, 0.999)
        )

    @torch.no_grad()
    def validate(self, device: Device) -> Validation:
        """Score minus the loss on equally many cells of each class."""
        self.network.eval()
        logits = torch.cat(
            [
                self.network(part.to(device.where)).cpu()
                for part in self._held_out.split(PAPER_BATCH)
            ]
        )
        self.network.train()
        loss, found = functional.cross_entropy(logits, self._truth).item(), logits.argmax(dim=1)
        scores = {
            f"F1 {name}": f1_score(
                int((found[true] == kind).sum()), int(true.sum()), int((found == kind).sum())
            )
            for kind, name in enumerate(self._classes)
            if (true := self._truth == kind).any()
        }
        called, weights = (
            (logits + self.network.get_buffer("log_prior").cpu()).argmax(dim=1),
            self._weights[self._truth],
        )
        precision = {
            f"PPV {name}": float(
                weights[(called == kind) & true].sum()
                / weights[called == kind].sum().clamp(min=1e-9)
            )
            for kind, name in enumerate(self._classes)
            if (true := self._truth == kind).any()
        }
        figures = {
            "nuclei": len(found),
            "loss": loss,
            "mean class F1": mean_defined(list(scores.values())),
            **scores,
            **precision,
        }
        return Validation(
            -loss, {}, {"balanced sample": {key: round(value, 4) for key, value in figures.items()}}
        )
