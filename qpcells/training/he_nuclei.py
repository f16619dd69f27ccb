"""Train the shipped `he-nuclei`: `python -m qpcells.training.he_nuclei DATA`."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean
from typing import Annotated

import torch
import typer

from qpcells.core.files import scratch_file
from qpcells.datasets.folder import read_folder
from qpcells.datasets.labelled import TRAIN, LabelledImage
from qpcells.models.compact.layout import LOG_RAYS
from qpcells.models.compact.network import WIDTHS, CompactNetwork
from qpcells.models.devices import Device, choose_device
from qpcells.models.store import SHIPPED_FOLDER, ModelCard, save_model
from qpcells.training.compact_task import CompactTask, Schedule
from qpcells.training.fields import FieldStore, load_field
from qpcells.training.loop import Budget, History, Validation, fit
from qpcells.training.sampling import Sampler, Style
from qpcells.training.splits import first_patients
from qpcells.training.validation import Validator

PIXEL_SIZE_UM = 0.5
VALIDATION_SHARE = 0.07
OUTLINE_SCALES = tuple(percent / 100 for percent in range(98, 109))

CLASSES = {
    "Epithelial": [230, 60, 40],
    "Connective": [0, 170, 80],
    "Immune cells: Lymphocyte": [255, 215, 0],
    "Immune cells: Plasma cell": [0, 200, 230],
    "Immune cells: Neutrophil": [30, 80, 255],
    "Immune cells: Eosinophil": [255, 140, 0],
}
EPITHELIAL, CONNECTIVE, LYMPHOCYTE, PLASMA, NEUTROPHIL, EOSINOPHIL = CLASSES

MEANINGS: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(
        ("epithelial", "healthy_epithelial", "malignant_epithelial", "neoplastic"), (EPITHELIAL,)
    ),
    **dict.fromkeys(
        ("connective", "fibroblast", "muscle", "endothelial", "stromal"), (CONNECTIVE,)
    ),
    "inflammatory": (LYMPHOCYTE, PLASMA, NEUTROPHIL, EOSINOPHIL),
    "lymphocyte": (LYMPHOCYTE,),
    "plasma": (PLASMA,),
    "neutrophil": (NEUTROPHIL,),
    "eosinophil": (EOSINOPHIL,),
}
"""The classes that each of the datasets' labels allows. Any other label allows all."""


@dataclass(frozen=True)
class Source:
    """A dataset and its share of the crops. One with no share only validates."""

    share: float
    credit: str
    licence: str
    own_meanings: Mapping[str, Sequence[str]] = field(default_factory=dict)


_NON_COMMERCIAL = "CC BY-NC-SA 4.0"
SOURCES = {
    "lizard": Source(0.30, "Lizard, Graham et al. 2021", _NON_COMMERCIAL),
    "lizard-rare": Source(0.03, "Lizard, Graham et al. 2021", _NON_COMMERCIAL),
    "consep": Source(0.19, "CoNSeP, Graham et al. 2019", "Apache-2.0"),
    "monuseg": Source(0.22, "MoNuSeg, Kumar et al. 2017 and 2020", _NON_COMMERCIAL),
    "pannuke-part": Source(0.10, "PanNuke, Gamper et al. 2020", _NON_COMMERCIAL),
    "brca-m2c": Source(
        0.09,
        "BRCA-M2C, Abousamra et al. 2021",
        "BSD-3-Clause",
        {"lymphocyte": (LYMPHOCYTE, PLASMA)},  # it has no other immune class
    ),
    "crchisto": Source(0.07, "CRCHistoPhenotypes, Sirinukunwattana et al. 2016", "research only"),
    "tnbc": Source(0, "TNBC, Naylor et al. 2019", "CC BY 4.0"),
}


Images = dict[str, list[LabelledImage]]


def nuclei_of(images: Sequence[LabelledImage]) -> Counter[str]:
    """Count the nuclei of each patient."""
    nuclei: Counter[str] = Counter()
    for image in images:
        nuclei[image.patient] += len(image.labels().names)
    return nuclei


