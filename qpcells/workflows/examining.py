"""The part of `doctor` that looks at a project, by the same checks that `infer` makes."""

import shutil
from collections.abc import Iterator, Sequence

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry, ImageType
from qpcells.inference.choosing import Request, choose_model, choose_pixel_size, choose_type
from qpcells.markers.ihc import marker_of
from qpcells.markers.names import nuclear_channels
from qpcells.projects.backends import BackendChoice
from qpcells.projects.locating import SlideFinder
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.saving import require_writable
from qpcells.slides.overview import Looks
from qpcells.workflows.opening import open_image

_LOW_DISK_BYTES = 1e9

Verdict = tuple[str, bool, str]
"""The subject, whether it is in order, and what was found."""


def examine(project: Project, slides: Sequence[PathLike]) -> Iterator[Verdict]:
    try:
        require_writable(project.path)
        project.classes()
        if (free := shutil.disk_usage(project.folder).free) < _LOW_DISK_BYTES:
            raise QpcellsError(
                f"Its disk has only {free / 1e6:.0f} MB free. Make room: a million cells need "
                "about 2 GB."
            )
        yield (
            "Project",
            True,
            f"{project.path}; {len(project.images)} image(s); {free / 1e9:.0f} GB free",
        )
    except QpcellsError as error:
        yield "Project", False, str(error)
    finder = project.finder(slides)
    with BackendChoice("auto", lambda _: None) as choice:
        for image in project.images:
            yield from _examine_image(project, image, finder, choice)


def _examine_image(
    project: Project, image: ImageEntry, finder: SlideFinder, choice: BackendChoice
) -> Iterator[Verdict]:
    label, request, found = project.label(image), Request(), []
    try:
        require_writable(project.data_path(image))
        with project.read(image) as data:
            _ = data.annotations, data.index, data.stains
    except QpcellsError as error:
        data = DataFile.empty(image.builder, project.data_path(image))
        yield label, False, str(error)
    try:
        with open_image(image, finder, choice) as slide:
            seen, looks = slide.description, Looks(slide)
            found += [slide.source, f"{seen.width} x {seen.height} px"]
            size, source = choose_pixel_size(image, seen, None)
            found.append(f"{size.mean_um:.4g} µm/px from {source}")
            marker = marker_of(None, image.metadata, image.name)
            image_type, source = choose_type(request, data, seen, looks, marker)
            model = choose_model(request, image_type, source, seen, looks, marker)
            if image_type is ImageType.FLUORESCENCE:
                found.append(f"nuclei in {seen.channels[nuclear_channels(None, seen.channels)[0]]}")
            assert image_type
        yield label, True, "; ".join([*found, f"{image_type.label} from {source}", model.card.name])
    except QpcellsError as error:
        yield label, False, f"{'; '.join(found)}. {error}" if found else str(error)
