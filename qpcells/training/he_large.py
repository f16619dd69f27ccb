"""Train the shipped `he-nuclei-large`, or distil it: `python -m qpcells.training.he_large DATA`."""

from pathlib import Path
from typing import Annotated

import typer

from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.store import MODEL_SUFFIX, SHIPPED_FOLDER, open_model
from qpcells.training import he_nuclei
from qpcells.training.compact_task import Teacher
from qpcells.training.optimiser import Schedule
from qpcells.training.sampling import Style

NAME = "he-nuclei-large"
_SHARES = {
    "lizard": 0.33,
    "lizard-rare": 0.04,
    "consep": 0.19,
    "monuseg": 0.19,
    "pannuke-part": 0.09,
    "brca-m2c": 0.10,
    "crchisto": 0.06,
}
_LEANS = {"consep": 0.8, "pannuke-part": 0.2, "brca-m2c": -0.3, "crchisto": -0.4}


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the H&E datasets.")],
    distil: Annotated[
        bool, typer.Option(help="Let it teach a network of he-nuclei's size.")
    ] = False,
    out: Path | None = None,
    work: Path = Path("checkpoints"),
    steps: int = 12_000,
    device: str = "auto",
) -> None:
    """Train from scratch, or go on from the checkpoint."""
    training, validation = he_nuclei.split_images(data)
    if distil:
        run = he_nuclei.begin("he-distilled", Style(160, 0.5), validation, work, device)
        teacher = Teacher(open_model(NAME), USUAL_PIXEL_UM, run.device)
        schedule = Schedule(96, weight_decay=0.02)
    else:
        style, widths = Style(240, 0.5, zoom=1.5), (32, 96, 192, 320)
        run = he_nuclei.begin(
            NAME, style, validation, work, device, widths=widths, depth=5, turned=True
        )
        teacher, schedule = None, Schedule(64, weight_decay=0.05)
    run.stage(he_nuclei.groups(training, run.style, _SHARES, _LEANS), steps, schedule, teacher)
    folder = Path() if distil else SHIPPED_FOLDER
    he_nuclei.finish(run, out or folder / f"{run.name}{MODEL_SUFFIX}", training, validation)


if __name__ == "__main__":
    typer.run(main)
