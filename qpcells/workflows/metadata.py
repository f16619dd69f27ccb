"""`qpcells metadata`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qpcells.core.errors import QpcellsError
from qpcells.core.tables import Table, column_name, read_table
from qpcells.projects import qpproj
from qpcells.projects.builtin import BuiltinBackend
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change, require_writable
from qpcells.workflows.common import log

IMAGE_COLUMNS = ("image", "image name", "image_name")
_NAMED_IN_NOTES = 5


@dataclass
class MetadataResult:
    values: dict[str, dict[str, str]] = field(default_factory=dict)
    """What the sheet says of each image that it names."""
    changed: int = 0


def metadata(project: PathLike, table: PathLike, *, dry_run: bool = False) -> MetadataResult:
    """Set images' metadata from a sample sheet with an `image` column. Empty cells set nothing."""
    opened, result = Project(project), MetadataResult()
    sheet = read_table(
        Path(table).expanduser(),
        lambda cells: bool(set(cells) & set(IMAGE_COLUMNS)),
        "a column named 'image'",
    )
    values = _values_by_image(opened, sheet)
    result.values = {
        opened.label(image): values[image.id] for image in opened.images if image.id in values
    }

    def update() -> tuple[bytes | None, dict[str, Any]]:
        document, changes = qpproj.read_json(opened.path), []
        # A key that the project already has keeps its spelling.
        spelling = {
            column_name(key): key
            for entry in document["images"]
            for key in entry.get("metadata") or {}
        }
        for entry in document["images"]:
            for name, value in values.get(entry["entryID"], {}).items():
                own = entry["metadata"] = entry.get("metadata") or {}
                key = next(
                    (key for key in own if column_name(key) == name), spelling.get(name, name)
                )
                if own.get(key) != value:
                    changes.append([entry["entryID"], key, own.get(key), value])
                    own[key] = value
        result.changed = len(changes)
        return qpproj.json_bytes(document) if changes else None, {"metadata": changes}

    if dry_run:
        update()
    else:
        require_writable(opened.path)
        Change(opened, "metadata", BuiltinBackend()).edit_file(opened.path, update)
    return result


def _values_by_image(project: Project, sheet: Table) -> dict[int, dict[str, str]]:
    image_at = next(at for at, name in enumerate(sheet.header) if name in IMAGE_COLUMNS)
    keys = {at: name for at, name in enumerate(sheet.header) if name and at != image_at}
    if not keys:
        raise QpcellsError(
            f"{sheet.path} has no column beside 'image'. Add patient, site or the like."
        )
    values: dict[int, dict[str, str]] = {}
    unknown = []
    for row, name in zip(sheet.rows, sheet.column(image_at), strict=True):
        if any(row.cells[len(sheet.header) :]):
            raise sheet.error(
                row,
                "the row has more values than the header. Put values that hold a separator in "
                "quotes.",
            )
        if column_name(name) in IMAGE_COLUMNS:  # the header again, where sheets were joined
            continue
        found = project.named(name, by_id=False) or project.named(
            re.split(r"[/\\]", name)[-1], by_id=False
        )
        if not found:
            unknown.append(name or f"line {row.line}")
            continue
        if len(found) > 1:
            raise sheet.error(
                row,
                f"{len(found)} images are named like '{name}'. Write '{found[0].name} (ID "
                f"{found[0].id})' to choose one.",
            )
        own = values.setdefault(found[0].id, {})
        for key, value in (
            (keys[at], cell) for at, cell in enumerate(row.cells) if at in keys and cell
        ):
            if own.setdefault(key, value) != value:
                raise sheet.error(
                    row, f"the {key} of '{name}' is both '{own[key]}' and '{value}'. Keep one."
                )
    if not values:
        raise QpcellsError(
            f"{sheet.path} names no image of the project. `qpcells info` lists their names."
        )
    missing = [project.label(image) for image in project.images if image.id not in values]
    for names, problem in (
        (unknown, "row(s) match no image"),
        (missing, "image(s) are not in the sheet"),
    ):
        if names:
            more = ", ..." * (len(names) > _NAMED_IN_NOTES)
            log.warning(
                "%d %s: %s%s", len(names), problem, ", ".join(names[:_NAMED_IN_NOTES]), more
            )
    return values
