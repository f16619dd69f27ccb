"""`qpcells train --recipe cyclegan`."""

import hashlib
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.files import explained_write, scratch_file
from qpcells.core.images import ImageType
from qpcells.core.pixels import Rgb
from qpcells.core.tables import column_name
from qpcells.inference.looks import is_structural
from qpcells.markers.names import nuclear_channels, require_channel
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.devices import Device
from qpcells.models.finding import find_nuclei
from qpcells.models.store import CYCLEGAN, ModelCard, save_model, shipped_model
from qpcells.projects.project import PathLike
from qpcells.reports.pages import write_translation_card
from qpcells.reports.pictures import strip
from qpcells.stains import virtual
from qpcells.training.cyclegan_task import SETTINGS, CycleGan, CycleGanTask, Snapshot
from qpcells.training.fields import Field, FieldStore, rays_of
from qpcells.training.loop import Budget, History, fit, rank
from qpcells.training.splits import first_patients
from qpcells.workflows.common import log
from qpcells.workflows.unlabelled import Patch, Unlabelled, unlabelled_images

_PATCHES = {"fast": 2000, "paper": 20_000}
_HELD_OUT, _SHOWN, _VALIDATIONS = 16, 6, 8
_LEAST_STEPS = 3000


@dataclass(frozen=True)
class TrainedTranslation:
    path: Path
    card: ModelCard
    page: Path


@dataclass(frozen=True)
class TranslationRequest:
    sources: Sequence[Path]
    like: Sequence[Path]
    per: str | None
    channels: Sequence[str]
    settings: str
    slides: Sequence[PathLike]
    pixel_size_um: float | None


def train_translations(
    request: TranslationRequest,
    path: Path,
    device: Device,
    deadline: float,
    dry_run: bool,
    report: Callable[[float, History], None],
) -> list[TrainedTranslation]:
    if not request.like:
        raise QpcellsError(
            "A CycleGAN needs the look to learn. Pass --like with a project or dataset of H&E."
        )
    if request.settings not in SETTINGS:
        raise QpcellsError(
            f"There are no settings '{request.settings}'. Use {' or '.join(SETTINGS)}."
        )
    with ExitStack() as resources:
        sources, targets = (
            [
                i
                for p in paths
                for i in unlabelled_images(p, resources, request.slides, request.pixel_size_um)
            ]
            for paths in (request.sources, request.like)
        )
        if not (sources and targets) or any(image.channels for image in targets):
            raise QpcellsError(
                "Both sides need images outside a test split, and those of --like must be H&E."
            )
        if len({bool(image.channels) for image in sources}) > 1:
            raise QpcellsError("The sources mix fluorescence and colour. Train a model for each.")
        panel = sources[0].channels
        channels = [
            panel[require_channel(wanted, panel)] for wanted in request.channels if panel
        ] or list(panel)
        groups, trained = _groups(sources, request.per), []
        for number, (value, images) in enumerate(() if dry_run else groups.items()):
            tag = "-".join(re.findall(r"\w+", value))
            own = path.with_suffix(f".{tag}{path.suffix}") if value else path
            now, run = time.monotonic(), _Run(own, request.settings, channels, device)
            only_for = {"only_for": [column_name(request.per), value]} if request.per else {}

            def advanced(share: float, history: History, number: int = number) -> None:
                report((number + share) / len(groups), history)

            trained += run.train(
                images, targets, now + (deadline - now) / (len(groups) - number), only_for, advanced
            )
    for model in trained:  # they stay until all are done, so that none is trained again
        model.path.with_suffix(".checkpoint").unlink(missing_ok=True)
    return trained


def _groups(images: Sequence[Unlabelled], per: str | None) -> dict[str, list[Unlabelled]]:
    if not per:
        return {"": list(images)}
    groups, spelled = defaultdict(list), dict[str, str]()
    for image in images:
        value = image.metadata.get(column_name(per), "").strip()
        groups[spelled.setdefault(column_name(value), value)].append(image)
    if strays := [
        i
        for value in list(groups)
        if value.casefold() in ("", "unknown")
        for i in groups.pop(value)
    ]:
        log.warning("%d image(s) have no %s, and are left out.", len(strays), per)
    if not groups:
        raise QpcellsError(f"No image has the metadata '{per}'. Set it with `qpcells metadata`.")
    return dict(sorted(groups.items()))


