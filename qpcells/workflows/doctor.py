"""`qpcells doctor`."""

import platform
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata

from qpcells import __version__
from qpcells.core.errors import QpcellsError
from qpcells.models.store import list_models
from qpcells.projects.backends import BackendChoice
from qpcells.projects.paquo.session import JvmError, Session
from qpcells.projects.project import PathLike, Project
from qpcells.workflows.common import listed

_READERS = {
    "tiffslide": "tiffslide",
    "tifffile": "tifffile",
    "imagecodecs": "imagecodecs",
    "openslide-python": "openslide",
}
_LOW_DISK_BYTES = 1e9


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str
    """What was found; for a problem, also its fix."""


def doctor(
    project: PathLike | None = None, *, slides: PathLike | Iterable[PathLike] | None = None
) -> list[Finding]:
    """Check what is installed and, given a project, whether each of its images can be analysed."""
    opened = None if project is None else Project(project)
    system = (
        f"qpcells {__version__}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}"
    )
    with closing(Session()) as session:
        findings = [
            Finding("System", True, system),
            _check("Device", _device),
            _check("Readers", _readers),
            _check("Models", lambda: ", ".join(model.card.name for model in list_models())),
            _check("QuPath", lambda: _qupath(session)),
        ]
    if opened and findings[2].ok:
        findings += _project_findings(opened, listed(slides))
    return findings


def _check(subject: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, look())
    except QpcellsError as error:
        return Finding(subject, False, str(error))
    except (ImportError, OSError) as error:
        return Finding(subject, False, f"{error}. Install qpcells again, in a new environment.")


def _device() -> str:
    import torch

    from qpcells.inference.scanning import usable_cores
    from qpcells.models.devices import choose_device

    device = choose_device()
    found = f"{device}; {usable_cores()} cores; PyTorch {torch.__version__}"
    if device.where.type == "cpu" and shutil.which("nvidia-smi"):
        fix = (
            "Check the driver with nvidia-smi"
            if torch.version.cuda
            else "Install a CUDA build of PyTorch"
        )
        return f"{found}. NVIDIA's tools are here, but PyTorch sees no GPU. {fix} to use one."
    return found


def _readers() -> str:
    for module in _READERS.values():
        import_module(module)
    return ", ".join(f"{package} {metadata.version(package)}" for package in _READERS)


def _qupath(session: Session) -> str:
    paquo = f"paquo {metadata.version('paquo')}"
    try:
        found = session.installation
    except JvmError as error:
        raise QpcellsError(
            f"It does not start under {paquo}: {error}. Set PAQUO_QUPATH_DIR to QuPath 0.4 or "
            "later, built "
            f"for {platform.machine()} like this Python; on Windows, use Python from python.org, "
            "not from "
            "the Store. Until then the builtin backend is used."
        ) from error
    if found:
        return f"{found.version} in {found.folder}, through {paquo}"
    return (
        f"not found, so the builtin backend is used. To use yours through {paquo}, set "
        "PAQUO_QUPATH_DIR to its folder."
    )


def _project_findings(project: Project, slides: list[PathLike]) -> list[Finding]:
    from qpcells.core.images import ImageEntry
    from qpcells.inference.planning import Request, choose_model, choose_pixel_size, choose_type
    from qpcells.inference.scope import Selection
    from qpcells.projects.saving import require_writable
    from qpcells.slides.overview import read_overview
    from qpcells.workflows.opening import open_image

    finder, request = project.finder(slides), Request(Selection())

    def folder() -> str:
        require_writable(project.path)
        project.classes()
        if (free := shutil.disk_usage(project.folder).free) < _LOW_DISK_BYTES:
            raise QpcellsError(
                f"Its disk has only {free / 1e6:.0f} MB free. A million cells need about 2 GB."
            )
        return f"{project.path}; {len(project.images)} image(s); {free / 1e9:.0f} GB free"

    def examine(image: ImageEntry) -> list[Finding]:
        label, stored_type, findings = project.label(image), None, []
        try:
            require_writable(project.data_path(image))
            with project.read(image) as data:
                stored_type, _, _ = data.image_type, data.annotations, data.index
        except QpcellsError as error:
            findings.append(Finding(label, False, str(error)))
        seen = ""
        try:
            with open_image(image, finder, choice) as slide:
                seen = f"{slide.source}; {slide.description.width} x {slide.description.height} px"
                size, source = choose_pixel_size(image, slide.description, None)
                seen += f"; {size.mean_um:.4g} µm/px from {source}"
                overview = cache(lambda: read_overview(slide, slide.description.default_plane))
                image_type, source = choose_type(request, stored_type, slide.description, overview)
                model = choose_model(request, image_type, source, slide.description, overview)
                assert image_type
                return [
                    *findings,
                    Finding(
                        label, True, f"{seen}; {image_type.label} from {source}; {model.card.name}"
                    ),
                ]
        except QpcellsError as error:
            return [*findings, Finding(label, False, f"{seen}. {error}" if seen else str(error))]

    with BackendChoice("auto", lambda _: None) as choice:
        return [
            _check("Project", folder),
            *(finding for image in project.images for finding in examine(image)),
        ]
