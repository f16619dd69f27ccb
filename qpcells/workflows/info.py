"""`qpcells info`."""

from dataclasses import dataclass
from pathlib import Path

from qpcells.core.images import ImageEntry
from qpcells.projects.project import PathLike, Project
from qpcells.projects.summary import KIND_LABELS, kind_counts, summarised_counts
from qpcells.workflows.common import Failures


@dataclass(frozen=True)
class ImageInfo:
    id: int
    name: str
    pixel_size_um: float | None
    objects: dict[str, int] | None
    """Counts by type; None if the data file cannot be read."""
    width_px: int | None
    height_px: int | None
    metadata: dict[str, str]


@dataclass(frozen=True)
class ProjectInfo:
    path: Path
    images: list[ImageInfo]


def info(project: PathLike) -> ProjectInfo:
    """List a project's images and count their objects. This needs no slides and no Java."""
    opened, failures, images = Project(project), Failures(), []
    for image in opened.images:
        objects, stored = None, image.description
        with failures.of(image.name):
            objects = _counts(opened, image)
        images.append(
            ImageInfo(
                id=image.id,
                name=image.name,
                pixel_size_um=stored.pixel_size.mean_um if stored and stored.pixel_size else None,
                objects=objects,
                width_px=stored.width if stored else None,
                height_px=stored.height if stored else None,
                metadata=dict(image.metadata),
            )
        )
    return failures.checked(ProjectInfo(opened.path, images))


def _counts(project: Project, image: ImageEntry) -> dict[str, int]:
    if (saved := project.saved_path(image)) is None:
        return dict.fromkeys(KIND_LABELS, 0)
    if counts := summarised_counts(saved):
        return counts
    with project.read(image) as data:
        return kind_counts(data)