class _Run:
    def __init__(self, path: Path, settings: str, channels: Sequence[str], device: Device) -> None:
        self._path, self._settings, self._channels, self._device = path, settings, channels, device
        self._detector = shipped_model(ImageType.FLUORESCENCE if channels else ImageType.HE)
        self._finder = device.place(self._detector.finder().folded())
        self._sheet: list[dict[str, Any]] = []

    def _patches(
        self, images: Sequence[Unlabelled], most: int, channels: Sequence[str]
    ) -> Iterator[Patch]:
        images = images[:: -(-len(images) // most)]
        return (patch for image in images for patch in image.patches(most // len(images), channels))

    def _labelled(self, patch: Patch) -> Field:
        outlines = find_nuclei(
            self._finder, patch.picture, self._detector.card.thresholds["detection"], self._device
        ).outline_px
        parts = [(outlines.mean(axis=1), rays_of(outlines)), *filter(None, [patch.mucin])]
        xy, rays = (
            np.concatenate(column).astype(np.float32) for column in zip(*parts, strict=True)
        )
        return Field(
            patch.pixels,
            xy,
            rays,
            np.eye(2, dtype=bool)[(np.arange(len(xy)) >= len(outlines)).astype(int)],
        )

    def _first_guess(self) -> Callable[[NDArray[np.uint8]], Rgb]:
        if not self._channels:
            return lambda pixels: pixels
        (nuclear,), structural = (
            nuclear_channels(None, self._channels),
            list(map(is_structural, self._channels)),
        )

        def rendered(pixels: NDArray[np.uint8]) -> Rgb:
            shares: NDArray = pixels.astype(np.float32) / 255
            return virtual.render(
                shares[..., nuclear], shares[..., structural].sum(axis=2), USUAL_PIXEL_UM
            )

        return rendered

    def train(
        self,
        images: Sequence[Unlabelled],
        targets: Sequence[Unlabelled],
        deadline: float,
        notes: dict[str, Any],
        report: Callable[[float, History], None],
    ) -> list[TrainedTranslation]:
        path, settings, most = self._path, SETTINGS[self._settings], _PATCHES[self._settings]
        patients = Counter(image.patient for image in images)
        spared = first_patients(patients, 0.1) if len(patients) > 2 else set()
        training = [image for image in images if image.patient not in spared] or images
        shown = list(
            self._patches(
                [i for i in images if i.patient in spared] or images, _HELD_OUT, self._channels
            )
        )
        with explained_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with (
            explained_write(path),
            scratch_file(path.parent) as first,
            scratch_file(path.parent) as second,
        ):
            sources, looks, mucin = FieldStore(first), FieldStore(second), False
            for patch in self._patches(training, most, self._channels):
                sources.append(self._labelled(patch))
                mucin |= patch.mucin is not None
            for patch in self._patches(targets, most, ()):
                looks.append(Field(patch.pixels, *[np.empty((0, 2))] * 3))  # type: ignore[arg-type]
            torch.manual_seed(0)
            inputs = len(self._channels) or 3
            network, card = (
                CycleGan(inputs, 2 + mucin, settings),
                self._card(images, targets, notes),
            )

            def keep(snapshot: Snapshot) -> None:
                file = path.with_suffix(f".step{snapshot.step}{path.suffix}")
                save_model(
                    file,
                    replace(card, validation={"validation": snapshot.figures}),
                    snapshot.generator,
                )
                self._sheet.append(
                    {
                        "file": file.name,
                        "step": snapshot.step,
                        "figures": snapshot.figures,
                        "picture": strip(snapshot.pictures[:_SHOWN], 160),
                    }
                )

            task = CycleGanTask(
                network,
                settings,
                sources,
                looks,
                [self._labelled(p) for p in shown],
                self._first_guess(),
                keep,
            )
            steps = max(math.ceil(settings.epochs * len(sources) / settings.batch), _LEAST_STEPS)
            signature = hashlib.sha256(repr((card, len(sources), len(looks))).encode()).hexdigest()
            budget = Budget(steps, max(deadline - time.monotonic(), 1), _VALIDATIONS)
            history = fit(
                task, budget, self._device, path.with_suffix(".checkpoint"), signature, report
            )
            examples = [
                looks.field(n).rgb
                for n in np.linspace(0, len(looks) - 1, _SHOWN).astype(int).tolist()
            ]
        if rank():
            return []
        assert history.best
        done = {
            "steps": history.step,
            "best_step": history.best_step,
            "seconds": round(history.seconds, 1),
        }
        card = replace(card, training=card.training | done, validation=history.best["figures"])
        write_translation_card(
            page := path.with_suffix(".html"),
            card,
            strip([p.picture for p in shown[:_SHOWN]], 160),
            strip(examples, 160),
            self._sheet,
        )
        if history.best["score"] < 0:
            path.with_suffix(".checkpoint").unlink(missing_ok=True)
            raise QpcellsError(
                f"At no step did nuclei come out darker than their surroundings, so the mapping is "
                f"inverted or untrained; see {page}. Train for longer, or with --settings fast."
            )
        save_model(path, card, network.a_to_b)
        return [TrainedTranslation(path, card, page)]

    def _card(
        self, images: Sequence[Unlabelled], targets: Sequence[Unlabelled], notes: dict[str, Any]
    ) -> ModelCard:
        settings = SETTINGS[self._settings]
        roles = {"the source; nuclei are model-labelled": images, "the look to learn": targets}
        data = [
            {
                "dataset": name,
                "credit": f"given to qpcells train as {role}",
                "licence": "as set by its owner",
            }
            for role, side in roles.items()
            for name in dict.fromkeys(image.source for image in side)
        ]
        return ModelCard(
            name=self._path.stem,
            recipe=CYCLEGAN,
            stain=str(ImageType.FLUORESCENCE if self._channels else ImageType.HE),
            pixel_size_um=USUAL_PIXEL_UM,
            classes={},
            network={
                "inputs": len(self._channels) or 3,
                "width": settings.width,
                "blocks": settings.blocks,
            },
            tissue=f"{len(images)} image(s), to look like {len(targets)} others",
            licence=self._detector.card.licence,
            thresholds={},
            training_data=data + self._detector.card.inherited_data(),
            training={"settings": self._settings, **asdict(settings), **notes},
            channels=list(self._channels),
        )
