"""`qpcells cells`."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qpcells.core.errors import QpcellsError
from qpcells.core.files import replacing
from qpcells.core.images import ImageEntry
from qpcells.projects.exchange.geojson import write_geojson
from qpcells.projects.exchange.points import point_columns, write_points
from qpcells.projects.exchange.xml_files import write_asap
from qpcells.projects.locating import SlideFinder
from qpcells.projects.project import PathLike, Project
from qpcells.workflows.common import Failures, listed
from qpcells.workflows.opening import to_file_pixels

FORMATS = {"geojson": ".geojson", "asap": ".xml", "asap-dots": ".xml", "points": ".csv"}
_TABLES = (".csv", ".parquet")
_OTHER_FILES = (".xlsx", ".xls", ".tsv", ".txt", ".json", ".zip", ".gz", ".qpproj", ".qpdata")


@dataclass
class CellsResult:
    files: list[Path] = field(default_factory=list)
    cells: int = 0


def cells(
    project: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    images: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    columns: str = "x,y",
    header: bool = False,
) -> CellsResult:
    """Write a project's detections, whoever made them.

    `out` is a `.csv` or `.parquet` table of all images, or a folder for one file an image in
    `format`: `geojson`, `asap`, `asap-dots` or `points`. `columns` and `header` shape point CSVs.
    """
    opened, out = Project(project), Path(out).expanduser()
    chosen, finder = opened.select(listed(images)), opened.finder(listed(slides))
    suffix = "" if out.is_dir() else out.suffix.lower()
    if suffix in _TABLES and not format:
        return _write_table(opened, chosen, out)
    format = (format or ("asap" if suffix == ".xml" else "geojson")).lower()
    if format not in FORMATS:
        raise QpcellsError(f"There is no format '{format}'. Use {', '.join(FORMATS)}.")
    single = suffix == FORMATS[format]
    if not single and (suffix in (*_OTHER_FILES, *_TABLES, *FORMATS.values()) or out.is_file()):
        raise QpcellsError(f"Cannot write {out}. Give a .csv or .parquet file, or a folder.")
    if single and len(chosen) != 1:
        raise QpcellsError(
            f"{out} can hold only one image. Give a folder, or choose one with --image."
        )

    result, failures, names = CellsResult(), Failures(), _file_names(opened.images)
    colours, wanted = opened.classes(), point_columns(columns)
    for image in chosen:
        path = out if single else out / f"{names[image.id]}{FORMATS[format]}"
        with failures.of(opened.label(image)), opened.read(image) as data:
            to_file = to_file_pixels(image, finder) if format.startswith("asap") else None
            with replacing(path) as partial, partial.open("wb") as file:
                if to_file is not None:
                    write_asap(file, data.batches(), colours, to_file, dots=format == "asap-dots")
                elif format == "points":
                    write_points(file, data.batches(), wanted, header)
                else:
                    write_geojson(file, data.batches(), colours, _about(image, finder))
            result.files.append(path)
            result.cells += sum(rows.stop - rows.start for _, rows in data.spans())
    return failures.checked(result)


def _write_table(project: Project, images: Sequence[ImageEntry], out: Path) -> CellsResult:
    from qpcells.projects.exchange.table import CellTable  # loads pyarrow

    failures, readable = Failures(), []
    measurements: dict[str, None] = {}
    for image in images:
        with failures.of(project.label(image)), project.read(image) as data:
            measurements |= dict.fromkeys(data.measurement_names())
            readable.append(image)
    if not readable:
        failures.checked(CellsResult())
    metadata = list(dict.fromkeys(key for image in readable for key in image.metadata))
    result, as_csv = CellsResult([out]), out.suffix.lower() == ".csv"
    with (
        replacing(out) as partial,
        partial.open("wb") as file,
        closing(CellTable(file, as_csv, metadata, list(measurements))) as table,
    ):
        for image in readable:
            with project.read(image) as data:
                result.cells += table.add(image, data)
    return failures.checked(result)


def _file_names(images: Sequence[ImageEntry]) -> dict[int, str]:
    """Turn image names into file names that every system allows and no two images share."""
    names = {}
    for image in images:
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.', "_", image.name) or "_"
        name = re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", r"_\1", name)
        names[image.id] = name.encode(errors="replace")[:200].decode(errors="ignore")
    uses = Counter(name.casefold() for name in names.values())
    return {
        key: f"{name} (ID {key})" if uses[name.casefold()] > 1 else name
        for key, name in names.items()
    }


def _about(image: ImageEntry, finder: SlideFinder) -> dict[str, Any]:
    size, to_file = image.description and image.description.pixel_size, None
    with suppress(QpcellsError):  # exporting needs no slide, so the offset may be unknown
        to_file = to_file_pixels(image, finder)[:2].tolist()
    return {
        "format_version": 1,
        "image": image.name,
        "coordinates": "full-resolution pixels from the top left corner of the image in QuPath",
        "pixel_size_um": size and list(size),
        "to_slide_file_px": to_file,
    }
