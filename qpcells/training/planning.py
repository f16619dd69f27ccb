"""Look at the data, decide how to train, and say what is wrong before any time is spent."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageType
from qpcells.datasets.labelled import VALIDATION, LabelledImage
from qpcells.datasets.vocabulary import Meanings, own_classes
from qpcells.markers.ihc import Marker, marker_of
from qpcells.slides.overview import Overview
from qpcells.training.splits import validation_patients

TINY_CLASS = 30
MAX_CLASSES = 100
_MIXED_SCALES = 1.2
_JUDGED_IMAGES = 12


@dataclass(frozen=True)
class Surveyed:
    """An image, and what its labels hold."""

    image: LabelledImage
    source: str
    labels: Counter[str]
    outlined: int
    complete: bool
    """Whether it has an area in which every nucleus is labelled."""
    counted: int = 0
    """Cells whose number is known, but not their places. They are labels of unknown class."""

    @classmethod
    def of(cls, image: LabelledImage, source: str) -> Surveyed:
        labels = image.labels()
        return cls(
            image,
            source,
            Counter([""] * labels.count if labels.count else labels.names),
            labels.outlined,
            labels.known is None or bool(labels.known.any()),
            labels.count or 0,
        )


@dataclass(frozen=True)
class Split:
    training: list[Surveyed]
    validation: list[Surveyed]
    test: list[Surveyed] = field(default_factory=list)
    """A fold's own patients; never the datasets' test splits."""


def total(images: Sequence[Surveyed]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for surveyed in images:
        counts.update(surveyed.labels)
    return counts


def patients_of(images: Sequence[Surveyed]) -> list[str]:
    return sorted({surveyed.image.patient for surveyed in images})


def choose_classes(
    images: Sequence[Surveyed], class_map: Meanings | None
) -> tuple[list[str], Meanings]:
    """Return the model's classes, commonest first, and those that each label allows."""
    counts = total(images)
    meanings = (
        own_classes(counts)
        if class_map is None
        else {label: m for label in counts if (m := class_map.get(label.casefold()))}
    )
    classes = list(
        dict.fromkeys(name for label, _ in counts.most_common() for name in meanings.get(label, ()))
    )
    if len(classes) > MAX_CLASSES:
        raise QpcellsError(
            f"The labels have {len(classes)} classes, and the limit is {MAX_CLASSES}. Merge some "
            "with --class-map."
        )
    return classes, meanings


def _judged(image: LabelledImage) -> ImageType | None:
    """Fluorescence arrives as a grey picture, and DAB often goes by its marker's name."""
    rgb = image.rgb()
    if (rgb == rgb[..., :1]).all():
        return ImageType.FLUORESCENCE
    judged = Overview(rgb, (1, 1), image.pixel_size_um).judge_type()
    if judged is ImageType.FLUORESCENCE:
        raise QpcellsError(f"{image.id} is fluorescence in colour. Save its nuclear channel alone.")
    return judged or (ImageType.IHC if marker_in(image) else None)


def marker_in(image: LabelledImage) -> Marker | None:
    return marker_of(None, image.metadata, image.metadata.get("image", ""))


def choose_stain(sources: Mapping[str, Sequence[Surveyed]], given: ImageType | None) -> ImageType:
    """Take each image's stated stain; judge a source that states none by its colours."""
    seen: dict[ImageType, str] = {}
    for source, images in {} if given else sources.items():
        stated = {s.image.metadata.get("stain", "").lower().replace("&", "") for s in images}
        if not (stains := [stain for stain in ImageType if stain in stated]):
            sample = images[:: max(len(images) // _JUDGED_IMAGES, 1)]
            votes = Counter(_judged(surveyed.image) for surveyed in sample)
            stains = [stain for stain, count in votes.items() if stain and count > len(sample) / 3]
        seen |= dict.fromkeys(stains, source)
    if len(seen) > 1:
        found = " and ".join(f"{stain.label} in {source}" for stain, source in seen.items())
        raise QpcellsError(
            f"The stains are mixed: {found}. Train a model for each, or pass --type to train one "
            "on all."
        )
    if not (stain := given or next(iter(seen), None)):
        raise QpcellsError(
            "The colours do not show whether these images are H&E or IHC. Pass --type he or ihc."
        )
    return stain


def choose_split(images: Sequence[Surveyed]) -> tuple[Split, str]:
    """Return the split, and how it was made."""
    marked = [s for s in images if s.image.split == VALIDATION]
    if marked and len(marked) < len(images):
        return Split(
            [s for s in images if s.image.split != VALIDATION], marked
        ), "as the data marks it"
    # Lone labels cannot show false detections, so they validate only if there is nothing else.
    pool = [s for s in images if s.complete and s.labels] or list(images)
    by_patient = len(patients_of(pool)) > 1
    if len(pool) < 2:
        raise QpcellsError(
            "All the labels are in one field, so none are left to validate on. Label a second "
            "region."
        )
    groups: dict[str, Counter[str]] = defaultdict(Counter)

    def group(surveyed: Surveyed) -> str:
        return surveyed.image.patient if by_patient else f"{surveyed.source} {surveyed.image.id}"

    for surveyed in pool:
        groups[group(surveyed)].update(surveyed.labels)
    chosen = validation_patients(groups)
    sides = ([s for s in images if (group(s) in chosen) == held_out] for held_out in (False, True))
    return Split(next(sides), next(sides)), "by patient" if by_patient else "by field"


def warnings_about(split: Split, classes: Sequence[str], meanings: Meanings) -> list[str]:
    warnings, images = [], [*split.training, *split.validation]
    if len(patients := patients_of(images)) == 1:
        warnings.append(
            f"All labels come from one patient, '{patients[0]}', so validation will flatter the "
            "model. "
            "Label other slides, or set their patients with `qpcells metadata`."
        )
    elif shared := set(patients_of(split.training)) & set(patients_of(split.validation)):
        warnings.append(
            f"{len(shared)} patient(s) are in both training and validation, so validation will "
            "flatter the model."
        )
    training, validation = (total(side) for side in (split.training, split.validation))
    for name in classes if meanings else ():
        trained, validated = (
            sum(n for label, n in side.items() if tuple(meanings.get(label, ())) == (name,))
            for side in (training, validation)
        )
        if not trained:
            warnings.append(
                f"'{name}' has no training labels, so it cannot be learned. Label it in more "
                "patients."
            )
        elif not validated:
            warnings.append(
                f"'{name}' has {trained:,} labels, all on the training side, so it cannot be "
                "validated."
            )
        elif trained < TINY_CLASS:
            warnings.append(
                f"'{name}' has only {trained} training labels. Expect it to be poor below "
                f"{TINY_CLASS}."
            )
    sizes = [surveyed.image.pixel_size_um for surveyed in images]
    if max(sizes) > _MIXED_SCALES * min(sizes):
        warnings.append(
            f"Pixel sizes range from {min(sizes):.3g} to {max(sizes):.3g} µm. All are resampled "
            "to one; check that they are right."
        )
    if not any(surveyed.complete for surveyed in split.training):
        warnings.append(
            "No region has every cell labelled, so only classes are learned and detection stays "
            "as it is."
        )
    return warnings
