"""Label images: each object's pixels hold its number, and the background holds 0."""

import io
import math
import warnings
from pathlib import Path

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from shapely.geometry.base import BaseGeometry

from qpcells.projects.exchange.features import Feature, Imported

MAX_LABEL_PIXELS = 1_000_000_000
LABEL_SUFFIXES = (".png", ".tif", ".tiff", ".npy")


def _load(data: bytes, path: Path) -> NDArray:
    if path.suffix.lower() == ".npy":
        file = io.BytesIO(data)
        version = np.lib.format.read_magic(file)
        read_header = (
            np.lib.format.read_array_header_1_0
            if version == (1, 0)
            else np.lib.format.read_array_header_2_0
        )
        _require_size(read_header(file)[0])
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
    if path.suffix.lower() == ".png":
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as picture:
            return np.asarray(picture)
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        _require_size(tiff.series[0].shape)
        return np.asarray(tiff.asarray())


def _require_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_LABEL_PIXELS:
        raise ValueError(f"it has over {MAX_LABEL_PIXELS:,} pixels")


def load_labels(data: bytes, path: Path) -> NDArray[np.integer]:
    """Return a label image with small numbers, or raise `ValueError`."""
    try:
        labels = _load(data, path).squeeze()
    except Exception as error:  # each codec has errors of its own
        raise ValueError("it is damaged" if isinstance(error, OSError) else str(error)) from error
    if (
        labels.ndim == 3
        and labels.shape[2] in (3, 4)
        and (labels[..., :3] == labels[..., :1]).all()
    ):
        labels = labels[..., 0]
    whole = labels.dtype.kind in "bui" or (
        labels.dtype.kind == "f" and np.array_equal(labels, labels.round())
    )
    if labels.ndim != 2 or not whole or labels.min() < 0:
        raise ValueError("it is not one channel of whole numbers, as a label image is")
    numbers = np.unique(labels[labels > 0])
    if len(numbers) == 1:  # a plain mask, whose objects are its separate parts
        labels = ndimage.label(labels)[0]
    elif not (labels.dtype.kind in "ui" and len(numbers) and numbers[-1] <= 10 * len(numbers)):
        labels = np.searchsorted(numbers, labels, side="right")
    return labels


def read_labels(data: bytes, path: Path) -> Imported:
    labels = load_labels(data, path)
    boxes = enumerate(ndimage.find_objects(labels), 1)
    shapes = (
        trace(labels[box] == number, box[1].start, box[0].start) for number, box in boxes if box
    )
    return Imported([Feature(shape, "detection") for shape in shapes], size_px=labels.shape[::-1])


def trace(mask: NDArray[np.bool_], left: int, top: int) -> BaseGeometry:
    """Return exactly the mask's pixels. Those that touch only at a corner are separate parts."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    y, first, end = rows[::2] + top, columns[::2] + left, columns[1::2] + left
    if (
        len(y) == len(mask)
        and (np.diff(y) == 1).all()
        and ((first[1:] < end[:-1]) & (end[1:] > first[:-1])).all()
    ):
        # One unbroken run a row, as nearly every nucleus has: walk down one side and up the other.
        ys = np.column_stack([y, y + 1]).ravel()
        ring = np.column_stack(
            [np.append(first.repeat(2), end.repeat(2)[::-1]), np.append(ys, ys[::-1])]
        )
        return shapely.polygons(ring.astype(float)).simplify(0)
    return shapely.union_all(shapely.box(first, y, end, y + 1)).simplify(0)
