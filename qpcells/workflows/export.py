"""`qpcells export`."""

import shutil
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from qpcells import __version__
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, explained_write
from qpcells.datasets.folder import ABOUT, FolderWriter
from qpcells.projects.project import PathLike, Project
from qpcells.reports.contact_sheet import ContactSheet
from qpcells.workflows.common import Failures, listed
from qpcells.workflows.sources import NO_LABELS, ProjectLabels

SHEET_NAME = "contact-sheet.png"


@dataclass
class ExportResult:
    folder: Path
    fields: Counter[str] = field(default_factory=Counter)
    """By split."""
    labels: Counter[str] = field(default_factory=Counter)
    """By class; the empty name is a nucleus of unknown class."""


def export(
    project: PathLike,
    dataset: PathLike,
    *,
    images: str | Iterable[str] | None = None,
    with_predictions: bool = False,
    nuclear: str | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
) -> ExportResult:
    """Write a project's labelled regions as a new folder of plain files.

    `with_predictions` takes unreviewed detections in those regions as labels too.
    """
    opened, folder, failures = Project(project), Path(dataset).expanduser().absolute(), Failures()
    if exists(folder) and (folder.is_file() or any(folder.iterdir())):
        what = (
            "an earlier export, which models may have learned from"
            if exists(folder / ABOUT)
            else "other files"
        )
        raise QpcellsError(f"{folder} holds {what}. Give this export a new name.")
    result, sheet = ExportResult(folder), ContactSheet(opened.classes())
    partial = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}")
    with ExitStack() as resources, explained_write(folder):
        partial.mkdir(parents=True)
        resources.callback(shutil.rmtree, partial, ignore_errors=True)
        source, writer = (
            ProjectLabels(
                opened, resources, listed(slides), pixel_size_um, with_predictions, nuclear
            ),
            FolderWriter(partial),
        )
        for entry in opened.select(listed(images)):
            fields = []
            with failures.of(opened.label(entry)):
                fields = [field.image for image in source.of(entry) for field in image.fields]
            with failures.of():
                for image in fields:
                    rgb, labels = image.rgb(), image.labels()
                    writer.add(image, rgb, labels)
                    sheet.add(
                        f"{image.id}, {image.split}", rgb, labels.xy_px, labels.names, labels.known
                    )
                    result.fields[image.split] += 1
                    result.labels.update([""] * (labels.count or 0) or labels.names)
        if not result.labels:
            failures.checked(result)
            raise QpcellsError(f"{opened.path} {NO_LABELS}")
        sheet.save(partial / SHEET_NAME)
        writer.finish(
            {
                "qpcells_version": __version__,
                "exported": datetime.now().astimezone().isoformat(timespec="seconds"),
                "includes_unreviewed_predictions": with_predictions,
                "labels": dict(result.labels),
            }
        )
        if exists(folder):
            folder.rmdir()
        partial.rename(folder)
    return failures.checked(result)
