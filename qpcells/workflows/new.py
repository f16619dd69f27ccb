"""`qpcells new`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qpcells.core.classes import DEFAULT_CLASSES
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, write_whole
from qpcells.core.images import ImageEntry, ImageType, PixelSize, Scene
from qpcells.projects import qpproj
from qpcells.projects.builtin import BuiltinBackend
from qpcells.projects.edit import Edit
from qpcells.projects.history import History
from qpcells.projects.locating import uri_parts
from qpcells.projects.project import PathLike, Project, project_file
from qpcells.projects.saving import Change, require_writable
from qpcells.slides.scenes import scenes_of
from qpcells.workflows.common import Failures, listed, log

Slides = dict[Path, list[Scene]]


@dataclass(frozen=True)
class NewResult:
    path: Path
    added: list[ImageEntry]


def new(
    project: PathLike,
    slides: PathLike | Iterable[PathLike],
    *,
    type: str | None = None,
    pixel_size_um: float | None = None,
) -> NewResult:
    """Create a project with these slides, or add them to one.

    `type` is `he`, `ihc` or `fluorescence`. `pixel_size_um` overrides the slides' own.
    """
    path, failures = project_file(project), Failures()
    image_type = ImageType.parse(type) if type else None
    size = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
    described: Slides = {}
    for slide in listed(slides):
        with failures.of():
            file = Path(os.path.abspath(Path(slide).expanduser()))
            described[file] = [_calibrated(scene, size) for scene in scenes_of(file)]
    if not described:
        failures.checked(NewResult(path, []))
        raise QpcellsError("No slide was given. Name at least one after the project.")

    require_writable(path)
    with History(path.parent).locked():
        created = not exists(path)
        if created:
            write_whole(path, qpproj.json_bytes(qpproj.new_document(path)))
    change = Change(Project(path), "new", BuiltinBackend())
    history = change.history
    ids: list[int] = []
    with history.locked():
        change.edit_file(path, lambda: _with_slides(Project(path), described, ids))
        change.add_classes(DEFAULT_CLASSES if created else {})
        added = [image for image in Project(path).images if image.id in ids]

        def set_type(edit: Edit) -> None:
            edit.image_type = image_type

        for image in added if image_type else []:
            change.edit_image(image, set_type)
        # There is nothing to go back to before a project's first slides.
        for step in history.last_change() if created else []:
            history.forget(history.step_folder(step))
    for image in added:
        if not (image.description and image.description.pixel_size):
            log.warning(
                "%s has no believable pixel size. Set it in QuPath's Image tab, or pass "
                "--pixel-size to infer.",
                image.name,
            )
    return failures.checked(NewResult(path, added))


def _calibrated(scene: Scene, given: PixelSize | None) -> Scene:
    own = scene.description.pixel_size
    size = given or (own if own and own.believable else None)
    return replace(scene, description=replace(scene.description, pixel_size=size))


def _with_slides(
    project: Project, slides: Slides, ids: list[int]
) -> tuple[bytes | None, dict[str, Any]]:
    document = project.document
    present = {uri_parts(str(image.builder.get("uri"))) for image in project.images}
    # The folder of a removed image may linger, and must not be taken for a new one's.
    folders = [int(p.name) for p in (project.folder / "data").glob("*") if p.name.isdecimal()]
    last = max(
        [int(document.get("lastID") or 0), *(image.id for image in project.images), *folders]
    )
    ids.clear()
    first_files: dict[str, Path] = {}
    for path, scenes in slides.items():
        if (whole := scenes[0].whole) and first_files.setdefault(whole, path) != path:
            continue
        if uri_parts(path.as_uri()) in present:
            log.warning("%s is in the project already, and was left as it is.", path.name)
            continue
        for scene in scenes:
            ids.append(last := last + 1)
            document["images"] = [*(document.get("images") or []), qpproj.new_image(last, scene)]
            if scene.obstacle:
                log.warning(
                    "qpcells can analyse %s, but QuPath cannot show it, since %s.",
                    scene.name,
                    scene.obstacle,
                )
    return qpproj.json_bytes(document | {"lastID": last}) if ids else None, {"added": ids}
