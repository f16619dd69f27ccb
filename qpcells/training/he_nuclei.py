"""Train the shipped `he-nuclei`: `python -m qpcells.training.he_nuclei DATA`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.store import SHIPPED_FOLDER
from qpcells.training import shipping
from qpcells.training.fields import Field, load_field
from qpcells.training.optimiser import Schedule
from qpcells.training.rendering import pieces
from qpcells.training.sampling import Style
from qpcells.training.shipping import Images, Source
from qpcells.training.validation import Validator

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


_SHARES = {name: source.share for name, source in SOURCES.items()}


def meanings(dataset: str) -> Mapping[str, Sequence[str]]:
    return {**MEANINGS, **SOURCES[dataset].own_meanings}


def split_images(data: Path) -> tuple[Images, Images]:
    images = {name: shipping.train_split(data / name) for name in SOURCES}
    return shipping.hold_out(images, SOURCES, VALIDATION_SHARE)


def fields_of(training: Images, name: str, size_um: float = USUAL_PIXEL_UM) -> Iterator[Field]:
    return (load_field(i, size_um, list(CLASSES), meanings(name)) for i in training[name])


def groups(
    training: Images, style: Style, shares: Mapping[str, float], leans: Mapping[str, float]
) -> Iterator[tuple[float, list[Field]]]:
    """Yield each dataset's share of the crops, and its fields with their `Field.lean`."""
    for name, share in shares.items():
        fields = fields_of(training, name, USUAL_PIXEL_UM / style.zoom)
        yield share, [replace(field, lean=leans.get(name, 0)) for field in fields]


def sections(data: Path, names: Iterable[str], repeats: int) -> dict[str, list[Field]]:
    """Return fields of the `train` splits in pieces, for other models to restain."""
    training, validation = split_images(data)
    training = {name: images or validation[name] for name, images in training.items()}
    return {
        n: [piece for f in fields_of(training, n) for piece in pieces(f)] * repeats for n in names
    }


def rendered_rows(names: Iterable[str], look: str) -> list[dict[str, Any]]:
    """Return a card's rows for datasets that were restained."""
    return shipping.data_rows({f"{n}, rendered as {look}": SOURCES[n] for n in names}, {}, {})


def begin(
    name: str, style: Style, validation: Images, work: Path, device: str, **shape: Any
) -> shipping.Training:
    torch.manual_seed(0)
    datasets = {dataset: (images, meanings(dataset)) for dataset, images in validation.items()}
    validator = Validator(datasets, list(CLASSES), USUAL_PIXEL_UM / style.zoom)
    network = CompactNetwork(len(CLASSES), **shape)
    return shipping.Training(name, network, validator, style, work, device)


def finish(run: shipping.Training, out: Path, training: Images, validation: Images) -> None:
    run.calibrate()
    run.ship(
        out,
        shipping.data_rows(SOURCES, training, validation),
        classes=CLASSES,
        tissue="human colon above all, also breast and other organs; immune subtypes in colon only",
    )


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the H&E datasets.")],
    out: Path = SHIPPED_FOLDER / "he-nuclei.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 50_000,
    device: str = "auto",
) -> None:
    """Train he-nuclei from scratch, or go on from the checkpoint."""
    training, validation = split_images(data)
    run = begin("he-nuclei", Style(), validation, work, device)
    run.stage(groups(training, run.style, _SHARES, {}), steps, Schedule())
    finish(run, out, training, validation)


if __name__ == "__main__":
    typer.run(main)
