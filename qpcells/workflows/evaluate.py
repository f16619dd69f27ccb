"""`qpcells evaluate`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import orjson

from qpcells.core.errors import QpcellsError
from qpcells.core.files import write_whole
from qpcells.core.tables import column_name
from qpcells.datasets.labelled import (
    ORIGIN_KEY,
    REGION_KEY,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    LabelledImage,
    Labels,
)
from qpcells.datasets.vocabulary import among, meanings_of, read_class_map
from qpcells.evaluation.scoring import Counts, Groups, Objects, count_region
from qpcells.evaluation.summary import Figures, Region, compare_strata, summarise
from qpcells.inference.looks import Translation
from qpcells.models.store import NUCLEI, open_model, pairing_radius_um
from qpcells.projects.project import PathLike, Project
from qpcells.reports.pages import write_evaluation
from qpcells.workflows.common import listed, log
from qpcells.workflows.predictions import ModelPredictions, StoredPredictions
from qpcells.workflows.sources import NO_LABELS, ProjectLabels, is_project, labelled_images

FORMAT_VERSION = 1
_USUAL_STRATA = (
    "site",
    "organ",
    "laboratory",
    "stain",
    "stain (image)",
    "marker",
    "kind",
    "artefact",
)


class Predictions(Protocol):
    name: str
    classes: list[str]
    threshold: float
    at_labels: bool
    """Whether it only classifies the labelled nuclei, so that detection is not scored."""

    def of(self, image: LabelledImage, labels: Labels, outlines: bool) -> Objects: ...


@dataclass(frozen=True)
class EvaluateResult:
    figures: Figures
    """What `evaluation.json` holds, with NaN where that has null."""
    page: Path | None
    json: Path | None


def evaluate(
    source: PathLike,
    *,
    model: PathLike | Iterable[PathLike] | None = None,
    classifier: PathLike | Iterable[PathLike] | None = None,
    translate: PathLike | None = None,
    patients: str | Iterable[str] | None = None,
    leave_out: str | Iterable[str] | None = None,
    out: PathLike | None = None,
    split: str | None = None,
    by: str | Iterable[str] | None = None,
    class_map: PathLike | None = None,
    radius_um: float | None = None,
    at_labels: bool = False,
    balanced: bool = False,
    really: Mapping[str, int] | None = None,
    pixel_size_um: float | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    device: str = "auto",
) -> EvaluateResult:
    """Score models, or with none a project's own detections, against the labels in `source`.

    With `out`, a page and JSON are written into that folder. The rest is as in the command.
    """
    path, models = Path(source).expanduser(), [open_model(name) for name in listed(model)]
    if radius_um is None:
        radius_um = max(map(pairing_radius_um, [NUCLEI, *(m.card.finds for m in models)]))
    if not 0 < radius_um <= 50:
        raise QpcellsError(
            f"--radius {radius_um:g} is not between 0 and 50 µm. The usual one is 3 or 4."
        )
    if not (models or is_project(path)):
        raise QpcellsError(
            f"{path} is not a project, so it has no detections to score. Pass --model."
        )
    second = [name and open_model(name) for name in listed(classifier) or [None] * len(models)]
    if len(second) != len(models) or (translate and not models):
        raise QpcellsError(
            "--classifier and --translate go with --model: give one classifier for each."
        )
    translation = Translation(Path(translate)) if translate else None
    with ExitStack() as resources:
        predictions: list[Predictions] = []
        if models:
            images = labelled_images(path, resources, listed(slides), pixel_size_um)
        else:
            stored = StoredPredictions(
                ProjectLabels(Project(path), resources, listed(slides), pixel_size_um)
            )
            predictions, images = [stored], stored.images
        if patients:
            split, images = "held-out", _of_patients(images, listed(patients), path)
        else:
            split, images = _choose_split(images, split, path)
        images = [
            image.without(among(listed(leave_out))) if leave_out else image for image in images
        ]
        counts = Counter(name for image in images for name in image.labels().names)
        predictions += [
            ModelPredictions(m, device, at_labels, balanced, counts, c, translation)
            for m, c in zip(models, second, strict=True)
        ]
        keys = _strata_keys(images, listed(by))
        summaries = []
        for predicted in predictions:
            groups = _groups(predicted, counts, class_map)
            if unknown := set(really or ()) - set(predicted.classes):
                raise QpcellsError(
                    f"{predicted.name} has no class '{min(unknown)}' for --really. Use one of: "
                    f"{', '.join(predicted.classes)}."
                )
            regions = list(_regions(images, predicted, groups, radius_um))
            about = {
                "name": predicted.name,
                "at_labels": predicted.at_labels,
                "labels_mean": {label: groups.names[at] for label, at in groups.of_label.items()},
            }
            summaries.append(
                about | summarise(regions, groups, keys, really or {}, predicted.at_labels)
            )
    figures: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "source": path.absolute().name,
        "split": split,
        "radius_um": radius_um,
        "translation": translation.name if translation else None,
        "labels": dict(counts),
        "labelled_by": sorted({o for image in images if (o := image.metadata.get(ORIGIN_KEY))}),
        "counted": sum(image.labels().count or 0 for image in images),
        "models": summaries,
        "friedman": compare_strata(summaries),
    }
    if out is None:
        return EvaluateResult(figures, None, None)
    page, json = Path(out) / "evaluation.html", Path(out) / "evaluation.json"
    write_whole(
        json, orjson.dumps(figures, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)
    )
    write_evaluation(page, figures)
    return EvaluateResult(figures, page, json)


def _of_patients(
    images: Sequence[LabelledImage], patients: Sequence[str], path: Path
) -> list[LabelledImage]:
    if missing := set(patients) - {image.patient for image in images}:
        raise QpcellsError(f"{path} has no labels of the patient '{min(missing)}'. Check the name.")
    return [image for image in images if image.patient in patients]


def _choose_split(
    images: Sequence[LabelledImage], split: str | None, path: Path
) -> tuple[str, list[LabelledImage]]:
    """Take one split, so that fields chosen to teach never mix with those drawn to measure."""
    present = [
        name for name in (TEST, VALIDATION, TRAIN) if any(image.split == name for image in images)
    ]
    if not present:
        raise QpcellsError(f"{path} {NO_LABELS}")
    if split and split.lower() not in present:
        known = "" if split.lower() in SPLITS else f" There is no split '{split}'."
        raise QpcellsError(
            f"{path} has labels only in: {', '.join(present)}.{known} Pass one of those to --split."
        )
    chosen = split.lower() if split else present[0]
    if chosen == TRAIN and not split:
        log.warning(
            "There is no test split, so these are training labels: a model that learned from "
            "them will look too good."
        )
    return chosen, [image for image in images if image.split == chosen]


def _strata_keys(images: Sequence[LabelledImage], wanted: Sequence[str]) -> list[str]:
    present = {key for image in images for key in image.metadata}
    if unknown := [key for key in wanted if column_name(key) not in present | {"patient"}]:
        raise QpcellsError(
            f"No image has the metadata '{unknown[0]}'. Use one of: "
            f"{', '.join(sorted(present | {'patient'}))}."
        )
    varying = [
        key for key in _USUAL_STRATA if len({image.metadata.get(key) for image in images}) > 1
    ]
    return [column_name(key) for key in wanted] or varying


def _groups(predicted: Predictions, counts: Counter[str], class_map: PathLike | None) -> Groups:
    meanings = meanings_of(counts, predicted.classes)
    if class_map:
        given = read_class_map(Path(class_map), predicted.classes)
        meanings |= {
            label: given[label.casefold()] for label in counts if label.casefold() in given
        }
    if strangers := [label for label in counts if label and not meanings.get(label)]:
        log.warning(
            "%s has no class for %s, so those count only for detection. --class-map can give "
            "them one.",
            predicted.name,
            ", ".join(f"'{s}'" for s in strangers),
        )
    return Groups.of(predicted.classes, meanings)


def _regions(
    images: Sequence[LabelledImage], predicted: Predictions, groups: Groups, radius_um: float
) -> Iterator[Region]:
    """Yield each drawn region whole, though it was scored in fields."""
    together: dict[object, list[LabelledImage]] = defaultdict(list)
    for number, image in enumerate(images):
        together[image.metadata.get(REGION_KEY) or number].append(image)
    for first, *others in together.values():
        scored = [_scored(image, predicted, groups, radius_um) for image in (first, *others)]
        yield Region(
            first.id,
            first.patient,
            {**first.metadata, "patient": first.patient},
            sum(area for area, _ in scored),
            Counts.sum([counts for _, counts in scored]),
        )


def _scored(
    image: LabelledImage, predicted: Predictions, groups: Groups, radius_um: float
) -> tuple[float, Counts]:
    """Return a field's fully labelled area in mm², and its counts."""
    labels, size = image.labels(), image.pixel_size_um
    instances = labels.instances if labels.outlined == len(labels.names) else None
    found = predicted.of(image, labels, outlines=instances is not None)
    pixels = image.rgb()[..., 0].size if labels.known is None else np.count_nonzero(labels.known)
    if labels.count is None:
        true = Objects(
            labels.xy_px * size,
            groups.labelled(labels.names),
            labels.is_known(labels.xy_px),
            instances,
        )
        counts = count_region(true, found, groups, radius_um, predicted.threshold, froc=True)
    else:
        counts = Counts.of_count(labels.count, found, groups, predicted.threshold)
    return float(pixels * size**2 / 1e6), counts
