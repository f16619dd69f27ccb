"""Find or make deepcell's environment, and find Mesmer's weights."""

import os
import shutil
import subprocess
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists

PYTHON_VARIABLE, MODEL_VARIABLE = "QPCELLS_MESMER_PYTHON", "QPCELLS_MESMER_MODEL"
TOKEN_VARIABLE = "DEEPCELL_ACCESS_TOKEN"  # noqa: S105 - the variable's name
_REQUIREMENTS = ("deepcell==0.12.10",)
_READY = "qpcells-ready"


def _folder() -> Path:
    return Path.home() / ".qpcells" / "mesmer"


def _python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def find_python() -> Path:
    if named := os.environ.get(PYTHON_VARIABLE):
        if not (found := shutil.which(Path(named).expanduser())):
            raise QpcellsError(
                f"{PYTHON_VARIABLE} is {named}, which is no program. Set it to a Python that has "
                "deepcell."
            )
        return Path(found)
    if not exists(_folder() / _READY):
        raise QpcellsError(
            "Mesmer needs deepcell, in a Python 3.10 environment of its own. Run `qpcells setup "
            f"mesmer` once, or set {PYTHON_VARIABLE} to a Python that has deepcell."
        )
    return _python_in(_folder())


def is_saved_model(folder: Path) -> bool:
    return (folder / "saved_model.pb").is_file()


def find_weights(given: Path) -> Path | None:
    """Return the model's folder, or None if deepcell is to download it with the user's token."""
    if is_saved_model(given):
        return given
    if named := os.environ.get(MODEL_VARIABLE):
        if not is_saved_model(folder := Path(named).expanduser()):
            raise QpcellsError(
                f"{MODEL_VARIABLE} is {folder}, which holds no saved_model.pb. Set it to "
                "Mesmer's unpacked MultiplexSegmentation folder."
            )
        return folder
    if is_saved_model(downloaded := Path.home() / ".deepcell/models/MultiplexSegmentation"):
        return downloaded
    if not os.environ.get(TOKEN_VARIABLE):
        raise QpcellsError(
            f"Mesmer's weights need your own token. Get one at users.deepcell.org and set "
            f"{TOKEN_VARIABLE}, or pass --model with its MultiplexSegmentation folder."
        )
    return None


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)  # noqa: S603


def _base_python(given: str | None) -> list[str]:
    for name, *options in [[given]] if given else [["python3.10"], ["py", "-3.10"]]:
        if (found := shutil.which(name)) and _run(found, *options, "-V").stdout.startswith(
            "Python 3.10."
        ):
            return [found, *options]
    raise QpcellsError(
        f"deepcell needs Python 3.10, which {f'{given} is not' if given else 'was not found'}. "
        "Install it, as with `conda create -n py310 python=3.10`, and pass its path as --python."
    )


def set_up(python: str | None) -> Path:
    """Make the environment, unless it is there already, and return its Python."""
    folder = _folder()
    if exists(folder / _READY):
        return _python_in(folder)
    steps: list[list[str | Path]] = [
        [*_base_python(python), "-m", "venv", folder],
        [_python_in(folder), "-m", "pip", "install", "--no-compile", *_REQUIREMENTS],
        [_python_in(folder), "-c", "from deepcell.applications import Mesmer"],
    ]
    for step in steps:
        if (done := _run(*step)).returncode:
            cause = (done.stderr.strip().splitlines() or ["it gave no reason"])[-1]
            raise QpcellsError(
                f"deepcell could not be installed in {folder}: {cause}. Check the network and the "
                "disk, which needs 2 GB, and run this again."
            )
    (folder / _READY).touch()
    return _python_in(folder)
