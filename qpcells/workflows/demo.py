"""`qpcells demo`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from qpcells.core.errors import PartlyFailedError, QpcellsError
from qpcells.core.files import exists, replacing
from qpcells.core.objects import Plane
from qpcells.projects.project import PathLike, Project, project_file
from qpcells.reports.overlay import write_overlay
from qpcells.slides.opening import open_slide
from qpcells.slides.synthetic import render_section, write_pyramid
from qpcells.workflows.infer import InferResult, Progress, infer
from qpcells.workflows.new import new

SLIDE_NAME = "synthetic-he.tif"
SIZE_PX, _PIXEL_UM = (2000, 1500), 0.5


class _Sample(NamedTuple):
    write: Callable[[Path], None]
    type: str
    overlay: str
    box: tuple[int, int, int, int]
    title: str


def _write_he(path: Path) -> None:
    write_pyramid(path, render_section(*SIZE_PX)[0], _PIXEL_UM)


def _write_ihc(path: Path) -> None:
    from skimage.data import immunohistochemistry  # it comes in the package, with no download

    Image.fromarray(immunohistochemistry()).save(path, "PNG")


_SAMPLES = {
    SLIDE_NAME: _Sample(
        _write_he, "he", "overlay.png", (560, 440, 640, 440), "Synthetic H&E slide"
    ),
    "scikit-image-ihc.png": _Sample(
        _write_ihc,
        "ihc",
        "overlay-ihc.png",
        (0, 0, 512, 512),
        "Real IHC of colon, from scikit-image",
    ),
}


@dataclass(frozen=True)
class DemoResult:
    project: Path
    overlay: Path
    ihc_overlay: Path
    inference: InferResult


def demo(folder: PathLike = "qpcells-demo", *, progress: Progress | None = None) -> DemoResult:
    """Make a project of a synthetic H&E slide and a real IHC picture, and draw the cells found."""
    path = project_file(folder)
    present = {image.name for image in Project(path).images} if exists(path) else set()
    if exists(path) and not (present and present <= set(_SAMPLES)):
        raise QpcellsError(
            f"{path} is a project of yours, not the demo's. Give the demo a folder of its own."
        )
    for name, sample in _SAMPLES.items():
        if name not in present:
            with replacing(path.parent / name) as partial:
                sample.write(partial)
            new(path, path.parent / name, type=sample.type, pixel_size_um=_PIXEL_UM)
    try:
        # The IHC picture's marker, FHL2, lies in the cytoplasm.
        result = infer(path, marker="FHL2", compartment="cytoplasm", progress=progress)
    except PartlyFailedError as error:
        raise QpcellsError(f"The demo stopped: {error}") from error

    project = Project(path)
    for image in project.images:
        sample = _SAMPLES[image.name]
        with open_slide(image, project.finder().find) as slide, project.read(image) as data:
            rgb = slide.read(slide.scale(_PIXEL_UM), Plane(), *sample.box)
            title = f"{sample.title}, with the cells that qpcells found"
            write_overlay(
                path.parent / sample.overlay,
                rgb,
                sample.box[:2],
                data.batches(),
                project.classes(),
                title,
            )
    overlay, ihc_overlay = (path.parent / sample.overlay for sample in _SAMPLES.values())
    return DemoResult(path, overlay, ihc_overlay, result)
