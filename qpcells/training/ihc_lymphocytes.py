"""Train the shipped `ihc-lymphocytes`: `python -m qpcells.training.ihc_lymphocytes DATA`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import tifffile
import typer
from numpy.random import Generator

from qpcells.core.images import ImageType
from qpcells.datasets.labelled import TRAIN, read_picture
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.devices import Device, choose_device
from qpcells.models.finding import Finder, find_nuclei
from qpcells.models.store import LYMPHOCYTES, SHIPPED_FOLDER, open_model, pairing_radius_um
from qpcells.training import he_nuclei, shipping
from qpcells.training.counts import place_count
from qpcells.training.fields import Field, load_field, rays_of
from qpcells.training.optimiser import Schedule
from qpcells.training.rendering import with_measured_marker, with_stained_lymphocytes
from qpcells.training.sampling import Style
from qpcells.training.shipping import Images, Source
from qpcells.training.validation import Validator

CLASSES = {he_nuclei.LYMPHOCYTE: he_nuclei.CLASSES[he_nuclei.LYMPHOCYTE]}
OUTLINED, COUNTED = "nuclick_lymphocytes", "lysto_counts"
SOURCES = {
    OUTLINED: Source(0.15, "NuClick, Alemi Koohbanani et al. 2020", "research only"),
    COUNTED: Source(0.5, "LYSTO, Jiao et al. 2024; places are model-labelled", "research only"),
}
HEMIT = Source(0.05, "HEMIT, Bian et al. 2024; cells are model-labelled", "CC BY 4.0")
RENDERED = ("lizard", "consep", "pannuke-part")
_EMPTY_SHARE, _RENDERED_SHARE = 0.12, 0.18
_ROUNDS = (0.15, 0.25, 0.5)
"""After the first stage the counts are placed anew for each of these shares of the steps."""


def _restained(data: Path, rng: Generator) -> Iterator[Field]:
    classes = list(he_nuclei.CLASSES)
    lymphocyte, epithelial = (
        classes.index(n) for n in (he_nuclei.LYMPHOCYTE, he_nuclei.EPITHELIAL)
    )
    for fields in he_nuclei.sections(data / "he", RENDERED, repeats=2).values():
        for field in fields:
            allowed = field.allowed_classes
            # T cells squeeze between fibres, so a few cells of other shapes are ringed too.
            likely = allowed[:, lymphocyte] | (rng.random(len(allowed)) < 0.15)
            yield with_stained_lymphocytes(field, likely & ~allowed[:, epithelial], rng)


def _from_fluorescence(data: Path, device: Device, rng: Generator) -> Iterator[Field]:
    model = open_model("he-nuclei")
    network = device.place(model.finder().folded())
    for path in sorted((data / "mxif" / "hemit_colon" / TRAIN).glob("*.he.jpg")):
        rgb = read_picture(path)
        outlines = find_nuclei(network, rgb, model.card.thresholds["detection"], device).outline_px
        xy = outlines.mean(axis=1).astype(np.float32)
        field = Field(rgb, xy, rays_of(outlines), np.ones((len(xy), 1), bool))
        _, cd3, _, _ = tifffile.imread(path.with_name(path.name.replace(".he.jpg", ".ome.tif")))
        yield with_measured_marker(field, cd3 / np.float32(255), rng)


@dataclass(frozen=True)
class Data:
    """All that a lymphocyte detector may learn from, and validate on."""

    training: Images
    validation: Images
    restained: list[Field]
    from_fluorescence: list[Field]

    @classmethod
    def read(cls, data: Path, device: Device) -> Data:
        real = {
            name: [
                i
                for i in shipping.train_split(data / "ihc" / name)
                if not i.metadata.get("suspect")
            ]
            for name in SOURCES
        }
        rng = np.random.default_rng(0)
        return cls(
            *shipping.hold_out(real, SOURCES, 0.15),
            list(_restained(data, rng)),
            list(_from_fluorescence(data, device, rng)),
        )

    def shares(self, teacher: Finder | None, device: Device) -> list[tuple[float, list[Field]]]:
        """With no teacher to place them, the counted cells are left out."""
        outlined, counted = (
            [load_field(i, USUAL_PIXEL_UM, list(CLASSES), {}) for i in self.training[name]]
            for name in SOURCES
        )
        shares = [
            (SOURCES[OUTLINED].share, outlined),
            (_EMPTY_SHARE, [field for field in counted if not field.count]),
            (_RENDERED_SHARE, self.restained),
            (HEMIT.share, self.from_fluorescence),
        ]
        if teacher:
            folded = device.place(teacher.folded())
            placed = [place_count(field, folded, device) for field in counted if field.count]
            # Outlines that a model teaches itself drift from round to round.
            clicks = [replace(field, rays_px=field.rays_px * np.nan) for field in placed]
            shares.append((SOURCES[COUNTED].share, clicks))
        return shares


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds `he`, `ihc` and `mxif`.")],
    out: Path = SHIPPED_FOLDER / "ihc-lymphocytes.safetensors",
    work: Path = Path("checkpoints"),
    steps: int = 8000,
    device: str = "auto",
) -> None:
    """Train on outlines and rendered IHC, then also on counted cells that the model places."""
    start, chosen = open_model("ihc-nuclei"), choose_device(device)
    labels = Data.read(data, chosen)
    validator = Validator(
        {name: (images, {}) for name, images in labels.validation.items()},
        list(CLASSES),
        USUAL_PIXEL_UM,
        pairing_radius_um(LYMPHOCYTES),
        pooled=True,
    )
    style = Style(gentle_share=0.6, stain=ImageType.IHC)
    run = shipping.Training(
        "ihc-lymphocytes", shipping.one_class(start), validator, style, work, device
    )
    schedule = Schedule(rate=0.003, falling_share=1, warm_up_steps=30)
    run.stage(labels.shares(None, chosen), round(steps * (1 - sum(_ROUNDS))), schedule)
    for share in _ROUNDS:
        run.stage(labels.shares(run.network, chosen), round(steps * share), schedule)
    run.average_stages()
    run.ship(
        out,
        [
            *shipping.data_rows(SOURCES, labels.training, labels.validation),
            *shipping.data_rows({"hemit_colon, rendered as IHC": HEMIT}, {}, {}),
            *he_nuclei.rendered_rows(RENDERED, "IHC"),
        ],
        start,
        classes=CLASSES,
        finds=LYMPHOCYTES,
        tissue="human breast, colon and prostate stained for CD3 or CD8, all from one scanner",
    )


if __name__ == "__main__":
    typer.run(main)
