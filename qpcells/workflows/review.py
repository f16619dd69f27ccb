"""`qpcells review`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import shapely

from qpcells.analysis.fields import Candidates, doubtful_squares, random_squares
from qpcells.core.cells import CONFIDENCE, DETECTION_SCORE, TILE
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.regions import (
    FIELD_SIZE,
    RANDOM_FIELD,
    UNCERTAIN_FIELD,
    Locator,
    Role,
    is_reviewed,
    role_of,
)
from qpcells.inference.choosing import choose_pixel_size
from qpcells.inference.scope import Scope
from qpcells.projects.backends import BackendChoice
from qpcells.projects.edit import Edit
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change
from qpcells.workflows.common import Failures, listed, log

SIZE_RANGE_UM = (40, 2000)
_COLOURS = {UNCERTAIN_FIELD: (255, 0, 200), RANDOM_FIELD: (0, 120, 255)}
_WEAK_DETECTION = 0.5
_TRAITS = (CONFIDENCE, DETECTION_SCORE, "Area µm^2", "Hematoxylin: Mean")


@dataclass(frozen=True)
class Placed:
    image: str
    name: str
    purpose: str
    """`uncertain`, to learn from, or `random`, to measure the error."""
    cells: int
    annotation: Annotation


@dataclass
class ReviewResult:
    fields: list[Placed] = field(default_factory=list)


def review(
    project: PathLike,
    *,
    uncertain: int = 6,
    random: int = 6,
    size_um: float = 100,
    seed: int = 0,
    images: str | Iterable[str] | None = None,
    pixel_size_um: float | None = None,
    dry_run: bool = False,
    backend: str = "auto",
) -> ReviewResult:
    """Add small fields for a pathologist to correct: some to learn from, some to measure with."""
    if not SIZE_RANGE_UM[0] <= size_um <= SIZE_RANGE_UM[1]:
        raise QpcellsError(
            f"--size {size_um:g} is not between {SIZE_RANGE_UM[0]} and {SIZE_RANGE_UM[1]} µm. "
            "100 holds about 70 cells."
        )
    if min(uncertain, random, seed) < 0:
        raise QpcellsError(
            "--uncertain, --random and --seed cannot be negative. Give 0 for no fields of a kind."
        )
    opened, failures, result = Project(project), Failures(), ReviewResult()
    given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
    entries = {image.id: image for image in opened.select(listed(images))}
    groups: list[Candidates] = []
    for image in entries.values():
        with failures.of(opened.label(image)):
            groups += _candidates(opened, image, size_um, given)
    if not sum(group.cells.sum() for group in groups):
        failures.checked(result)
        raise QpcellsError(
            f"{opened.path} has no unreviewed cells inside its regions. Run `qpcells infer` first."
        )

    # The random fields come first, so that the model's doubts cannot bias them.
    shares = np.concatenate([group.shares for group in groups])
    drawn = random_squares(shares, random, seed)
    free = shares > 0.5
    free[drawn] = False
    places = [(group, row) for group in groups for row in range(len(group.shares))]
    by_image = defaultdict(list)
    for class_name, squares in (
        (RANDOM_FIELD, drawn.tolist()),
        (UNCERTAIN_FIELD, doubtful_squares(groups, free, uncertain)),
    ):
        purpose = class_name.rpartition(" ")[2]
        for number, (group, row) in enumerate((places[square] for square in squares), 1):
            parts = shapely.get_parts(
                shapely.box(*group.bounds[row]).intersection(group.area, grid_size=1)
            )
            shape = shapely.union_all(parts[shapely.area(parts) > 0])
            notes = (
                {"qpcells: Seed": seed, FIELD_SIZE: size_um} if class_name == RANDOM_FIELD else {}
            )
            annotation = Annotation(
                shape,
                class_name,
                f"{purpose} {number}",
                group.plane,
                locked=True,
                measurements=notes,
            )
            by_image[group.image].append(annotation)
            result.fields.append(
                Placed(
                    opened.label(entries[group.image]),
                    annotation.name,
                    purpose.lower(),
                    int(group.cells[row]),
                    annotation,
                )
            )
    if len(result.fields) < uncertain + random:
        log.warning("There is room for only %d more fields.", len(result.fields))
    with BackendChoice("builtin" if dry_run else backend, log.warning) as choice:
        change = Change(opened, "review", choice.backend)
        for image_id, annotations in () if dry_run else by_image.items():
            with failures.of(opened.label(entries[image_id])):
                change.edit_image(entries[image_id], partial(_add, annotations), _COLOURS)
                change.add_classes(_COLOURS)
    return failures.checked(result)


def _add(annotations: list[Annotation], edit: Edit) -> None:
    for annotation in annotations:
        edit.add_annotation(annotation)


def _candidates(
    project: Project, image: ImageEntry, size_um: float, given: PixelSize | None
) -> list[Candidates]:
    with project.read(image) as data:
        if not data.detections:
            return []
        if image.description is None:
            raise QpcellsError(
                "The project does not store its size. Open it in QuPath once, and save."
            )
        size, index, annotations = (
            choose_pixel_size(image, image.description, given)[0],
            data.index,
            data.annotations,
        )
        traits = np.concatenate(
            [np.stack([cells.measurement(n) for n in _TRAITS], 1) for cells in data.batches()]
        )
    confidence, score, *looks = traits.T
    doubt = np.nan_to_num(1 - confidence) + 0.5 * (score < _WEAK_DETECTION)
    if not doubt.any():
        log.warning(
            "%s: Its cells have no confidence, so none count as uncertain. `qpcells classify` "
            "gives them one.",
            project.label(image),
        )
    roles, locator = [role_of(a, size) for a in annotations], Locator(index)
    analysed = [
        a
        for a, role in zip(annotations, roles, strict=True)
        if role is Role.REGION and len(locator.inside(a))
    ]
    taken = [
        a
        for a, role in zip(annotations, roles, strict=True)
        if role in (Role.EXCLUDED, Role.FIELD, Role.TRAINING) or is_reviewed(a)
    ]
    groups = []
    for plane, area in (
        Scope(analysed, taken, [], [])
        .areas(image.description.width, image.description.height)
        .items()
    ):
        rows = locator.inside(Annotation(area, plane=plane))
        rows = rows[index.kinds[rows] != TILE]
        values = np.nan_to_num([doubt, *looks])[:, rows]
        groups.append(
            Candidates.of(
                image.id, area, plane, np.round(size_um / np.array(size)), index.take(rows), values
            )
        )
    return groups
