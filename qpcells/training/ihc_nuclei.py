"""Train the shipped `ihc-nuclei`: `python -m qpcells.training.ihc_nuclei DATA`."""

from pathlib import Path
from typing import Annotated

import typer

from qpcells.core.images import ImageType
from qpcells.models.store import SHIPPED_FOLDER
from qpcells.training import shipping
from qpcells.training.rendering import with_any_marker
from qpcells.training.restaining import Restaining
from qpcells.training.shipping import Source

RECIPE = Restaining(
    "ihc-nuclei",
    ImageType.IHC,
    look="IHC",
    tissue="human endometrium stained for ER and PR, and H&E of many organs rendered as IHC",
    sources={"endonuke": Source(0.3, "EndoNuke, Naumov et al. 2022", "CC BY 4.0")},
    rendered={"lizard": 0.15, "consep": 0.12, "monuseg": 0.25, "pannuke-part": 0.12, "tnbc": 0.06},
    render=with_any_marker,
    repeats=3,
)


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds `he` and `ihc`.")],
    out: Path = SHIPPED_FOLDER / "ihc-nuclei.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 6000,
    device: str = "auto",
) -> None:
    """Train ihc-nuclei from he-nuclei, on real points and on H&E that is rendered as IHC."""
    real = {name: shipping.train_split(data / "ihc" / name) for name in RECIPE.sources}
    RECIPE.train(
        *shipping.hold_out(real, RECIPE.sources, 0.15), data / "he", out, work, steps, device
    )


if __name__ == "__main__":
    typer.run(main)
