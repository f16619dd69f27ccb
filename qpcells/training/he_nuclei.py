"""Train the shipped H&E models: `python -m qpcells.training.he_nuclei DATA [--large]`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.store import MODEL_SUFFIX, SHIPPED_FOLDER, open_model
from qpcells.training import shipping
from qpcells.training.compact_task import Teacher
from qpcells.training.fields import Field, load_field
from qpcells.training.optimiser import Schedule
from qpcells.training.rendering import pieces
from qpcells.training.sampling import Style
from qpcells.training.shipping import Images, Source
from qpcells.training.validation import Validator

LARGE, VALIDATION_SHARE = "he-nuclei-large", 0.07
_LARGE_SHAPE: dict[str, Any] = {"widths": (32, 96, 192, 320), "depth": 5, "turned": True}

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
    "lizard": Source(0.33, "Lizard, Graham et al. 2021", _NON_COMMERCIAL, habit=1),
    "lizard-rare": Source(0.04, "Lizard, Graham et al. 2021", _NON_COMMERCIAL, habit=1),
    "consep": Source(0.19, "CoNSeP, Graham et al. 2019", "Apache-2.0", lean=0.8),
    "monuseg": Source(0.19, "MoNuSeg, Kumar et al. 2017 and 2020", _NON_COMMERCIAL, habit=2),
    "pannuke-part": Source(0.09, "PanNuke, Gamper et al. 2020", _NON_COMMERCIAL, lean=0.2, habit=3),
    "brca-m2c": Source(
        0.10,
        "BRCA-M2C, Abousamra et al. 2021",
        "BSD-3-Clause",
        {"lymphocyte": (LYMPHOCYTE, PLASMA)},  # it has no other immune class
        lean=-0.3,
        habit=4,
    ),
    "crchisto": Source(
        0.06,
        "CRCHistoPhenotypes, Sirinukunwattana et al. 2016",
        "research only",
        lean=-0.4,
        habit=5,
    ),
    "tnbc": Source(0, "TNBC, Naylor et al. 2019", "CC BY 4.0"),
}
_EXHAUSTIVE = ("consep", "monuseg")
"""People outlined every nucleus in these, so they set he-nuclei's threshold."""
_SECOND_SHARES = {"consep": 0.27, "lizard": 0.29, "monuseg": 0.16}


def meanings(dataset: str) -> Mapping[str, Sequence[str]]:
    return {**MEANINGS, **SOURCES[dataset].own_meanings}


def split_images(data: Path) -> tuple[Images, Images]:
    images = {name: shipping.train_split(data / name) for name in SOURCES}
    return shipping.hold_out(images, SOURCES, VALIDATION_SHARE)


def _fields(training: Images, name: str, size_um: float = USUAL_PIXEL_UM) -> Iterator[Field]:
    for image in training[name]:
        field = load_field(image, size_um, list(CLASSES), meanings(name))
        yield replace(field, lean=SOURCES[name].lean, habit=SOURCES[name].habit)


def sections(data: Path, names: Iterable[str], repeats: int) -> dict[str, list[Field]]:
    """Return fields of the `train` splits in pieces, for other models to restain."""
    training, validation = split_images(data)
    training = {name: images or validation[name] for name, images in training.items()}
    return {
        n: [piece for f in _fields(training, n) for piece in pieces(f)] * repeats for n in names
    }


def rendered_rows(names: Iterable[str], look: str) -> list[dict[str, Any]]:
    """Return a card's rows for datasets that were restained."""
    return shipping.data_rows({f"{n}, rendered as {look}": SOURCES[n] for n in names}, {}, {})


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the H&E datasets.")],
    large: Annotated[bool, typer.Option(help="Train the teacher, he-nuclei-large.")] = False,
    out: Path | None = None,
    work: Path = Path("checkpoints"),
    steps: int = 12_000,
    device: str = "auto",
) -> None:
    """Train from scratch, or go on from the checkpoint."""
    torch.manual_seed(0)
    name = LARGE if large else "he-nuclei"
    style = Style(240, 0.5, zoom=1.5) if large else Style(160, 0.5)
    size = USUAL_PIXEL_UM / style.zoom
    training, validation = split_images(data)
    validator = Validator(
        {n: (i, meanings(n)) for n, i in validation.items()},
        list(CLASSES),
        size,
        deciding=None if large else _EXHAUSTIVE,
    )
    network = CompactNetwork(len(CLASSES), **(_LARGE_SHAPE if large else {}))
    run = shipping.Training(name, network, validator, style, work, device)

    def shares(changed: Mapping[str, float]) -> list[tuple[float, Iterator[Field]]]:
        return [(changed.get(n, s.share), _fields(training, n, size)) for n, s in SOURCES.items()]

    if large:
        run.stage(shares({}), steps, Schedule(64, weight_decay=0.05))
    else:
        teacher = Teacher(open_model(LARGE), size, run.device)
        run.stage(shares({}), steps, Schedule(96, weight_decay=0.02), teacher)
        run.style = style._replace(gentle_share=0.3)
        habits = 1 + max(source.habit for source in SOURCES.values())
        schedule = Schedule(rate=0.0025, weight_decay=0.01, falling_share=1)
        run.stage(shares(_SECOND_SHARES), steps * 2 // 3, schedule, habits=habits)
    run.calibrate()
    run.ship(
        out or SHIPPED_FOLDER / f"{name}{MODEL_SUFFIX}",
        shipping.data_rows(SOURCES, training, validation),
        classes=CLASSES,
        tissue="human colon above all, also breast and other organs; immune subtypes in colon only",
    )


if __name__ == "__main__":
    typer.run(main)
