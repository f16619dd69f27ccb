"""Labelled fields, read from dataset folders and brought to a model's scale.

A folder holds `manifest.csv` and, for each split, `<id>.jpg`, `<id>.csv` (id, x, y, class)
and, if nuclei are outlined, `<id>.inst.png`.
"""

import csv
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.errors import QpcellsError

STORED_RAYS = 64
"""More than the network predicts, so that a rotated outline can be resampled."""


@dataclass(frozen=True)
class LabelledImage:
    """One image of a dataset, as its makers released it. A pixel's centre is at +0.5."""

    path: Path
    patient: str
    pixel_size_um: float
    xy_px: NDArray[np.float64]
    ids: NDArray[np.int64]
    labels: Sequence[str]

    def instances(self) -> NDArray[np.uint16] | None:
        """Return the label image, or None where nuclei were only clicked."""
        path = self.path.with_suffix(".inst.png")
        return _read_picture(path, cv2.IMREAD_UNCHANGED) if path.exists() else None


@dataclass(frozen=True)
class Field:
    """A labelled image at a model's scale. `rays_px` is NaN for a nucleus with no outline."""

    source: LabelledImage
    rgb: NDArray[np.uint8]
    xy_px: NDArray[np.float32]
    rays_px: NDArray[np.float32]
    allowed_classes: NDArray[np.bool_]


def _read_picture(path: Path, flags: int) -> NDArray:
    picture = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if picture is None:
        raise QpcellsError(f"{path} is not a readable picture. Copy the dataset again.")
    return picture


def _read_table(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        raise QpcellsError(f"{path} is missing. Check the path of the dataset folder.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labelled_images(folder: Path, split: str) -> Iterator[LabelledImage]:
    """Yield the images of one split of a dataset folder."""
    for row in _read_table(folder / "manifest.csv"):
        if row["split"] != split:
            continue
        nuclei = _read_table(folder / split / f"{row['id']}.csv")
        patient = row["patient_or_slide"]
        yield LabelledImage(
            path=folder / split / f"{row['id']}.jpg",
            patient=row["id"] if patient == "unknown" else patient,
            pixel_size_um=float(row["um_per_px"]),
            xy_px=np.array([(n["x"], n["y"]) for n in nuclei], float).reshape(-1, 2) + 0.5,
            ids=np.array([n["id"] for n in nuclei], np.int64),
            labels=[n["class"] for n in nuclei],
        )


def validation_patients(images: Sequence[LabelledImage], share: float) -> set[str]:
    """Choose whole patients, in a fixed arbitrary order, until they hold `share` of the nuclei."""
    nuclei: Counter[str] = Counter()
    for image in images:
        nuclei[image.patient] += len(image.ids)
    chosen: set[str] = set()
    for patient in sorted(nuclei, key=lambda name: zlib.crc32(name.encode())):
        if sum(nuclei[name] for name in chosen) >= share * nuclei.total():
            break
        chosen.add(patient)
    return chosen


def load_field(
    image: LabelledImage,
    pixel_size_um: float,
    classes: Sequence[str],
    meanings: Mapping[str, Sequence[str]],
) -> Field:
    """Rescale an image and its labels. `meanings` lists the classes that each label allows."""
    rgb = _read_picture(image.path, cv2.IMREAD_COLOR_RGB)
    scale = image.pixel_size_um / pixel_size_um
    if scale != 1:
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=method)
    instances = image.instances()
    if instances is None:
        rays = np.full((len(image.ids), STORED_RAYS), np.nan)
    else:
        rays = np.maximum(cast_rays(instances, image.ids, image.xy_px) * scale, 0.75)
    allowed = [[name in meanings.get(label, classes) for name in classes] for label in image.labels]
    return Field(
        source=image,
        rgb=rgb,
        xy_px=(image.xy_px * scale).astype(np.float32),
        rays_px=rays.astype(np.float32),
        allowed_classes=np.array(allowed, bool).reshape(-1, len(classes)),
    )


@compiled
def cast_rays(
    instances: NDArray[np.uint16], ids: NDArray[np.int64], xy_px: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Measure from each centre to its instance's edge, stepping over small gaps."""
    step_px, gap_px = 0.25, 4.0
    height, width = instances.shape
    rays = np.zeros((len(ids), STORED_RAYS))
    for ray in range(STORED_RAYS):
        angle = 2 * np.pi * ray / STORED_RAYS
        dx, dy = np.cos(angle), np.sin(angle)
        for nucleus in range(len(ids)):
            distance = step_px / 2
            while distance < rays[nucleus, ray] + gap_px:
                x, y = xy_px[nucleus, 0] + distance * dx, xy_px[nucleus, 1] + distance * dy
                if 0 <= x < width and 0 <= y < height and instances[int(y), int(x)] == ids[nucleus]:
                    rays[nucleus, ray] = distance + step_px / 2
                distance += step_px
    return rays