def split_images(data: Path) -> tuple[Images, Images]:
    """Divide the `train` splits by patient into training and validation."""
    images = {name: [i for i in read_folder(data / name) if i.split == TRAIN] for name in SOURCES}
    held_out = set().union(
        *(first_patients(nuclei_of(i), VALIDATION_SHARE) for i in images.values())
    )
    training: Images = {name: [] for name in SOURCES}
    validation: Images = {name: [] for name in SOURCES}
    for name, source in SOURCES.items():
        for image in images[name]:
            side = training if source.share and image.patient not in held_out else validation
            side[name].append(image)
    return training, validation


def calibrated(
    network: CompactNetwork, validator: Validator, device: Device
) -> tuple[CompactNetwork, float, Validation]:
    """Scale all outlines for the best validation PQ: as trained, they come out a little small."""
    trials = []
    for scale in OUTLINE_SCALES:
        scaled = copy.deepcopy(network)
        assert scaled.head.bias is not None
        scaled.head.bias.data[LOG_RAYS] += math.log(scale)
        trials.append((scaled, scale, validator(scaled, device)))
    return max(trials, key=lambda t: mean(f["PQ"] for f in t[2].figures.values() if "PQ" in f))


def _report(_: float, history: History) -> None:
    if history.losses and history.losses[-1][0] == history.step:
        logging.info("Step %d: loss %.3f", *history.losses[-1])


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the H&E datasets.")],
    out: Path = SHIPPED_FOLDER / "he-nuclei.safetensors",
    checkpoint: Path = Path("he-nuclei.checkpoint"),
    steps: int = 50_000,
    device: str = "auto",
) -> None:
    """Train he-nuclei from scratch, or go on from the checkpoint."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.manual_seed(0)
    training, validation = split_images(data)
    network, schedule, style, classes = (
        CompactNetwork(len(CLASSES)),
        Schedule(),
        Style(),
        list(CLASSES),
    )
    meanings = {name: {**MEANINGS, **source.own_meanings} for name, source in SOURCES.items()}
    validator = Validator(
        {n: (validation[n], meanings[n]) for n in SOURCES}, classes, PIXEL_SIZE_UM
    )
    with scratch_file(checkpoint.absolute().parent) as file:
        store = FieldStore(file)
        shares = [
            (
                SOURCES[name].share,
                [
                    store.append(load_field(i, PIXEL_SIZE_UM, classes, meanings[name]))
                    for i in images
                ],
            )
            for name, images in training.items()
            if images
        ]
        task = CompactTask(network, Sampler(store, style, shares), validator, schedule)
        history = fit(task, Budget(steps), choose_device(device), checkpoint, "he-nuclei", _report)
    network, scale, scores = calibrated(network, validator, choose_device(device))
    card = ModelCard(
        name="he-nuclei",
        recipe="compact",
        stain="he",
        pixel_size_um=PIXEL_SIZE_UM,
        classes=CLASSES,
        network={"widths": WIDTHS},
        tissue="human colon above all, also breast and other organs; immune subtypes in colon only",
        licence="non-commercial research only (CC BY-NC-SA 4.0), as its training data demands",
        thresholds=scores.thresholds,
        training_data=[
            {
                "dataset": name,
                "credit": source.credit,
                "licence": source.licence,
                "training_nuclei": nuclei_of(training[name]).total(),
                "validation_nuclei": nuclei_of(validation[name]).total(),
            }
            for name, source in SOURCES.items()
        ],
        training={
            "steps": history.step,
            "outline_scale": scale,
            **asdict(schedule),
            **style._asdict(),
            "losses": history.losses,
        },
        validation=scores.figures,
    )
    save_model(out, card, network)
    logging.info("Wrote %s, with outlines scaled by %s: %s", out, scale, scores)


if __name__ == "__main__":
    typer.run(main)
