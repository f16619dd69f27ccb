"""From HoVer-Net's maps to nuclei."""

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from qpcells.models.finding import Nuclei, nuclei_of_labels

FOREGROUND = 0.5
_LEAST_PX, _SOBEL_PX, _EDGE = 10, 21, 0.4


def _unit(values: NDArray) -> NDArray[np.float32]:
    return np.asarray(cv2.normalize(values, None, 0, 1, cv2.NORM_MINMAX, cv2.CV_32F))  # type: ignore[call-overload]


def _components(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Number the connected pieces, without the small ones."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    large = stats[:, cv2.CC_STAT_AREA] >= _LEAST_PX
    return (np.arange(len(large), dtype=np.int32) * large)[np.asarray(labels, np.int32)]


def separate(nucleus: NDArray[np.float32], across: NDArray, down: NDArray) -> NDArray[np.int32]:
    """Label nuclei, from their probability and the two maps of distance to their centres."""
    from skimage.segmentation import watershed  # slow to import

    inside = _components(nucleus >= FOREGROUND) > 0
    slopes = (
        1 - _unit(cv2.Sobel(_unit(values), cv2.CV_32F, dx, 1 - dx, ksize=_SOBEL_PX))
        for dx, values in ((1, across), (0, down))
    )
    edge = np.maximum(*slopes) * inside
    outside = np.pad(~inside | (edge >= _EDGE), 1, constant_values=True).view(np.uint8)
    cv2.floodFill(outside, None, (0, 0), (2,))  # type: ignore[call-overload]
    filled = (outside[1:-1, 1:-1] != 2).view(np.uint8)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    markers = _components(cv2.morphologyEx(filled, cv2.MORPH_OPEN, disc) > 0)
    depth = -np.asarray(cv2.GaussianBlur((1 - edge) * inside, (3, 3), 0), np.float32)
    return watershed(depth, markers, mask=inside).astype(np.int32)


def decode(output: Tensor, margin_px: int, enlarge: float, threshold: float) -> Nuclei:
    """Find the nuclei in the core of one tile's output. Confidence is the mean over a nucleus."""
    nucleus, (across, down) = output[:2].softmax(dim=0)[1].numpy(), output[2:4].numpy()
    maps = [np.ascontiguousarray(plane) for plane in (nucleus, across, down)]
    if enlarge != 1:
        maps = [np.asarray(cv2.resize(m, None, fx=enlarge, fy=enlarge), np.float32) for m in maps]
    labels = cv2.resize(separate(*maps), nucleus.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    # The background is left out, so a nucleus always gets its best real type.
    types = output[5:].softmax(dim=0).numpy() if len(output) > 4 else np.ones_like(nucleus)[None]
    return nuclei_of_labels(np.asarray(labels, np.int32), margin_px, nucleus, types, threshold)
