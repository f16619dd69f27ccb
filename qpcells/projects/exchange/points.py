"""Point CSVs: a row a point."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from qpcells.core.cells import DETECTION_SCORE, Cells
from qpcells.core.classes import UNCLASSIFIED, tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.tables import as_text, read_table
from qpcells.projects.exchange.features import Imported, point_sets

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
POINT_COLUMNS = ("x", "y", "class", "score")
_CLASS_COLUMNS = ("class", "classification", "label", "type")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
_MICROMETRES = ("um", "µm".casefold())


def _axes(header: Sequence[str]) -> tuple[int, int, bool] | None:
    """Find x and y, as in `X`, `x_px` or `Centroid X µm`; also say whether they are in µm."""
    words = [
        [w for w in re.split(r"[\W_]+", name) if w not in ("", "centroid", "center", "centre")]
        for name in header
    ]
    for units in (("", "px", "pixel", "pixels"), _MICROMETRES):
        x, y = (
            [at for at, w in enumerate(words) if w[:1] == [axis] and "".join(w[1:]) in units]
            for axis in "xy"
        )
        if x and y:
            return x[0], y[0], units is _MICROMETRES
    return None


def _is_first_row(cells: list[str]) -> bool:
    return bool(_axes(cells)) or (
        len(cells) >= 2 and all(_NUMBER.fullmatch(cell) for cell in cells[:2])
    )


def read_points(path: Path) -> dict[str, Imported]:
    """Return the points by the image that each row names; by the empty name if rows name none."""
    if path.is_file() and not path.stat().st_size:
        return {"": Imported([])}
    table = read_table(path, _is_first_row, "the columns x and y")
    if not table.header and (
        table.skipped_text or any(map(_NUMBER.fullmatch, table.rows[0].cells[2:]))
    ):
        raise table.error(
            table.rows[0],
            "it is not clear which columns are x and y. Name them so in a header row.",
        )
    x, y, in_um = _axes(table.header) or (0, 1, False)
    named = [table.header.index(name) for name in _CLASS_COLUMNS if name in table.header]
    if table.header:
        for row in table.rows:
            if any(row.cells[len(table.header) :]):
                raise table.error(
                    row,
                    "the row has more values than the header. Put values that hold a comma in "
                    "quotes.",
                )
    blank = [""] * len(table.rows)
    classes = table.column(named[0]) if named else blank if table.header else table.column(2)
    images = table.column(table.header.index("image")) if "image" in table.header else blank
    spelling: dict[str, str] = {UNCLASSIFIED.casefold(): ""}
    by_image: dict[str, list[tuple[str, float, float]]] = {} if table.rows else {"": []}
    xs, ys = table.numbers([x, y])
    for image, name, x_value, y_value in zip(images, map(tidy_class, classes), xs, ys, strict=True):
        by_image.setdefault(image, []).append(
            (spelling.setdefault(name.casefold(), name), x_value, y_value)
        )
    return {
        image: Imported(point_sets(points), in_micrometres=in_um)
        for image, points in by_image.items()
    }


def point_columns(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if not {"x", "y"} <= set(names) <= set(POINT_COLUMNS):
        raise QpcellsError(f"--columns '{text}' must hold x and y, and may add class and score.")
    return names


def write_points(
    file: BinaryIO, batches: Iterable[Cells], columns: Sequence[str], header: bool
) -> None:
    """Write centroids in QuPath's pixels. With no cells and no header, the file is empty."""
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(columns)
    for cells in batches:
        names = [as_text(name) for name in cells.index.class_names]
        values = {
            "x": cells.index.xy_px[:, 0].round(2).tolist(),
            "y": cells.index.xy_px[:, 1].round(2).tolist(),
            "class": [names[row] for row in cells.index.class_index],
            "score": [f"{v:.4f}".replace("nan", "") for v in cells.measurement(DETECTION_SCORE)],
        }
        writer.writerows(zip(*(values[name] for name in columns), strict=True))
    text.detach()
