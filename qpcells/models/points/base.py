"""What the point detectors share: the three-class pattern, peak finding, and discs as outlines."""

from typing import ClassVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from qpcells.models.compact.layout import RAY_DIRECTIONS
from qpcells.models.finding import Finder, Nuclei

BACKGROUND, BODY, MEMBRANE = range(3)
UNLABELLED = -1
BODY_UM, MEMBRANE_UM = 2.4, 2.88
SMOOTHING_UM, PEAK_RADIUS_UM = 1.0, 2.9
_TOLERANCE_UM = 1e-4  # at 0.24 µm a pixel, the radii are whole pixels

Points = tuple[NDArray[np.float64], NDArray[np.float32]]
"""(N, 2) places, with a pixel's centre at +0.5, and their scores."""


class PointNetwork(Finder):
    """Finds one class of cell, and learns it from points."""

    pixel_size_um: ClassVar[float] = 0.49
    draws_outlines = False
    least_threshold: ClassVar[float] = 0
    largest_tile_px: int | None = 1024

    def targets(self, xy_px: NDArray[np.float32], known: NDArray[np.bool_]) -> list[NDArray]:
        """Return what `loss` needs for a square crop, in which `known` is fully labelled."""
        raise NotImplementedError

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        raise NotImplementedError

    def points(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> Points:
        """Search one tile, margin and all. `corner_px` is its first pixel's place in the slide."""
        raise NotImplementedError

    def find(self, rgb: Tensor, threshold: float, corner_px: tuple[int, int]) -> list[Nuclei]:
        x, margin, found = self.normalised(rgb), self.margin_px, []
        disc = RAY_DIRECTIONS * MEMBRANE_UM / self.pixel_size_um
        for tile in x.split(1):
            xy, score = self.points(tile, threshold, (corner_px[0] - margin, corner_px[1] - margin))
            xy, core = xy - margin, np.array(x.shape[:1:-1]) - 2 * margin
            kept = ((xy >= 0) & (xy < core)).all(axis=1)
            whole, part = np.divmod(xy[kept], 1)
            sure = np.ones((len(whole), 1), np.float32)
            found.append(Nuclei(whole.astype(np.int64), part[:, None] + disc, score[kept], sure))
        return found

    def initialise(self) -> None:
        """Give every layer He's initialisation, and the last a small one."""
        kinds = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
        layers = [module for module in self.modules() if isinstance(module, kinds)]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        layers[-1].weight.data *= 0.1


def squared_distances(xy_px: NDArray, axis_px: NDArray) -> NDArray[np.float32]:
    """Return (points + 2, rows, columns) for a square grid; the two extra lie far away."""
    xy = np.vstack([xy_px, np.full((2, 2), -1e4)]).astype(np.float32)
    dx2, dy2 = ((axis_px.astype(np.float32) - xy[:, at, None]) ** 2 for at in (0, 1))
    return dy2[:, :, None] + dx2[:, None]


def pixel_classes(xy_px: NDArray, axis_px: NDArray, pixel_size_um: float) -> NDArray[np.int64]:
    """Draw a body and a membrane around each point; where two bodies meet lies membrane."""
    nearest: NDArray
    second: NDArray
    nearest = second = np.full((len(axis_px),) * 2, np.inf, np.float32)
    for squared in squared_distances(xy_px, axis_px):
        second = np.minimum(second, np.maximum(nearest, squared))
        nearest = np.minimum(nearest, squared)
    nearest, second = np.sqrt(nearest) * pixel_size_um, np.sqrt(second) * pixel_size_um
    body = (nearest <= BODY_UM + _TOLERANCE_UM) & (second - nearest >= MEMBRANE_UM - BODY_UM)
    return np.select([body, nearest <= MEMBRANE_UM + _TOLERANCE_UM], [BODY, MEMBRANE], BACKGROUND)


def pixel_loss(logits: Tensor, classes: Tensor) -> Tensor:
    total = functional.cross_entropy(
        logits.float(), classes, ignore_index=UNLABELLED, reduction="sum"
    )
    return total / torch.count_nonzero(classes != UNLABELLED).clamp(min=1)


def peaks(heights: NDArray[np.float32], step_um: float, threshold: float) -> Points:
    """Find the local maxima of a map, one for each plateau."""
    radius = PEAK_RADIUS_UM / step_um
    y, x = np.ogrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1]
    highest = cv2.dilate(heights, (np.hypot(x, y) <= radius).astype(np.uint8))
    tops = (heights == highest) & (heights >= threshold)
    count, plateaus, _, centres = cv2.connectedComponentsWithStats(tops.astype(np.uint8))
    scores = np.zeros(count, np.float32)
    scores[np.asarray(plateaus, np.int32)[tops]] = heights[tops]
    return np.asarray(centres[1:], np.float64) + 0.5, scores[1:]


def body_peaks(logits: Tensor, step_um: float, threshold: float) -> Points:
    """Smooth one (3, H, W) map's probability of a body, and find its peaks."""
    body = logits.float().softmax(dim=0)[BODY].cpu().contiguous().numpy()
    smooth = cv2.GaussianBlur(body, (0, 0), SMOOTHING_UM / step_um)
    return peaks(np.asarray(smooth, np.float32), step_um, threshold)
