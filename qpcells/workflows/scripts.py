"""`qpcells scripts`."""

import sys
from pathlib import Path
from typing import Any

from qpcells.core.files import exists, write_whole
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpproj import json_bytes, read_json
from qpcells.workflows.common import log

SETTINGS_NAME = "qpcells-settings.json"
_PACKAGE = Path(__file__).parents[1]


def groovy_folder() -> Path:
    """The scripts lie in the package once it is installed, and beside it in a checkout."""
    return (
        _PACKAGE / "groovy"
        if (_PACKAGE / "groovy").is_dir()
        else _PACKAGE.parent / "scripts" / "groovy"
    )


def scripts(project: PathLike) -> list[Path]:
    """Copy the Groovy scripts into the project, and tell them where this qpcells is."""
    folder, copied = Project(project).folder / "scripts", []
    library = (groovy_folder() / "library" / "QpCells.groovy").read_bytes()
    for source in sorted(groovy_folder().glob("*.groovy")):
        target, content = folder / source.name, source.read_bytes() + b"\n" + library
        if exists(target) and (old := target.read_bytes()) != content:
            write_whole(backup := target.with_name(target.name + ".backup"), old)
            log.warning("%s differed, and was kept as %s.", target.name, backup.name)
        write_whole(target, content)
        copied.append(target)
    path = folder / SETTINGS_NAME
    settings: dict[str, Any] = (
        read_json(path) if exists(path) else {"format_version": 1, "options": []}
    )
    # A shared project lists each computer's Python; the script takes the first that exists.
    settings["pythons"] = list(dict.fromkeys([sys.executable, *settings.get("pythons", [])]))
    write_whole(path, json_bytes(settings))
    return copied
