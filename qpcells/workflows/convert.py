"""`qpcells convert`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from qpcells.core.classes import class_colour, tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists
from qpcells.core.images import ImageType, PixelSize
from qpcells.models.store import CYCLEGAN, MODEL_SUFFIX, Model, open_model, save_model
from qpcells.projects.project import PathLike
from qpcells.workflows.common import listed


def convert(
    checkpoint: PathLike,
    out: PathLike,
    *,
    pixel_size_um: float | None = None,
    classes: str | Iterable[str] | None = None,
    channels: str | Iterable[str] | None = None,
) -> Model:
    """Save someone else's checkpoint as a model, with the scale and the names that it lacks."""
    model, path = open_model(checkpoint), Path(out).expanduser()
    path, card = path if path.suffix else path.with_suffix(MODEL_SUFFIX), model.card
    if not model.is_foreign or exists(path):
        raise QpcellsError(
            f"{path} exists. Choose another name."
            if model.is_foreign
            else f"{model.path} is no PyTorch checkpoint, so it needs no converting."
        )
    names, inputs = [tidy_class(name) for name in listed(classes)], listed(channels)
    if (names and len({*filter(None, names)}) != len(card.classes)) or len(names) not in (
        0,
        len(card.classes),
    ):
        raise QpcellsError(
            f"{model.path} has {len(card.classes)} class(es). Give --class that often, in order, "
            "each with its own name."
        )
    if card.recipe == CYCLEGAN and (len(inputs) or 3) != card.network["inputs"]:
        raise QpcellsError(
            f"{model.path} takes {card.network['inputs']} channels. Give --channel that often, "
            "in order."
        )
    size = PixelSize.given(card.pixel_size_um if pixel_size_um is None else pixel_size_um).mean_um
    card = replace(
        card,
        name=path.stem,
        pixel_size_um=size,
        classes={name: list(class_colour(name, {})) for name in names} or card.classes,
        network=card.network | ({"enlarge": size / 0.25} if "enlarge" in card.network else {}),
        tissue=f"data that {model.path.name} does not name",
    )
    if inputs and card.recipe == CYCLEGAN:
        card = replace(card, channels=inputs, stain=str(ImageType.FLUORESCENCE))
    save_model(path, card, model.network())
    return open_model(path)
