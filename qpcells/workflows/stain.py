"""`qpcells stain`."""

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, explained_write, replacing, scratch_file
from qpcells.core.images import ImageEntry, ImageType, PixelSize
from qpcells.core.threads import in_order, usable_cores
from qpcells.inference.choosing import Request, choose_pixel_size, choose_type
from qpcells.inference.looks import Read, Rendered, Translation
from qpcells.projects import qpproj
from qpcells.projects.backends import BackendChoice
from qpcells.projects.builtin import BuiltinBackend
from qpcells.projects.edit import Edit
from qpcells.projects.project import PathLike, Project, project_file
from qpcells.projects.record import current_record
from qpcells.projects.saving import Change, require_writable
from qpcells.slides.overview import Looks
from qpcells.slides.slide import Scale, Slide
from qpcells.slides.writing import blocks, write_ome_tiff
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.new import new
from qpcells.workflows.opening import open_image

LOOK_KEY = "virtual stain"
"""The metadata that says how an image was made. It is written last, so it marks one as done."""


@dataclass(frozen=True)
class StainedImage:
    name: str
    file: Path
    look: str
    cells: int | None
    """None if an earlier run had made it, and it was left as it is."""


@dataclass
class StainResult:
    project: Path
    images: list[StainedImage] = field(default_factory=list)


def stain(
    project: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    nuclear: str | None = None,
    eosin: str | Iterable[str] | None = None,
    images: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
    device: str = "auto",
    progress: Callable[[float], None] = lambda _: None,
) -> StainResult:
    """Make a project of virtual H&E slides, with the same annotations, cells and classes.

    Each slide keeps its size, so all coordinates stay as they are. A second run adds only what
    is missing. `progress` gets the share that is done.
    """
    source, target, failures = Project(project), project_file(out), Failures()
    if target.parent.resolve() == source.folder.resolve():
        raise QpcellsError(f"{target.parent} is the project's own folder. Give --out a new one.")
    require_writable(target)
    given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
    translation, threads = Translation(Path(model)) if model else None, nullcontext
    if translation:
        from qpcells.inference.detector import one_thread_each as threads  # type: ignore[assignment]
        from qpcells.models.devices import choose_device

        chosen_device = choose_device(device)
    chosen, finder, result = (
        source.select(listed(images)),
        source.finder(listed(slides)),
        StainResult(target),
    )
    there = (
        {i.name: i.metadata.get(LOOK_KEY) for i in Project(target).images} if exists(target) else {}
    )

    def advanced(number: int, share: float) -> None:
        progress((number + share) / len(chosen))

    with BackendChoice("auto", log.warning) as choice, threads():
        for number, image in enumerate(chosen):
            file = target.parent / "slides" / _file_name(source, image)
            with failures.of(source.label(image)), open_image(image, finder, choice) as slide:
                slide.use_pixel_size(choose_pixel_size(image, slide.description, given)[0])
                if translation:
                    read = translation.of(slide, image.metadata, chosen_device)
                    own = translation.model_for(image.metadata)
                    look = (
                        f"translated by {own.card.name}"
                        if own
                        else "normalised after Macenko et al."
                    )
                else:
                    rendered = Rendered(_fluorescent(source, image, slide), nuclear, listed(eosin))
                    read, look = rendered.read, rendered.about
                if (earlier := there.get(file.name)) not in (None, look):
                    raise QpcellsError(
                        f"{target} has it already, {earlier}. Give --out a new project."
                    )
                cells = None
                if earlier is None:
                    _write_slide(file, slide, read, look, partial(advanced, number))
                    if file.name not in there:
                        new(target, file, type="he")
                    cells = _carry_over(source, image, Project(target), file.name, look)
                result.images.append(StainedImage(source.label(image), file, look, cells))
    return failures.checked(result)


def _file_name(project: Project, image: ImageEntry) -> str:
    stem = re.sub(r"(\.ome)?\.\w{3,6}$", "", image.name, flags=re.IGNORECASE)
    safe = re.sub(r"[^\w .()+-]", "_", stem).strip(" .")[:120]
    unique = safe == stem and [i.id for i in project.named(stem, by_id=False)] == [image.id]
    return f"{safe}.ome.tif" if unique else f"{safe} {image.id}.ome.tif"


def _fluorescent(project: Project, image: ImageEntry, slide: Slide) -> Slide:
    with project.read(image) as data:
        image_type, _ = choose_type(Request(), data, slide.description, Looks(slide))
    if slide.description.is_colour and image_type is not ImageType.FLUORESCENCE:
        raise QpcellsError(
            "It is not fluorescence. To give it another look, pass --model with a CycleGAN or "
            "macenko."
        )
    return slide


def _write_slide(
    file: Path, slide: Slide, read: Read, look: str, progress: Callable[[float], None]
) -> None:
    seen = slide.description
    assert seen.pixel_size
    if seen.size_z * seen.size_t > 1:
        raise QpcellsError(
            "It is a stack, and only one plane can be stained. Save one plane by itself."
        )
    boxes = blocks(seen.width, seen.height)

    def picture(number: int) -> Any:
        rgb = read(Scale((1.0, 1.0), 0), seen.default_plane, *boxes[number])
        progress((number + 1) / len(boxes))
        return rgb

    with replacing(file) as unfinished, explained_write(file), scratch_file(file.parent) as scratch:
        pictures = in_order(picture, range(len(boxes)), usable_cores())
        write_ome_tiff(
            unfinished,
            pictures,
            seen.width,
            seen.height,
            seen.pixel_size,
            f"Virtual H&E, {look}",
            scratch,
        )


def _carry_over(source: Project, image: ImageEntry, target: Project, name: str, look: str) -> int:
    entry, change = (
        next(i for i in target.images if i.name == name),
        Change(target, "stain", BuiltinBackend()),
    )

    def copy(edit: Edit) -> int:
        data = edit.resources.enter_context(source.read(image))
        if not (edit.data.drawn or edit.data.detections):  # else an interrupted run got this far
            for annotation in data.annotations:
                edit.add_annotation(replace(annotation, is_core=False))
            edit.copy_cells(data, data.index.kinds >= 0, data.parents())
            edit.record = current_record(source, image, data.index)
        return len(data.index)

    def described() -> tuple[bytes, dict[str, Any]]:
        document = qpproj.read_json(target.path)
        own = next(e for e in document["images"] if e["entryID"] == entry.id)
        values = {**image.metadata, LOOK_KEY: look}
        own["metadata"] = {**(own.get("metadata") or {}), **values}
        return qpproj.json_bytes(document), {
            "metadata": [[entry.id, k, None, v] for k, v in values.items()]
        }

    cells = change.edit_image(entry, copy, source.classes())
    change.add_classes(source.classes())
    change.edit_file(target.path, described)
    return cells
