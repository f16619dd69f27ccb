"""What the trainings of the shipped models share."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpcells.core.files import scratch_file
from qpcells.datasets.folder import read_folder
from qpcells.datasets.labelled import TRAIN, LabelledImage
from qpcells.evaluation.metrics import calibration_error, mean_defined
from qpcells.models.compact.layout import CLASS_LOGITS, LOG_RAYS, USUAL_PIXEL_UM
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.devices import choose_device
from qpcells.models.store import Model, ModelCard, save_model
from qpcells.training.compact_task import CompactTask, Teacher
from qpcells.training.fields import Field, FieldStore
from qpcells.training.loop import Budget, History, fit
from qpcells.training.optimiser import Schedule
from qpcells.training.sampling import Sampler, Style
from qpcells.training.splits import first_patients
from qpcells.training.validation import Validator

NON_COMMERCIAL = "non-commercial research only (CC BY-NC-SA 4.0), as its training data demands"
_OUTLINE_SCALES = tuple(percent / 100 for percent in range(96, 109))
_SHARPNESSES = tuple(percent / 100 for percent in range(40, 155, 5))

Images = dict[str, list[LabelledImage]]


@dataclass(frozen=True)
class Source:
    """A dataset and its share of the crops. One with no share only validates."""

    share: float
    credit: str
    licence: str
    own_meanings: Mapping[str, Sequence[str]] = field(default_factory=dict)


def nuclei_of(images: Sequence[LabelledImage]) -> Counter[str]:
    """Count the nuclei of each patient."""
    nuclei: Counter[str] = Counter()
    for image in images:
        labels = image.labels()
        nuclei[image.patient] += labels.count or len(labels.names)
    return nuclei


def train_split(folder: Path, pixel_size_um: float | None = None) -> list[LabelledImage]:
    return [image for image in read_folder(folder, pixel_size_um) if image.split == TRAIN]


def hold_out(images: Images, sources: Mapping[str, Source], share: float) -> tuple[Images, Images]:
    """Divide datasets by patient into training and validation."""
    held_out = set().union(*(first_patients(nuclei_of(i), share) for i in images.values()))
    training: Images = {name: [] for name in images}
    validation: Images = {name: [] for name in images}
    for name, own in images.items():
        for image in own:
            side = training if sources[name].share and image.patient not in held_out else validation
            side[name].append(image)
    return training, validation


def data_rows(
    sources: Mapping[str, Source], training: Images, validation: Images
) -> list[dict[str, Any]]:
    return [
        {
            "dataset": name,
            "credit": source.credit,
            "licence": source.licence,
            "training_nuclei": nuclei_of(training[name]).total() if name in training else None,
            "validation_nuclei": nuclei_of(validation[name]).total()
            if name in validation
            else None,
        }
        for name, source in sources.items()
    ]


def one_class(start: Model) -> CompactNetwork:
    """Return a model's network with all its classes merged."""
    network = start.network()
    assert isinstance(network, CompactNetwork)
    return network.with_classes(torch.eye(1, len(start.card.classes)))


def _report(_: float, history: History) -> None:
    if history.losses and history.losses[-1][0] == history.step:
        logging.info("Step %d: loss %.3f", *history.losses[-1])


class Training:
    """Trains one network in stages. Each has a checkpoint in `work`, from which it goes on."""

    def __init__(
        self,
        name: str,
        network: CompactNetwork,
        validator: Validator,
        style: Style,
        work: Path,
        device: str,
    ) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        work.mkdir(parents=True, exist_ok=True)
        self.name, self.network, self.validator, self.style = name, network, validator, style
        self.work, self.device = work, choose_device(device)
        self._stages: list[dict[str, Any]] = []
        self._calibration: dict[str, float] = {}
        self._weights: list[dict[str, Tensor]] = []

    def stage(
        self,
        shares: Iterable[tuple[float, Iterable[Field]]],
        steps: int,
        schedule: Schedule,
        teacher: Teacher | None = None,
    ) -> None:
        """Train on groups of fields, each of which gets its share of the crops."""
        checkpoint = self.work / f"{self.name}-{len(self._stages) + 1}.checkpoint"
        with scratch_file(self.work) as file:
            store = FieldStore(file, cached=None)
            groups = [
                (share, [store.append(f) for f in fields]) for share, fields in shares if share
            ]
            sampler = Sampler(store, self.style, groups)
            task = CompactTask(self.network, sampler, self.validator, schedule, teacher=teacher)
            history = fit(task, Budget(steps), self.device, checkpoint, self.name, _report)
        logging.info("Stage %d: %s", len(self._stages) + 1, history.best)
        done = {"steps": history.step, "seconds": round(history.seconds), "losses": history.losses}
        self._stages.append(asdict(schedule) | done)
        self._weights.append(copy.deepcopy(self.network.state_dict()))

    def average_stages(self) -> None:
        """Take the mean of the stages' weights, which overfits a few patches less than the last."""
        stacks = {k: torch.stack([w[k] for w in self._weights]) for k in self._weights[0]}
        self.network.load_state_dict({k: stack.float().mean(dim=0) for k, stack in stacks.items()})

    @torch.no_grad()
    def calibrate(self) -> None:
        """On validation, scale outlines for the best PQ, and class logits for true confidence."""
        validator, head = self.validator, self.network.head
        threshold = validator(self.network, self.device).thresholds["detection"]
        found = validator.find(self.network, self.device, threshold)
        judged = [validator.judged_classes(*dataset) for dataset in found.items()]

        def quality(scale: float) -> float:
            return mean_defined(
                [validator.panoptic_quality(*d, scale=scale) for d in found.items()]
            )

        def error(sharpness: float) -> float:
            raised = ((p.astype(float) ** sharpness, right) for p, right in judged)
            return mean_defined([calibration_error(p.max(1) / p.sum(1), r) for p, r in raised])

        scale, sharpness = max(_OUTLINE_SCALES, key=quality), min(_SHARPNESSES, key=error)
        assert head.bias is not None
        head.bias[LOG_RAYS] += math.log(scale)
        head.weight[CLASS_LOGITS] *= sharpness
        head.bias[CLASS_LOGITS] *= sharpness
        self._calibration = {"outline_scale": scale, "class_sharpness": sharpness}

    def ship(
        self,
        out: Path,
        data: list[dict[str, Any]],
        start: Model | None = None,
        **about: Any,
    ) -> None:
        """Write the model. `about` holds the parts of its card that training does not give."""
        network, scores = self.network, self.validator(self.network, self.device)
        card = ModelCard(
            name=self.name,
            recipe="compact",
            stain=str(self.style.stain),
            pixel_size_um=USUAL_PIXEL_UM / self.style.zoom,
            network=network.options,
            licence=NON_COMMERCIAL,
            thresholds=scores.thresholds,
            training_data=data + (start.card.inherited_data() if start else []),
            training={
                "started_from": start.card.name if start else "scratch",
                **self._calibration,
                **self.style._asdict(),
                "stages": self._stages,
            },
            validation=scores.figures,
            ppv=scores.ppv(about["classes"]),
            **about,
        )
        save_model(out, card, network)
        logging.info("Wrote %s: %s %s", out, self._calibration, scores)
