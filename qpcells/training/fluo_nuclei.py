"""Train the shipped `fluo-nuclei`: `python -m qpcells.training.fluo_nuclei DATA`."""

from pathlib import Path
from typing import Annotated

import typer

from qpcells.core.images import ImageType
from qpcells.models.store import SHIPPED_FOLDER
from qpcells.training import shipping
from qpcells.training.rendering import as_fluorescence
from qpcells.training.restaining import Restaining
from qpcells.training.shipping import Source

DSB = "dsb2018_fluorescence"
DSB_PIXEL_UM = 0.5
"""It states none. This makes its median nucleus 9 µm wide."""

SOURCES = {
    DSB: Source(0.3, "2018 Data Science Bowl, Caicedo et al. 2019", "CC0"),
    "hnscc_dapi": Source(0.25, "HNSCC-mIF-mIHC, Ghahremani et al. 2023", "CC BY 4.0"),
    "mibi_nuclei": Source(0.07, "ImPartial, Martinez et al. 2021", "research only"),
}
RECIPE = Restaining(
    "fluo-nuclei",
    ImageType.FLUORESCENCE,
    look="fluorescence",
    tissue="head and neck cancer, cultured cells, MIBI, and H&E rendered as fluorescence",
    sources=SOURCES,
    rendered={"lizard": 0.16, "consep": 0.04, "monuseg": 0.12, "pannuke-part": 0.06},
    render=as_fluorescence,
    repeats=2,
)
_VALIDATE_EVERY = 6


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds `he` and `fluo`.")],
    out: Path = SHIPPED_FOLDER / "fluo-nuclei.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 7000,
    device: str = "auto",
) -> None:
    """Train fluo-nuclei from he-nuclei, on real outlines and on H&E that is made to glow."""
    real = {
        name: shipping.train_split(data / "fluo" / name, DSB_PIXEL_UM if name == DSB else None)
        for name in SOURCES
    }
    # These sets have too few patients to spare one, so fields are held out.
    validation = {name: images[1::_VALIDATE_EVERY] for name, images in real.items()}
    training = {n: [i for i in images if i not in validation[n]] for n, images in real.items()}
    RECIPE.train(training, validation, data / "he", out, work, steps, device)


if __name__ == "__main__":
    typer.run(main)
