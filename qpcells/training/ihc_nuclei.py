"""Train the shipped `ihc-nuclei`: `python -m qpcells.training.ihc_nuclei DATA`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from qpcells.core.classes import NUCLEUS
from qpcells.core.images import ImageType
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.store import SHIPPED_FOLDER, open_model
from qpcells.training import he_nuclei, shipping
from qpcells.training.fields import load_field
from qpcells.training.optimiser import Schedule
from qpcells.training.rendering import with_any_marker
from qpcells.training.sampling import Style
from qpcells.training.shipping import Source
from qpcells.training.validation import Validator

CLASSES = {NUCLEUS: [0, 170, 80]}
SOURCES = {"endonuke": Source(0.3, "EndoNuke, Naumov et al. 2022", "CC BY 4.0")}
RENDERED = {"lizard": 0.15, "consep": 0.12, "monuseg": 0.25, "pannuke-part": 0.12, "tnbc": 0.06}
"""The H&E datasets that are restained, and their shares of the crops."""


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds `he` and `ihc`.")],
    out: Path = SHIPPED_FOLDER / "ihc-nuclei.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 6000,
    device: str = "auto",
) -> None:
    """Train ihc-nuclei from he-nuclei, on real points and on H&E that is rendered as IHC."""
    start, classes, rng = open_model("he-nuclei"), list(CLASSES), np.random.default_rng(0)
    real = {name: shipping.train_split(data / "ihc" / name) for name in SOURCES}
    training, validation = shipping.hold_out(real, SOURCES, 0.15)
    validator = Validator({n: (i, {}) for n, i in validation.items()}, classes, USUAL_PIXEL_UM)
    style = Style(gentle_share=0.4, stain=ImageType.IHC)
    run = shipping.Training("ihc-nuclei", shipping.one_class(start), validator, style, work, device)
    sections = he_nuclei.sections(data / "he", RENDERED, repeats=3)
    shares = [
        *(
            (SOURCES[n].share, (load_field(i, USUAL_PIXEL_UM, classes, {}) for i in images))
            for n, images in training.items()
        ),
        *(
            (RENDERED[n], (with_any_marker(field, rng) for field in fields))
            for n, fields in sections.items()
        ),
    ]
    run.stage(shares, steps, Schedule(rate=0.004, falling_share=0.9))
    run.ship(
        out,
        shipping.data_rows(SOURCES, training, validation)
        + he_nuclei.rendered_rows(RENDERED, "IHC"),
        start,
        classes=CLASSES,
        tissue="human endometrium stained for ER and PR, and H&E of many organs rendered as IHC",
    )


if __name__ == "__main__":
    typer.run(main)
