"""Train the shipped `fluo-nuclei`: `python -m qpcells.training.fluo_nuclei DATA`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from qpcells.core.images import ImageType
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.store import SHIPPED_FOLDER, open_model
from qpcells.training import he_nuclei, shipping
from qpcells.training.fields import load_field
from qpcells.training.ihc_nuclei import CLASSES
from qpcells.training.optimiser import Schedule
from qpcells.training.rendering import as_fluorescence
from qpcells.training.sampling import Style
from qpcells.training.shipping import Source
from qpcells.training.validation import Validator

DSB = "dsb2018_fluorescence"
DSB_PIXEL_UM = 0.5
"""It states none. This makes its median nucleus 9 µm wide."""

SOURCES = {
    DSB: Source(0.3, "2018 Data Science Bowl, Caicedo et al. 2019", "CC0"),
    "hnscc_dapi": Source(0.25, "HNSCC-mIF-mIHC, Ghahremani et al. 2023", "CC BY 4.0"),
    "mibi_nuclei": Source(0.07, "ImPartial, Martinez et al. 2021", "research only"),
}
RENDERED = {"lizard": 0.16, "consep": 0.04, "monuseg": 0.12, "pannuke-part": 0.06}
_VALIDATE_EVERY = 6


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds `he` and `fluo`.")],
    out: Path = SHIPPED_FOLDER / "fluo-nuclei.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 7000,
    device: str = "auto",
) -> None:
    """Train fluo-nuclei from he-nuclei, on real outlines and on H&E that is made to glow."""
    start, classes, rng = open_model("he-nuclei"), list(CLASSES), np.random.default_rng(0)
    real = {
        name: shipping.train_split(data / "fluo" / name, DSB_PIXEL_UM if name == DSB else None)
        for name in SOURCES
    }
    # These sets have too few patients to spare one, so fields are held out.
    validation = {name: images[1::_VALIDATE_EVERY] for name, images in real.items()}
    training = {n: [i for i in images if i not in validation[n]] for n, images in real.items()}
    validator = Validator({n: (i, {}) for n, i in validation.items()}, classes, USUAL_PIXEL_UM)
    style = Style(stain=ImageType.FLUORESCENCE)
    run = shipping.Training(
        "fluo-nuclei", shipping.one_class(start), validator, style, work, device
    )
    sections = he_nuclei.sections(data / "he", RENDERED, repeats=2)
    shares = [
        *(
            (SOURCES[n].share, (load_field(i, USUAL_PIXEL_UM, classes, {}) for i in images))
            for n, images in training.items()
        ),
        *(
            (RENDERED[n], (as_fluorescence(field, rng) for field in fields))
            for n, fields in sections.items()
        ),
    ]
    run.stage(shares, steps, Schedule(rate=0.004, falling_share=0.9))
    run.ship(
        out,
        shipping.data_rows(SOURCES, training, validation)
        + he_nuclei.rendered_rows(RENDERED, "fluorescence"),
        start,
        classes=CLASSES,
        tissue="head and neck cancer, cultured cells, MIBI, and H&E rendered as fluorescence",
    )


if __name__ == "__main__":
    typer.run(main)
