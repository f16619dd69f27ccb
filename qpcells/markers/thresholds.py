"""Thresholds that a person set: in a table, or as QuPath's single-measurement classifiers."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, read_limited, write_whole
from qpcells.core.tables import MAX_TABLE_BYTES, Table, as_text, from_text, read_table
from qpcells.markers.ihc import parse_compartment
from qpcells.markers.measured import mean_named

UNCONFIRMED = "unconfirmed"
COLUMNS = ("image", "marker", "threshold", "compartment", "status", "proposed")
_OTHER_NAMES = {
    **dict.fromkeys(("slide", "image name", "sample"), "image"),
    "channel": "marker",
    **dict.fromkeys(("cutoff", "cut-off"), "threshold"),
}
_EVERY_IMAGE = ("", "*", "all")
_MAX_CLASSIFIER_BYTES = 1_000_000  # larger ones are trained models


@dataclass(frozen=True)
class Threshold:
    image: str
    """Empty if it holds for all."""
    marker: str
    value: float
    compartment: str | None
    confirmed: bool
    source: str


def _table(path: Path) -> tuple[Table, dict[str, int]]:
    def named(cells: Sequence[str]) -> list[str]:
        return [
            cell if _OTHER_NAMES.get(cell) in cells else _OTHER_NAMES.get(cell, cell)
            for cell in cells
        ]

    table = read_table(
        path,
        lambda cells: {"marker", "threshold"} <= set(named(cells)),
        "the columns image, marker and threshold",
    )
    header = named(table.header)
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise QpcellsError(f"{path} has two columns for the {twice[0]}. Remove one.")
    return table, {name: header.index(name) for name in COLUMNS if name in header}


def read_thresholds(path: Path) -> list[Threshold]:
    """A proposal counts as confirmed once a person changed its number or its status."""
    table, at = _table(path)
    cells = {
        name: [*map(from_text, table.column(at[name]))] if name in at else [""] * len(table.rows)
        for name in COLUMNS
    }
    filled = [number for number, text in enumerate(cells["threshold"]) if text]
    rows = [table.rows[number] for number in filled]
    (values,) = Table(path, table.header, rows, table.separator).numbers([at["threshold"]])
    thresholds = []
    for number, row, value in zip(filled, rows, values, strict=True):
        image, marker, text, compartment, status, proposed = (
            cells[name][number] for name in COLUMNS
        )
        if any(row.cells[len(table.header) :]):
            raise table.error(
                row,
                "it has more values than the header. Write decimals with a point, or put them "
                "in quotes.",
            )
        if not marker:
            raise table.error(row, "there is no marker. Add it, or delete the row.")
        try:
            part = parse_compartment(compartment) if compartment else None
        except QpcellsError as error:
            raise table.error(row, str(error)) from error
        untouched = status.casefold().startswith(UNCONFIRMED) and _same(text, proposed or text)
        image = "" if image.casefold() in _EVERY_IMAGE else image
        thresholds.append(
            Threshold(image, marker, value, part, not untouched, f"{path.name}, line {row.line}")
        )
    return thresholds


def _same(first: str, second: str) -> bool:
    """Compare numbers that a spreadsheet may have shown with other marks or more zeros."""
    try:
        return float(first.replace(",", ".")) == float(second.replace(",", "."))
    except ValueError:
        return first == second


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def append_proposals(path: Path, proposals: Sequence[Threshold]) -> None:
    """Add rows in the table's own manner, and leave every byte that it has."""
    columns, separator, mark = dict(zip(COLUMNS, range(len(COLUMNS)), strict=True)), ",", "."
    before = ("\N{BYTE ORDER MARK}" + ",".join(COLUMNS) + "\n").encode()
    if exists(path):
        (table, columns), before = _table(path), read_limited(path, MAX_TABLE_BYTES)
        separator, mark = table.separator, table.decimal_mark(table.column(columns["threshold"]))
        if missing := [name for name in ("image", "status") if name not in columns]:
            raise QpcellsError(
                f"{path} lacks a threshold for {proposals[0].marker} in {proposals[0].image}, and "
                f"has no column '{missing[0]}' to propose one with. Add the row, or the column."
            )
    text = io.StringIO()
    writer = csv.writer(
        text, delimiter=separator, lineterminator="\r\n" if b"\r\n" in before else "\n"
    )
    for row in proposals:
        # With three decimals, it could be read as thousands.
        number = re.sub(r"^(-?[1-9]\d*\.\d{3})$", r"\g<1>0", repr(row.value)).replace(".", mark)
        values = (
            as_text(row.image),
            as_text(row.marker),
            number,
            row.compartment,
            UNCONFIRMED,
            number,
        )
        placed = {
            columns[name]: v for name, v in zip(COLUMNS, values, strict=True) if name in columns
        }
        writer.writerow(placed.get(at, "") for at in range(max(placed) + 1))
    write_whole(
        path,
        before
        + writer.dialect.lineterminator.encode() * (not before.endswith((b"\n", b"\r")))
        + text.getvalue().encode(errors="replace"),
    )


def read_classifiers(files: Sequence[Path], images: Sequence[str]) -> list[Threshold]:
    """A classifier whose name holds an image's is for that image, and any other is for all."""
    thresholds = []
    for path in files:
        if path.stat().st_size > _MAX_CLASSIFIER_BYTES:
            continue
        stems = {image: re.escape(image.partition(".")[0] or image) for image in images}
        named = [
            i
            for i, stem in stems.items()
            if re.search(rf"(?<![^\W_]){stem}(?![^\W_])", path.stem, re.I)
        ]
        try:
            for measurement, value in _cuts(json.loads(read_limited(path, _MAX_CLASSIFIER_BYTES))):
                if mean := mean_named(measurement):
                    source = f"the classifier {path.stem}"
                    image = max(named, key=len, default="")
                    thresholds.append(
                        Threshold(
                            image, mean.channel, value, mean.compartment or None, True, source
                        )
                    )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise QpcellsError(
                f"{path} is not a readable classifier. Save it again in QuPath, or remove it."
            ) from error
    return thresholds


def _cuts(classifier: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for part in classifier.get("classifiers", ()):
        yield from _cuts(part)
    if (function := classifier.get("function", {})).get(
        "classifier_fun"
    ) == "ClassifyByMeasurementFunction":
        if not math.isfinite(value := float(function["threshold"])):
            raise ValueError(value)
        yield str(function["measurement"]), value
