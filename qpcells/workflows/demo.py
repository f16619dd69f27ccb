"""`qpcells demo`."""

from dataclasses import dataclass
from pathlib import Path

from qpcells.core.errors import PartlyFailedError, QpcellsError
from qpcells.core.files import replacing
from qpcells.core.objects import Plane
from qpcells.projects.project import PathLike, Project, project_file
from qpcells.reports.overlay import write_overlay
from qpcells.slides.opening import open_slide
from qpcells.slides.synthetic import render_section, write_pyramid
from qpcells.workflows.infer import InferResult, Progress, infer
from qpcells.workflows.new import new

SLIDE_NAME = "synthetic-he.tif"
SIZE_PX, _PIXEL_UM = (2000, 1500), 0.5
_OVERLAY_BOX = (560, 440, 640, 440)


@dataclass(frozen=True)
class DemoResult:
    project: Path
    overlay: Path
    inference: InferResult


def demo(folder: PathLike = "qpcells-demo", *, progress: Progress | None = None) -> DemoResult:
    """Render a synthetic H&E slide, make a project of it, find its cells, and draw them."""
    path = project_file(folder)
    slide_path = path.parent / SLIDE_NAME
    if not path.exists():
        with replacing(slide_path) as partial:
            write_pyramid(partial, render_section(*SIZE_PX)[0], _PIXEL_UM)
        new(path, slide_path, type="he")
    project = Project(path)
    if [image.name for image in project.images] != [SLIDE_NAME]:
        raise QpcellsError(
            f"{path} is a project of yours, not the demo's. Give the demo a folder of its own."
        )
    try:
        result, image = infer(path, progress=progress), project.images[0]
    except PartlyFailedError as error:  # its one image is all there is
        raise QpcellsError(f"The demo stopped: {error}") from error

    overlay = path.parent / "overlay.png"
    with open_slide(image, project.finder().find) as slide, project.read(image) as data:
        rgb = slide.read(slide.scale(_PIXEL_UM), Plane(), *_OVERLAY_BOX)
        title = "Synthetic H&E slide, with the cells that qpcells found"
        write_overlay(overlay, rgb, _OVERLAY_BOX[:2], data.batches(), project.classes(), title)
    return DemoResult(path, overlay, result)
