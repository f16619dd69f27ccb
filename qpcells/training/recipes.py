"""Turn a plan into a task for the loop, for each recipe."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors.torch import load_file

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageType
from qpcells.datasets.vocabulary import Meanings
from qpcells.models.compact.layout import ALIGN_PX, USUAL_PIXEL_UM
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.devices import Device
from qpcells.models.hovernet.network import FULL_WIDTH, INPUT_PX, NARROW_WIDTH, HoverNet
from qpcells.models.imagenet import imagenet_weights
from qpcells.models.points import NETWORKS
from qpcells.models.resnet import PatchResNet
from qpcells.models.store import HOVERNET_RECIPES, NUCLEI, Model, pairing_radius_um, shipped_model
from qpcells.training.compact_task import CompactTask, Start
from qpcells.training.counts import with_places
from qpcells.training.fields import Field, FieldStore, load_field
from qpcells.training.hovernet_task import (
    PAPER_EPOCHS,
    PAPER_HOVER_BATCH,
    PAPER_STEP_PX,
    HoverNetTask,
)
from qpcells.training.loop import Task, Validation
from qpcells.training.optimiser import Schedule
from qpcells.training.patch_task import PAPER_BATCH, PAPER_STEPS, Patches, PatchTask
from qpcells.training.planning import Split, Surveyed
from qpcells.training.point_task import SETTINGS, PointSampler, PointTask
from qpcells.training.sampling import Sampler, Style
from qpcells.training.validation import Validator

_FROM_SCRATCH = Schedule()
_FINE_TUNING = Schedule(
    crops_per_step=8, rate=0.002, weight_decay=0.01, falling_share=0.9, warm_up_steps=30
)
_HOVER_VALIDATION_PIXELS = 1e6
_VALIDATION_PIXELS, _TEST_PIXELS, _POINT_VALIDATION_UM2 = 8e6, 64e6, 5e5


@dataclass(frozen=True)
class Setup:
    recipe: str
    start: Model | None
    imagenet: bool
    classes: list[str]
    meanings: Meanings
    stain: ImageType
    pixel_size_um: float
    finds: str = NUCLEI
    settings: str = "fast"

    @property
    def radius_um(self) -> float:
        return pairing_radius_um(self.finds)

    def fields(self, images: Iterable[Surveyed]) -> Iterator[Field]:
        return (
            load_field(s.image, self.pixel_size_um, self.classes, self.meanings) for s in images
        )


@dataclass(frozen=True)
class Prepared:
    task: Task
    network: dict[str, Any]
    settings: dict[str, Any]
    most_steps: float
    """More than this would only overfit."""
    start: Validation | None
    """How the starting model does, with its classes renamed."""
    score: Callable[[Sequence[Surveyed], dict[str, float]], Validation]
    """Scores the trained network on other images, at given thresholds."""
    validations: int = 8
    helpers: Sequence[Model] = ()
    """Other models that made some of its labels."""


def _validator(setup: Setup, images: Sequence[Surveyed], most_pixels: float) -> Validator:
    """Take a random part of the images, so that time and memory do not grow with the dataset."""
    chosen, pixels = [], 0.0
    for row in np.random.default_rng(0).permutation(len(images)):
        if pixels < most_pixels:
            chosen.append(image := images[row].image)
            pixels += image.rgb()[..., 0].size * (image.pixel_size_um / setup.pixel_size_um) ** 2
    return Validator(
        {"validation": (chosen, setup.meanings)},
        setup.classes,
        setup.pixel_size_um,
        setup.radius_um,
    )


def _compact(setup: Setup, split: Split, device: Device, scratch: BinaryIO) -> Prepared:
    start = setup.start and Start(setup.start, len(setup.classes), device)
    complete = any(surveyed.complete for surveyed in split.training)
    if not (start or (complete and any(surveyed.outlined for surveyed in split.training))):
        raise QpcellsError(
            "Training from scratch needs regions in which every nucleus is outlined. Leave out "
            "--from scratch."
        )
    if not start and any(surveyed.counted for surveyed in split.training):
        raise QpcellsError(
            "Counted regions need a model to place their cells. Leave out --from scratch."
        )
    store, pixels = FieldStore(scratch), 0
    for field in setup.fields(split.training):
        store.append(start.study(field) if start else field)
        pixels += field.rgb[..., 0].size
    validator = _validator(setup, split.validation, _VALIDATION_PIXELS)
    zoom = USUAL_PIXEL_UM / setup.pixel_size_um
    style = Style(ALIGN_PX * round(128 * zoom / ALIGN_PX), 0.7 if start else 0.4, setup.stain, zoom)
    schedule = _FINE_TUNING if start else _FROM_SCRATCH
    network = start.adapted(setup.classes) if start else CompactNetwork(len(setup.classes))
    threshold = start.model.card.thresholds["detection"] if start else None
    passes = pixels / (schedule.crops_per_step * style.crop_px**2)
    return Prepared(
        CompactTask(
            network, Sampler(store, style), validator, schedule, None if complete else threshold
        ),
        network=network.options,
        settings=asdict(schedule) | style._asdict(),
        most_steps=math.ceil(max(200 * passes, 3000 if start else 20_000)),
        start=validator(start.network, device, [threshold], start.renamed(setup.classes))
        if start and threshold
        else None,
        score=lambda images, at: _validator(setup, images, _TEST_PIXELS)(
            network, device, [at["detection"]]
        ),
    )


def _resnet(setup: Setup, split: Split, device: Device, scratch: BinaryIO) -> Prepared:
    options = {"batch_norm": setup.recipe == "resnet18-batchnorm"}
    network = PatchResNet(len(setup.classes), **options)
    weights = (
        setup.start.network().state_dict()
        if setup.start
        else load_file(imagenet_weights())
        if setup.imagenet
        else {}
    )
    # The authors start the first layer afresh too, when they start from ImageNet.
    afresh = ("fc.", "log_prior", *["conv1."] * setup.imagenet)
    same_classes = bool(setup.start and list(setup.start.card.classes) == setup.classes)
    network.load_state_dict(
        {k: v for k, v in weights.items() if same_classes or not k.startswith(afresh)}, strict=False
    )
    sides = [
        Patches(setup.fields(side), len(setup.classes), scratch)
        for side in (split.training, split.validation)
    ]
    if not all(any(map(len, side.by_class)) for side in sides):
        raise QpcellsError(
            "A classifier needs classed labels in both training and validation. Label more regions."
        )
    # On a CPU, more steps of a smaller batch learn more in the same time.
    batch = PAPER_BATCH // 4 if device.where.type == "cpu" else PAPER_BATCH
    task = PatchTask(network, sides[0], sides[1], setup.classes, batch)
    network.to(device.where)

    def score(images: Sequence[Surveyed], _: dict[str, float]) -> Validation:
        patches = Patches(setup.fields(images), len(setup.classes), scratch)
        return PatchTask(network, sides[0], patches, setup.classes, batch).validate(device)

    return Prepared(
        task,
        options,
        {"batch": batch},
        PAPER_STEPS,
        task.validate(device) if same_classes else None,
        score,
    )


def _points(setup: Setup, split: Split, device: Device, scratch: BinaryIO) -> Prepared:
    if not any(surveyed.complete and surveyed.labels for surveyed in split.training):
        raise QpcellsError(
            f"The {setup.recipe} recipe needs regions in which every cell is clicked. Draw a "
            "region "
            "of class Training around them."
        )
    settings = SETTINGS[setup.settings][setup.recipe]
    network = NETWORKS[setup.recipe](**settings.network)
    if setup.start:
        network.load_state_dict(setup.start.network().state_dict())
    teacher = shipped_model(setup.stain, lymphocytes=True)

    def sampler(images: Sequence[Surveyed]) -> PointSampler:
        store, placed = (
            FieldStore(scratch),
            (replace(s, image=with_places(s.image, teacher, device)) for s in images),
        )
        for field in setup.fields(placed):
            store.append(field)
        kinds = [surveyed.image.metadata.get("kind", "") for surveyed in images]
        return PointSampler(store, kinds, network, settings)

    validator = _validator(setup, split.validation, _POINT_VALIDATION_UM2 / setup.pixel_size_um**2)
    task = PointTask(
        network, sampler(split.training), sampler(split.validation), validator, settings
    )
    return Prepared(
        task,
        network=dict(settings.network),
        settings={"settings": setup.settings, **asdict(settings)},
        most_steps=settings.steps,
        start=task.validate(device) if setup.start else None,
        score=lambda images, at: _validator(setup, images, _TEST_PIXELS)(
            network, device, [at["detection"]]
        ),
        validations=3,
        helpers=[teacher] * any(surveyed.counted for surveyed in split.training),
    )


def _hovernet(setup: Setup, split: Split, device: Device, scratch: BinaryIO) -> Prepared:
    if not any(surveyed.complete and surveyed.outlined for surveyed in split.training):
        raise QpcellsError(
            "HoVer-Net needs regions in which every nucleus is outlined. Correct our cells in "
            "some, or gate them."
        )
    narrow, earlier = (
        setup.recipe == "hovernet-narrow",
        setup.start.card.network if setup.start else {},
    )
    options: dict[str, Any] = {
        "mode": "original" if setup.recipe == "hovernet" else "fast",
        "types": len(setup.classes) + 1,
        "width": earlier.get("width", NARROW_WIDTH if narrow else FULL_WIDTH),
        "enlarge": setup.pixel_size_um / 0.25,
    }
    network, store, pixels = HoverNet(**options), FieldStore(scratch), 0
    if setup.start:
        fresh, same = network.state_dict(), list(setup.start.card.classes) == setup.classes
        fitting = {
            k: v
            for k, v in setup.start.weights().items()
            if k in fresh and v.shape == fresh[k].shape
        }
        network.load_state_dict(
            {k: v for k, v in fitting.items() if same or "tp.u0.conv" not in k}, strict=False
        )
    for field in setup.fields(s for s in split.training if not s.counted):
        store.append(field)
        pixels += field.rgb[..., 0].size
    style, batch = (
        Style(INPUT_PX[options["mode"]], stain=setup.stain),
        2 if narrow else PAPER_HOVER_BATCH,
    )
    validator = _validator(setup, split.validation, _HOVER_VALIDATION_PIXELS)
    epochs = PAPER_EPOCHS * (2 if setup.start else 1)
    return Prepared(
        HoverNetTask(
            network,
            Sampler(store, style),
            validator,
            setup.pixel_size_um,
            batch,
            narrow,
            bool(setup.start),
        ),
        network=options,
        settings={"batch": batch, **style._asdict()},
        most_steps=max(math.ceil(epochs * pixels / PAPER_STEP_PX**2 / batch), 3000),
        start=None,
        score=lambda images, at: _validator(setup, images, _TEST_PIXELS)(
            network, device, [at["detection"]]
        ),
        validations=3,
    )


RECIPES: dict[str, Callable[[Setup, Split, Device, BinaryIO], Prepared]] = {
    "compact": _compact,
    "resnet18": _resnet,
    "resnet18-batchnorm": _resnet,
    **dict.fromkeys(NETWORKS, _points),
    **dict.fromkeys(HOVERNET_RECIPES, _hovernet),
}


def prepare(setup: Setup, split: Split, device: Device, scratch: BinaryIO) -> Prepared:
    torch.manual_seed(0)
    return RECIPES[setup.recipe](setup, split, device, scratch)
