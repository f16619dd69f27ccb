"""Training the segmentation-constrained CycleGAN. A is the source's look, and B the target's."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator as Random
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.core.objects import SAME_NUCLEUS_UM
from qpcells.core.pixels import Rgb
from qpcells.core.raster import STORED_DIRECTIONS, paint_labels
from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import f1_score, ratio
from qpcells.inference.looks import generate
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.cyclegan import Generator, discriminator
from qpcells.models.devices import Device
from qpcells.models.finding import find_nuclei
from qpcells.models.store import open_model
from qpcells.training.fields import Field, FieldStore
from qpcells.training.loop import Validation

_CYCLE_WEIGHT, _POOL, _DETAIL_PX = 10, 50, 17
_LEAST_DARKER = 0.8  # of nuclei; an inverted mapping makes them pale
_JITTER = np.array([0.1, 0.1, 0.05])  # brightness, contrast, saturation


@dataclass(frozen=True)
class Settings:
    width: int
    blocks: int
    crop_px: int
    batch: int
    rate: float
    epochs: int
    anchored_share: float = 0
    """For this share of the steps a fading loss holds the output to a first guess, which sets
    nuclei dark and spares the steps in which a CycleGAN finds its colours."""
    falling_share: float = 0
    detail_weight: float = 0
    """Of a lasting loss that holds only the first guess's light and dark at a nucleus's scale."""


SETTINGS = {
    "paper": Settings(64, 9, 256, 2, 2e-4, 100),
    "fast": Settings(
        16, 4, 96, 3, 1e-3, 100, anchored_share=0.3, falling_share=0.5, detail_weight=30
    ),
}


def _squared(scores: Tensor, wanted: float) -> Tensor:
    return (scores.float() - wanted).square().mean()


def _detail(picture: Tensor) -> Tensor:
    grey = picture.float().mean(dim=1, keepdim=True)
    for side in ((1, _DETAIL_PX), (_DETAIL_PX, 1)):
        grey = functional.avg_pool2d(grey, side, 1, [n // 2 for n in side], count_include_pad=False)
    return picture.float().mean(dim=1, keepdim=True) - grey


class CycleGan(nn.Module):
    def __init__(self, inputs: int, kinds: int, settings: Settings) -> None:
        super().__init__()
        size, self._detail_weight = (settings.width, settings.blocks), settings.detail_weight
        self.a_to_b, self.b_to_a = Generator(inputs, 3, *size), Generator(3, inputs, *size)
        self.segmenter = Generator(3, kinds, *size)
        self.judges = nn.ModuleList(discriminator(n, settings.width) for n in (inputs, 3))
        self._pools: tuple[list[Tensor], list[Tensor]] = [], []

    def forward(
        self, a: Tensor, b: Tensor, mask: Tensor, guess: Tensor, anchor: float
    ) -> dict[str, Tensor]:
        """Return the losses. Each reaches only its own networks, so one backward pass serves."""
        fake_b, fake_a = self.a_to_b(a), self.b_to_a(b)
        sides = list(zip(self.judges, (a, b), (fake_a, fake_b), self._pools, strict=True))
        self.judges.requires_grad_(False)
        fooled = [_squared(judge(fake), 1) for judge, _, fake, _ in sides]
        self.judges.requires_grad_(True)
        judged = [
            (_squared(judge(real), 1) + _squared(judge(_pooled(fake.detach(), pool)), 0)) / 2
            for judge, real, fake, pool in sides
        ]
        p = self.segmenter.model(fake_b).float().softmax(dim=1)
        true, axes = functional.one_hot(mask, p.shape[1]).movedim(-1, 1), (0, 2, 3)
        cycles = [
            (back.float() - real).abs().mean()
            for back, real in ((self.b_to_a(fake_b), a), (self.a_to_b(fake_a), b))
        ]
        return {
            "fooling": fooled[0] + fooled[1],
            "judging": judged[0] + judged[1],
            "cycle": _CYCLE_WEIGHT * (cycles[0] + cycles[1]),
            "dice": 1 - (2 * (p * true).sum(axes) / (p.sum(axes) + true.sum(axes) + 1e-7)).mean(),
            "anchor": anchor * _CYCLE_WEIGHT * (fake_b.float() - guess).abs().mean(),
            "detail": self._detail_weight * _detail(fake_b - guess).abs().mean(),
        }


def _pooled(fakes: Tensor, pool: list[Tensor]) -> Tensor:
    """Half the time, show the judge an earlier fake instead, so that it does not forget them."""
    shown = []
    for fake in fakes:
        if len(pool) < _POOL:
            pool.append(fake)
        elif (at := int(torch.randint(2 * _POOL, ()))) < _POOL:
            fake, pool[at] = pool[at], fake
        shown.append(fake)
    return torch.stack(shown).contiguous(memory_format=torch.channels_last)


def _instances(patch: Field, grown_px: float = 0) -> NDArray[np.int32]:
    rings = patch.xy_px[:, None] + (patch.rays_px[..., None] + grown_px) * STORED_DIRECTIONS
    return paint_labels(rings, *patch.rgb.shape[:2])


@dataclass(frozen=True)
class Snapshot:
    """The generator at one validation, for a person who would choose another."""

    step: int
    figures: dict[str, float]
    pictures: list[Rgb]
    generator: Generator


@dataclass
class CycleGanTask:
    network: nn.Module
    settings: Settings
    sources: FieldStore
    """Patches of A. Their objects' classes are 0 for a nucleus and 1 for mucin."""
    targets: FieldStore
    held_out: Sequence[Field]
    first_guess: Callable[[NDArray[np.uint8]], Rgb]
    keep: Callable[[Snapshot], None]
    _anchor: float = field(default=0, init=False)
    _step: int = field(default=0, init=False)

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        rng = np.random.default_rng(key)
        parts = zip(*(self._example(rng) for _ in range(self.settings.batch)), strict=True)
        return [torch.from_numpy(np.stack(part)) for part in parts]

    def _cropped(self, pictures: Sequence[NDArray], rng: Random) -> list[NDArray]:
        side, flip = self.settings.crop_px, rng.choice([-1, 1])
        rows, columns = (
            np.pad(np.arange(n), (0, max(side - n, 0)), "symmetric")[
                rng.integers(max(n - side, 0) + 1) :
            ][:side]
            for n in pictures[0].shape[:2]
        )
        return [picture[np.ix_(rows, columns[::flip])] for picture in pictures]

    def _example(self, rng: Random) -> list[NDArray]:
        source, target = (s.field(int(rng.integers(len(s)))) for s in (self.sources, self.targets))
        a, mask = self._cropped(
            [source.rgb, np.append(0, source.classes + 1)[_instances(source)]], rng
        )
        b = self._cropped([target.rgb], rng)[0].astype(np.float32)
        brightness, contrast, saturation = 1 + rng.uniform(-_JITTER, _JITTER)
        grey = b.mean(axis=2, keepdims=True)
        b = (grey + saturation * (b - grey) - grey.mean()) * contrast + grey.mean()
        return [a, np.clip(b * brightness, 0, 255).astype(np.uint8), mask, self.first_guess(a)]

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        a, b, guess = ((batch[at] / 127.5 - 1).permute(0, 3, 1, 2) for at in (0, 1, 3))
        with torch.autocast(a.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return network(a, b, batch[2], guess, self._anchor)

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        weights = self.network.parameters()
        return [
            torch.optim.Adam(
                weights, self.settings.rate, (0.5, 0.999), weight_decay=1e-4, fused=True
            )
        ]

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None:
        anchored, falling = self.settings.anchored_share, self.settings.falling_share
        self._step, self._anchor = step + 1, max(1 - progress / anchored, 0) if anchored else 0
        share = min((1 - progress) / falling, 1) if falling else 1
        optimisers[0].param_groups[0]["lr"] = self.settings.rate * share

    def validate(self, device: Device) -> Validation:
        """Score the F1 of nuclei before and after. An inverted mapping scores below 0."""
        assert isinstance(self.network, CycleGan)
        generator, judge = copy.deepcopy(self.network.a_to_b), open_model("he-nuclei")
        ready, finder = (
            device.place(copy.deepcopy(generator).for_inference()),
            device.place(judge.finder().folded()),
        )
        pictures, counts, darker = [], [], []
        for patch in self.held_out:
            pictures.append(rgb := generate(ready, patch.rgb, device))
            found = find_nuclei(
                finder, rgb, judge.card.thresholds["detection"], device
            ).outline_px.mean(axis=1)
            match = match_points(
                patch.xy_px[patch.classes == 0], found, SAME_NUCLEUS_UM / USUAL_PIXEL_UM
            )
            counts.append((match.pairs, match.labels, match.predictions))
            darker += _darker_than_around(rgb, patch).tolist()
        figures = {
            "nucleus F1": float(np.nan_to_num(f1_score(*np.sum(counts, axis=0)))),
            "nuclei darker than their surroundings": float(
                np.nan_to_num(ratio(sum(darker), len(darker)))
            ),
        }
        self.keep(Snapshot(self._step, figures, pictures, generator))
        inverted = figures["nuclei darker than their surroundings"] < _LEAST_DARKER
        # A picture that is still held to the first guess has not taken on the target's look.
        score = figures["nucleus F1"] * (0.5 if self._anchor else 1) - inverted
        return Validation(score, {}, {"validation": figures})


def _darker_than_around(rgb: Rgb, patch: Field) -> NDArray[np.bool_]:
    inner, grey = _instances(patch), rgb.mean(axis=2).ravel()
    outer, count = _instances(patch, 4) * (inner == 0), len(patch.xy_px) + 1
    (own, own_px), (around, around_px) = (
        [np.bincount(labels.ravel(), w, count)[1:] for w in (grey, None)]
        for labels in (inner, outer)
    )
    return (own * around_px < around * own_px)[(patch.classes == 0) & (own_px * around_px > 0)]
