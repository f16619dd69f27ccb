"""Our own dataset folder, which `export` writes.

It holds `manifest.csv` and, in a folder for each split, `<id>.png` or `.jpg`, `<id>.csv`
(id, x, y, class), and perhaps `<id>.inst.png` and `<id>.known.png`. In the files a pixel's
centre is at whole numbers. A picture with no `<id>.csv` has a `count` in the manifest instead.
"""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from qpcells.core.classes import tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists
from qpcells.core.tables import as_text, from_text, read_table
from qpcells.datasets.labelled import (
    PICTURE_SUFFIXES,
    LabelledImage,
    Labels,
    read_picture,
    read_rgb,
    split_named,
)
from qpcells.projects.arrays import require_known_version
from qpcells.projects.qpproj import json_bytes, read_json

FORMAT_VERSION = 1
MANIFEST, ABOUT = "manifest.csv", "dataset.json"
_PATIENT_COLUMNS = ("patient_or_slide", "patient")
_OWN_COLUMNS = ("id", "split", "um_per_px", "width", "height", "nuclei", *_PATIENT_COLUMNS)
_COUNT = "count"


def read_folder(folder: Path, pixel_size_um: float | None = None) -> list[LabelledImage]:
    if exists(folder / ABOUT):
        require_known_version(read_json(folder / ABOUT).get("format_version", 1), folder / ABOUT)
    table = read_table(
        folder / MANIFEST, lambda cells: {"id", "split"} <= set(cells), "id and split"
    )
    if not pixel_size_um and "um_per_px" not in table.header:
        raise QpcellsError(f"{table.path} has no column um_per_px. Add it, or pass --pixel-size.")
    sizes = (
        [pixel_size_um] * len(table.rows)
        if pixel_size_um
        else table.numbers([table.header.index("um_per_px")])[0]
    )
    subfolders = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    images = []
    for row, size in zip(table.rows, sizes, strict=True):
        cells = dict.fromkeys(table.header, "") | dict(
            zip(table.header, map(from_text, row.cells), strict=False)
        )
        stem = subfolders.get(cells["split"].casefold(), folder / cells["split"]) / cells["id"]
        picture = next((p for s in PICTURE_SUFFIXES if (p := Path(f"{stem}{s}")).is_file()), None)
        if picture is None:
            raise table.error(
                row, f"there is no picture {stem}.png or .jpg. Add it, or delete the row."
            )
        count = None
        if cells.get(_COUNT) and not exists(Path(f"{stem}.csv")):
            if not (whole := re.fullmatch(r"(\d{1,6})([.,]0{1,2})?", cells[_COUNT])):
                raise table.error(
                    row, f"the count '{cells[_COUNT]}' is no whole number. Correct it."
                )
            count = int(whole[1])
        patient = next((cells[key] for key in _PATIENT_COLUMNS if cells.get(key)), "unknown")
        images.append(
            LabelledImage(
                id=cells["id"],
                patient=cells["id"] if patient.casefold() == "unknown" else patient,
                pixel_size_um=size,
                rgb=partial(read_rgb, picture),
                labels=partial(_read_labels, stem, count),
                split=split_named([cells["split"]]),
                metadata={
                    key: value for key, value in cells.items() if key and key not in _OWN_COLUMNS
                },
            )
        )
    return images


def _read_labels(stem: Path, count: int | None) -> Labels:
    instances = known = None
    if exists(path := Path(f"{stem}.known.png")):
        known = read_picture(path, cv2.IMREAD_GRAYSCALE) > 127
    if count is not None:
        return Labels(np.empty((0, 2)), [], known=known, count=count)
    table = read_table(Path(f"{stem}.csv"), lambda cells: {"x", "y"} <= set(cells), "x and y")
    xy = np.array(table.numbers([table.header.index(axis) for axis in "xy"])).T.reshape(-1, 2) + 0.5
    names = table.column(table.header.index("class")) if "class" in table.header else [""] * len(xy)
    if exists(path := Path(f"{stem}.inst.png")):
        numbered = read_picture(path, cv2.IMREAD_UNCHANGED)
        ids = (
            table.numbers([table.header.index("id")])[0]
            if "id" in table.header
            else range(1, len(xy) + 1)
        )
        rows = np.zeros(2**16, np.int32)
        rows[np.clip(np.array(ids, int), 0, 2**16 - 1)] = np.arange(1, len(xy) + 1)
        rows[0] = 0
        instances = rows[numbered]
    return Labels(xy, [tidy_class(from_text(name)) for name in names], instances, known)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    lines = (
        [as_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (header, *rows)
    )
    csv.writer(text, lineterminator="\n").writerows(lines)
    path.write_bytes(text.getvalue().encode())


def _write_png(path: Path, pixels: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())


class FolderWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: list[dict[str, Any]] = []

    def add(self, image: LabelledImage, rgb: np.ndarray, labels: Labels) -> None:
        stem = self._folder / image.split / image.id
        stem.parent.mkdir(exist_ok=True)
        _write_png(Path(f"{stem}.png"), rgb[..., ::-1])
        points = zip(
            range(1, len(labels.names) + 1),
            *(labels.xy_px - 0.5).round(2).T.tolist(),
            labels.names,
            strict=True,
        )
        if labels.count is None:
            _write_csv(Path(f"{stem}.csv"), ["id", "x", "y", "class"], points)
        if labels.instances is not None:
            _write_png(Path(f"{stem}.inst.png"), labels.instances.astype(np.uint16))
        if labels.known is not None:
            _write_png(Path(f"{stem}.known.png"), labels.known.astype(np.uint8) * 255)
        values = (
            image.id,
            image.split,
            image.pixel_size_um,
            rgb.shape[1],
            len(rgb),
            len(labels.names),
            image.patient,
        )
        own = dict(zip(_OWN_COLUMNS, values, strict=False))
        if labels.count is not None:
            own[_COUNT] = labels.count
        self._rows.append(
            own | {key: value for key, value in image.metadata.items() if key not in own}
        )

    def finish(self, about: Mapping[str, Any]) -> None:
        header = list(dict.fromkeys(key for row in self._rows for key in row))
        _write_csv(
            self._folder / MANIFEST,
            header,
            ([row.get(key, "") for key in header] for row in self._rows),
        )
        (self._folder / ABOUT).write_bytes(json_bytes({"format_version": FORMAT_VERSION, **about}))
