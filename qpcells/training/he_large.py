"""Train the shipped `he-nuclei-large`, or distil it: `python -m qpcells.training.he_large DATA`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.store import MODEL_SUFFIX, SHIPPED_FOLDER, open_model
from qpcells.training import he_nuclei
from qpcells.training.compact_task import Teacher
from qpcells.training.fields import Field
from qpcells.training.optimiser import Schedule
from qpcells.training.sampling import Style
from qpcells.training.shipping import Images

NAME = "he-nuclei-large"


class _Part(NamedTuple):
    """A dataset's share of the crops in each stage, and the rest as in `Field`."""

    shares: tuple[float, float]
    lean: float
    habit: int


_PARTS = {
    "lizard": _Part((0.33, 0.29), 0, 1),
    "lizard-rare": _Part((0.04, 0.04), 0, 1),
    "consep": _Part((0.19, 0.27), 0.8, 0),
    "monuseg": _Part((0.19, 0.16), 0, 2),
    "pannuke-part": _Part((0.09, 0.09), 0.2, 3),
    "brca-m2c": _Part((0.10, 0.10), -0.3, 4),
    "crchisto": _Part((0.06, 0.06), -0.4, 5),
}


def _shares(training: Images, style: Style, stage: int) -> Iterator[tuple[float, list[Field]]]:
    for name, part in _PARTS.items():
        fields = he_nuclei.fields_of(training, name, USUAL_PIXEL_UM / style.zoom)
        yield part.shares[stage], [replace(f, lean=part.lean, habit=part.habit) for f in fields]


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
        run = he_nuclei.begin("he-distilled", style := Style(160, 0.5), validation, work, device)
        teacher = Teacher(open_model(NAME), USUAL_PIXEL_UM, run.device)
        run.stage(_shares(training, style, 0), steps, Schedule(96, weight_decay=0.02), teacher)
        run.style = style._replace(gentle_share=0.3)
        schedule = Schedule(rate=0.0025, weight_decay=0.01, falling_share=1)
        habits = len({part.habit for part in _PARTS.values()})
        run.stage(_shares(training, style, 1), steps * 2 // 3, schedule, habits=habits)
        run.average_stages()
    else:
        style, widths = Style(240, 0.5, zoom=1.5), (32, 96, 192, 320)
        run = he_nuclei.begin(NAME, style, validation, work, device, widths=widths, depth=5)
        run.stage(_shares(training, style, 0), steps, Schedule(64, weight_decay=0.05))
    folder = Path() if distil else SHIPPED_FOLDER
    he_nuclei.finish(run, out or folder / f"{run.name}{MODEL_SUFFIX}", training, validation)


if __name__ == "__main__":
    typer.run(main)
