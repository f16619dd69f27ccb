"""A labelled image, whatever it came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.files import read_limited
from qpcells.core.fluorescence import Brightness, as_picture
from qpcells.core.pixels import Rgb
from qpcells.core.raster import label_centres
from qpcells.core.stains import Stains

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
REGION_KEY = "region id"
"""The metadata that fields share when they were cut from one drawn region."""
ORIGIN_KEY = "labelled by"
GATED, GATED_UNCONFIRMED = "gating", "gating with unconfirmed thresholds"
"""Its values, where a model found the cells and marker rules classed them."""
MAX_PICTURE_BYTES = 500_000_000
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_AS_STORED = cv2.IMREAD_IGNORE_ORIENTATION


@dataclass(frozen=True)
class Labels:
    """The nuclei of one image, in its own pixels. A pixel's centre is at +0.5."""

    xy_px: NDArray[np.float64]
    names: Sequence[str]
    """Each one's class; empty if it is unknown."""
    instances: NDArray[np.int32] | None = None
    """Nucleus `n` has the number `n + 1`. One that was only clicked has no pixels."""
    known: NDArray[np.bool_] | None = None
    """Where every nucleus is labelled; None if everywhere. Labels elsewhere teach only class."""
    count: int | None = None
    """How many cells lie in `known`, if they were counted but not marked."""

    @classmethod
    def of_instances(cls, instances: NDArray, names: Mapping[int, str] | None = None) -> Labels:
        """Take a label image with any numbering, and perhaps a class for each number."""
        rows, xy, numbers = label_centres(instances)
        return cls(xy, [(names or {}).get(int(number), "") for number in numbers], rows)

    @property
    def outlined(self) -> int:
        """How many have an outline."""
        return (
            0
            if self.instances is None
            else int(np.count_nonzero(np.bincount(self.instances.ravel())[1:]))
        )

    def without(self, unwanted: Callable[[str], bool]) -> Labels:
        """Turn the labels of some classes into background."""
        kept = np.array([not (name and unwanted(name)) for name in self.names], bool)
        numbers = np.append(0, np.cumsum(kept) * kept).astype(np.int32)
        return replace(
            self,
            xy_px=self.xy_px[kept],
            names=list(compress(self.names, kept)),
            instances=None if self.instances is None else numbers[self.instances],
        )

    def is_known(self, xy_px: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Mark the points that lie where every nucleus is labelled."""
        return within(self.known, xy_px)


def within(mask: NDArray[np.bool_] | None, xy_px: NDArray[np.floating]) -> NDArray[np.bool_]:
    if mask is None:
        return np.ones(len(xy_px), bool)
    x, y = np.clip(xy_px, 0, np.array(mask.shape[::-1]) - 1).astype(int).T
    return mask[y, x]


@dataclass(frozen=True)
class LabelledImage:
    """Pixels and labels load on demand, so a dataset of any size fits in memory."""

    id: str
    patient: str
    pixel_size_um: float
    rgb: Callable[[], Rgb]
    labels: Callable[[], Labels]
    split: str = TRAIN
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Keys are in lower case."""
    stains: Stains | None = None
    """Its project's stain vectors."""

    def without(self, unwanted: Callable[[str], bool]) -> LabelledImage:
        return replace(self, labels=lambda: self.labels().without(unwanted))


def read_picture(path: Path, flags: int = cv2.IMREAD_COLOR_RGB | _AS_STORED) -> NDArray:
    data = np.frombuffer(read_limited(path, MAX_PICTURE_BYTES), np.uint8)
    picture = cv2.imdecode(data, flags) if len(data) else None
    if picture is None:
        raise QpcellsError(f"{path} is not a readable picture. Copy the dataset again.")
    return picture


def read_rgb(path: Path) -> Rgb:
    """Read a picture for a network. One channel on a dark ground is taken as fluorescence."""
    picture = read_picture(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | _AS_STORED)
    if picture.ndim == 2 and (picture.dtype != np.uint8 or np.median(picture) < 128):
        return as_picture(Brightness.of(picture).shares(picture))
    return (
        read_picture(path)
        if picture.ndim == 2 or picture.itemsize > 1
        else picture[..., ::-1].copy()
    )


def split_named(words: Sequence[str]) -> str:
    """Tell a split from folder names or a manifest's cell; the last word that says one counts."""
    for word in reversed([word.casefold() for word in words]):
        for mark, split in (("test", TEST), ("val", VALIDATION), ("train", TRAIN)):
            if (
                word.startswith(mark)
                or f" {mark}" in word.replace("_", " ")
                or f"{mark}data" in word
            ):
                return split
    return TRAIN
