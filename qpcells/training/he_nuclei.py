"""Train the shipped `he-nuclei`: `python -m qpcells.training.he_nuclei DATA`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import cv2
import torch
import typer

from qpcells.models.compact.network import CompactNetwork
from qpcells.models.devices import choose_device
from qpcells.models.store import SHIPPED_FOLDER, ModelCard, save_model
from qpcells.training.datasets import Field, labelled_images, load_field, validation_patients
from qpcells.training.loop import Schedule, fit
from qpcells.training.sampling import Sampler
from qpcells.training.validation import validate

PIXEL_SIZE_UM = 0.5
WIDTHS = (16, 64, 96, 160)
CROP_PX = 160
VALIDATION_SHARE = 0.07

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


def split_fields(data: Path) -> tuple[dict[str, list[Field]], dict[str, list[Field]]]:
    """Load the `train` splits, and divide them by patient into training and validation."""
    images = {name: list(labelled_images(data / name, "train")) for name in SOURCES}
    held_out = set().union(*(validation_patients(i, VALIDATION_SHARE) for i in images.values()))
    training: dict[str, list[Field]] = {name: [] for name in SOURCES}
    validation: dict[str, list[Field]] = {name: [] for name in SOURCES}
    for name, source in SOURCES.items():
        meanings = {**MEANINGS, **source.own_meanings}
        for image in images[name]:
            side = training if source.share and image.patient not in held_out else validation
            side[name].append(load_field(image, PIXEL_SIZE_UM, list(CLASSES), meanings))
    return training, validation


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the H&E datasets.")],
    out: Path = SHIPPED_FOLDER / "he-nuclei.safetensors",
    checkpoint: Path = Path("he-nuclei.checkpoint"),
    steps: int = 50_000,
    device: str = "auto",
) -> None:
    """Train he-nuclei from scratch, or go on from the checkpoint."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cv2.setNumThreads(0)
    torch.manual_seed(0)
    training, validation = split_fields(data)
    shares = [(SOURCES[name].share, fields) for name, fields in training.items() if fields]
    network = CompactNetwork(len(CLASSES), WIDTHS)
    schedule, chosen = Schedule(steps), choose_device(device)
    fit(network, Sampler(shares, CROP_PX), schedule, chosen, checkpoint)
    threshold, scores = validate(network, validation, list(CLASSES), PIXEL_SIZE_UM, chosen)
    card = ModelCard(
        name="he-nuclei",
        recipe="compact",
        stain="he",
        pixel_size_um=PIXEL_SIZE_UM,
        classes=CLASSES,
        network={"widths": WIDTHS},
        tissue="human colon above all, also breast and other organs; immune subtypes in colon only",
        licence="non-commercial research only (CC BY-NC-SA 4.0), as its training data demands",
        thresholds={"detection": threshold},
        training_data=[
            {
                "dataset": name,
                "credit": source.credit,
                "licence": source.licence,
                "training_nuclei": sum(len(f.xy_px) for f in training[name]),
                "validation_nuclei": sum(len(f.xy_px) for f in validation[name]),
            }
            for name, source in SOURCES.items()
        ],
        training={**asdict(schedule), "crop_px": CROP_PX, "negatives": "rendered"},
        validation=scores,
    )
    save_model(out, card, network)
    logging.info("Wrote %s with threshold %s: %s", out, threshold, scores)


if __name__ == "__main__":
    typer.run(main)
