"""Labelled images at a model's scale, kept on disk."""

import mmap
import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.raster import STORED_RAYS, cast_rays
from qpcells.datasets.labelled import LabelledImage
from qpcells.datasets.vocabulary import Meanings
from qpcells.models.compact.layout import RAYS

_CACHED_FIELDS = 48


@dataclass(frozen=True)
class Field:
    """`rays_px` is NaN for a nucleus with no outline. `known` and `count` are as in `Labels`."""

    rgb: NDArray[np.uint8]
    xy_px: NDArray[np.float32]
    rays_px: NDArray[np.float32]
    allowed_classes: NDArray[np.bool_]
    known: NDArray[np.bool_] | None = None
    count: int | None = None
    lean: float = 0
    """Added to the log-odds of a nucleus that its labels teach, to even out labellers' counts."""

    @property
    def classes(self) -> NDArray[np.intp]:
        """Each nucleus's class, or -1 if its label allows several."""
        allowed = self.allowed_classes
        return np.where(allowed.sum(axis=1) == 1, allowed.argmax(axis=1), -1)


def load_field(
    image: LabelledImage, pixel_size_um: float, classes: Sequence[str], meanings: Meanings
) -> Field:
    """Rescale an image and its labels. A label with no meaning allows every class."""
    rgb, labels, scale = image.rgb(), image.labels(), image.pixel_size_um / pixel_size_um
    if any(
        mask is not None and mask.shape != rgb.shape[:2]
        for mask in (labels.instances, labels.known)
    ):
        raise QpcellsError(
            f"The picture and the mask of {image.id} differ in size. Make the mask again."
        )
    if scale != 1:
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        rgb = np.asarray(cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=method), np.uint8)
    known = None if labels.known is None else resized_mask(labels.known, rgb.shape)
    rays = np.full((len(labels.names), STORED_RAYS), np.nan)
    if labels.instances is not None:
        cast = cast_rays(labels.instances, labels.xy_px)
        outlined = cast.any(axis=1)
        rays[outlined] = np.maximum(cast[outlined] * scale, 0.75)
    allowed = [[name in meanings.get(label, classes) for name in classes] for label in labels.names]
    return Field(
        rgb=rgb,
        xy_px=(labels.xy_px * scale).astype(np.float32),
        rays_px=rays.astype(np.float32),
        allowed_classes=np.array(allowed, bool).reshape(-1, len(classes)),
        known=known,
        count=labels.count,
    )


def resized_mask(mask: NDArray[np.bool_], shape: Sequence[int]) -> NDArray[np.bool_]:
    return (
        cv2.resize(mask.astype(np.uint8), shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    )


def rays_of(outlines_px: NDArray[np.floating]) -> NDArray[np.float32]:
    """Turn a network's (N, RAYS, 2) outlines into stored rays from their mean vertex."""
    lengths = np.linalg.norm(outlines_px - outlines_px.mean(axis=1, keepdims=True), axis=2)
    finer = lengths.repeat(STORED_RAYS // RAYS, axis=1)
    return ((finer + np.roll(finer, -1, axis=1)) / 2).astype(np.float32)


class FieldStore:
    """A list of fields in a nameless file, so that memory does not grow with the dataset."""

    def __init__(self, file: BinaryIO, cached: int | None = _CACHED_FIELDS) -> None:
        self._file = file
        self._offsets: list[int] = []
        self.field = lru_cache(cached)(self._load)

    def append(self, field: Field) -> int:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(field, self._file, pickle.HIGHEST_PROTOCOL)
        self._file.flush()
        return len(self._offsets) - 1

    def _load(self, number: int) -> Field:
        # Threads and forked loaders share the file's position, so each takes a view of its own.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            view.seek(self._offsets[number])
            return pickle.load(view)  # type: ignore[arg-type]  # noqa: S301 - our own file

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Field]:
        return map(self.field, range(len(self)))
