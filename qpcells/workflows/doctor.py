"""`qpcells doctor`."""

import platform
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module, metadata

from qpcells import __version__
from qpcells.core.errors import QpcellsError
from qpcells.models.store import list_models
from qpcells.projects.paquo.session import JvmError, Session
from qpcells.projects.project import PathLike, Project
from qpcells.workflows.common import listed

_READERS = {
    "tiffslide": "tiffslide",
    "tifffile": "tifffile",
    "imagecodecs": "imagecodecs",
    "openslide-python": "openslide",
}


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
        # This needs the readers, whose absence has to be a finding and not a crash.
        from qpcells.workflows.examining import examine

        findings += [Finding(*finding) for finding in examine(opened, listed(slides))]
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

    from qpcells.core.threads import usable_cores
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
