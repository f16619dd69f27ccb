"""`qpcells transfer`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.registration import LEAST_AGREEMENT, LEAST_NUCLEI, register
from qpcells.core.cells import GATE_RULE, GATE_UNCONFIRMED, TILE, CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.core.tables import column_name
from qpcells.inference.choosing import choose_pixel_size
from qpcells.markers.names import key
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change, require_writable
from qpcells.projects.updating import Update
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.existing import write_update
from qpcells.workflows.opening import open_image

DISTANCE = "Transfer: Distance µm"
_STAIN_ENDING = re.compile(
    r"(?i)([._ -]+(ome|tiff?|qptiff|svs|ndpi|mrxs|scn|png|jpe?g|h&?e|mxif|m?if|cycif|codex))+$"
)


@dataclass(frozen=True)
class Transferred:
    name: str
    source: str
    nuclei: int
    matched: int
    median_um: float
    high_um: float
    """The distance between matched nuclei that 95% stay within."""
    degrees: float
    mirrored: bool
    unconfirmed: bool


@dataclass
class TransferResult:
    images: list[Transferred] = field(default_factory=list)


def transfer(
    source: PathLike,
    target: PathLike,
    *,
    images: str | Iterable[str] | None = None,
    dry_run: bool = False,
    backend: str = "auto",
) -> TransferResult:
    """Give the nuclei of restained sections in `target` the classes that they have in `source`.

    Images pair up by their `section` metadata, else by name. Both projects need their cells.
    """
    labelled, restained, failures, result = (
        Project(source),
        Project(target),
        Failures(),
        TransferResult(),
    )
    if labelled.path.resolve() == restained.path.resolve():
        raise QpcellsError(
            "The two projects are the same. Put the restained slides in one of their own."
        )
    if not dry_run:
        require_writable(restained.path)
    partners: dict[str, list[ImageEntry]] = {}
    for image in labelled.images:
        partners.setdefault(_section(image), []).append(image)
    with BackendChoice(backend, log.warning) as choice:
        change, colours = Change(restained, "transfer", choice.backend), labelled.classes()
        for image in restained.select(listed(images)):
            with failures.of(restained.label(image)):
                if len(found := partners.get(_section(image), [])) != 1:
                    raise QpcellsError(
                        f"{len(found)} images of {labelled.path} are named like it. Give each "
                        "pair the same `section` with `qpcells metadata`."
                    )
                moving, fixed = (
                    _Nuclei.of(labelled, found[0], choice),
                    _Nuclei.of(restained, image, choice),
                )
                update, done = _carried(moving, fixed)
                if not dry_run:
                    change.edit_image(
                        image, partial(write_update, restained, image, update), colours
                    )
                    change.add_classes(
                        {n: c for n, c in colours.items() if n in update.cells.class_names}
                    )
                result.images.append(done)
    return failures.checked(result)


def _section(image: ImageEntry) -> str:
    stated = {column_name(name): value for name, value in image.metadata.items()}.get("section")
    return key(stated or _STAIN_ENDING.sub("", image.name))


@dataclass(frozen=True)
class _Nuclei:
    label: str
    index: CellIndex
    xy_um: NDArray[np.float64]
    gating: dict[str, NDArray[np.float32]]

    @classmethod
    def of(cls, project: Project, image: ImageEntry, choice: BackendChoice) -> _Nuclei:
        if not ((seen := image.description) and seen.pixel_size):
            with open_image(image, project.finder(), choice) as slide:
                seen = slide.description
        size, parts = choose_pixel_size(image, seen, None)[0], [np.empty((0, 4))]
        with project.read(image) as data:
            index = data.index
            for cells in data.batches():
                centres = cells.nuclei.centroids()
                xy = np.where(np.isnan(centres), cells.index.xy_px, centres) * size
                parts.append(
                    np.column_stack([xy, *map(cells.measurement, (GATE_RULE, GATE_UNCONFIRMED))])
                )
        table = np.concatenate(parts)
        usable = (index.kinds != TILE) & np.isfinite(table[:, 0])
        if np.count_nonzero(usable) < LEAST_NUCLEI:
            raise QpcellsError(
                f"{project.label(image)} in {project.path} has under {LEAST_NUCLEI} cells to "
                "line up by. Run `qpcells infer` on it."
            )
        gating = dict(
            zip((GATE_RULE, GATE_UNCONFIRMED), table[usable, 2:].T.astype(np.float32), strict=True)
        )
        return cls(project.label(image), index.take(usable), table[usable, :2], gating)


def _carried(moving: _Nuclei, fixed: _Nuclei) -> tuple[Update, Transferred]:
    """A nucleus with no partner loses its class: a model's guess must not pass for a label."""
    if not any(moving.index.class_counts()):
        raise QpcellsError(
            f"No cell of {moving.label} has a class to carry over. Run `qpcells gate` on it."
        )
    found = register(moving.xy_um, fixed.xy_um)
    if found.agreement < LEAST_AGREEMENT or not len(found.pairs):
        raise QpcellsError(
            f"Its nuclei do not line up with those of {moving.label}: {found.agreement:.0%} pair "
            "up "
            f"beyond chance, and one section gives over {LEAST_AGREEMENT:.0%}. Check both pixel "
            "sizes. For neighbouring sections, use `qpcells stain`."
        )
    (own, theirs), count = found.pairs.T, len(fixed.index)
    names, classes = (
        tuple(dict.fromkeys(("", *moving.index.class_names))),
        np.zeros(count, np.int32),
    )
    classes[theirs] = moving.index.classes_among(names)[own]
    apart = np.hypot(*(found.moved[own] - fixed.xy_um[theirs]).T)
    measurements = {name: np.full(count, np.nan, np.float32) for name in (DISTANCE, GATE_RULE)}
    measurements[DISTANCE][theirs], measurements[GATE_RULE][theirs] = (
        apart,
        moving.gating[GATE_RULE][own],
    )
    # Having this measurement at all is what makes a cell a label.
    unconfirmed = bool((moving.gating[GATE_UNCONFIRMED] > 0).any())
    if not np.isnan(moving.gating[GATE_UNCONFIRMED]).all():
        measurements[GATE_UNCONFIRMED] = np.full(count, unconfirmed, np.float32)
    median, high = np.quantile(apart, (0.5, 0.95)).tolist()
    return (
        Update(
            replace(fixed.index, class_index=classes, class_names=names),
            measurements,
            reclassify=True,
            step=("transfer", {"classes": names[1:], "unconfirmed": unconfirmed}),
        ),
        Transferred(
            fixed.label,
            moving.label,
            count,
            len(own),
            median,
            high,
            found.degrees,
            found.mirrored,
            unconfirmed,
        ),
    )
