"""Choose a training's recipe, starting model, classes and folds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from qpcells.core.classes import LYMPHOCYTE, NUCLEUS
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageType
from qpcells.core.tables import column_name
from qpcells.datasets.vocabulary import read_class_map
from qpcells.models.points import NETWORKS
from qpcells.models.store import (
    CYCLEGAN,
    HOVERNET_RECIPES,
    LYMPHOCYTES,
    NUCLEI,
    Model,
    open_model,
    shipped_model,
)
from qpcells.projects.project import PathLike
from qpcells.training import planning, splits
from qpcells.training.planning import Split, Surveyed
from qpcells.training.point_task import SETTINGS
from qpcells.training.recipes import RECIPES, Setup

SCRATCH = "scratch"
_USUAL_STRATA = ("site", "organ", "diagnosis")


def choose_start(recipe: str | None, start: PathLike | None) -> tuple[str, Model | None]:
    model = open_model(start) if start and str(start).lower() != SCRATCH else None
    recipe = (recipe or (model.card.recipe if model else "compact")).lower()
    if recipe not in RECIPES:
        raise QpcellsError(f"There is no recipe '{recipe}'. Use {', '.join([*RECIPES, CYCLEGAN])}.")
    if model:
        if model.card.recipe.partition("-")[0] == recipe.partition("-")[0] == "hovernet":
            model.weights()  # an encoder alone is enough to start from
            return recipe, model
        if model.card.recipe != recipe:
            raise QpcellsError(
                f"{model.path} is a {model.card.recipe} model, not {recipe}. Leave out --recipe "
                "or --from."
            )
        model.network()  # damaged weights should be found now
    return recipe, model


def choose_setup(
    recipe: str,
    model: Model | None,
    start: PathLike | None,
    images: Sequence[Surveyed],
    stain: ImageType,
    class_map: PathLike | None,
    settings: str | None,
) -> Setup:
    if settings and recipe not in NETWORKS:
        raise QpcellsError(
            f"--settings is for the recipes {', '.join([*NETWORKS, CYCLEGAN])}. Leave it out."
        )
    if (settings := (settings or "fast").lower()) not in SETTINGS:
        raise QpcellsError(f"There are no settings '{settings}'. Use {' or '.join(SETTINGS)}.")
    classes, meanings = planning.choose_classes(
        images, read_class_map(Path(class_map)) if class_map else None
    )
    if recipe in NETWORKS:
        if len(classes) > 1:
            raise QpcellsError(
                f"The {recipe} recipe finds one class, but the labels have {', '.join(classes)}. "
                "Pass a --class-map that gives one class to those it should find; the rest become "
                "background."
            )
        size = NETWORKS[recipe].pixel_size_um
        return Setup(
            recipe,
            model,
            False,
            classes or [LYMPHOCYTE],
            meanings,
            stain,
            size,
            LYMPHOCYTES,
            settings,
        )
    if recipe in HOVERNET_RECIPES:
        return Setup(
            recipe,
            model,
            False,
            classes or [NUCLEUS],
            meanings,
            stain,
            model.card.pixel_size_um if model else 0.5,
        )
    if recipe != "compact":
        if len(classes) < 2:
            raise QpcellsError(
                "A classifier needs labels of at least two classes. Give the points or cells "
                "their classes."
            )
        return Setup(
            recipe,
            model,
            not start,
            classes,
            meanings,
            stain,
            model.card.pixel_size_um if model else 0.5,
        )
    markers = (planning.marker_in(surveyed.image) for surveyed in images)
    # Labels of several classes mark more than the stained cells.
    lymphocytes = (
        stain is ImageType.IHC and len(classes) < 2 and all(m and m.of_lymphocytes for m in markers)
    )
    if not start:
        model = shipped_model(stain, lymphocytes)
    finds = model.card.finds if model else LYMPHOCYTES if lymphocytes else NUCLEI
    unnamed = LYMPHOCYTE if finds == LYMPHOCYTES else NUCLEUS
    return Setup(
        recipe,
        model,
        False,
        classes or [unnamed],
        meanings,
        stain,
        model.card.pixel_size_um if model else 0.5,
        finds,
    )


def fold_splits(
    images: Sequence[Surveyed], folds: int, keys: Sequence[str], file: Path, save: bool
) -> tuple[list[Split], str]:
    """Fold k tests on group k and validates on the next."""
    groups, how = splits.saved_folds(file, planning.patients_of(images), folds), f"as in {file}"
    if groups is None:
        present = {
            key for surveyed in images for key, value in surveyed.image.metadata.items() if value
        }
        if unknown := [key for key in keys if column_name(key) not in present]:
            raise QpcellsError(
                f"No image has the metadata '{unknown[0]}'. Stratify by one of: "
                f"{', '.join(sorted(present))}."
            )
        names = [column_name(key) for key in keys] or [
            key for key in _USUAL_STRATA if key in present
        ]
        strata: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for surveyed in images:
            strata[surveyed.image.patient] |= {
                (key, surveyed.image.metadata.get(key, "")) for key in names
            }
        groups = splits.deal_folds(strata, folds, strict=bool(keys))
        how = (
            "by patient"
            + (f", stratified by {', '.join(names)}" if names else "")
            + f", and saved in {file}" * save
        )
        if save:
            splits.save_folds(file, groups)
    number = {patient: at for at, group in enumerate(groups) for patient in group}

    def part(fold: int, ahead: Iterable[int]) -> list[Surveyed]:
        return [s for s in images if (number[s.image.patient] - fold) % folds in ahead]

    return [
        Split(part(fold, range(2, folds)), part(fold, [1]), part(fold, [0]))
        for fold in range(folds)
    ], how
