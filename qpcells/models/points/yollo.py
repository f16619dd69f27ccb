"""YOLLO: a reduced YOLO with one box of a fixed size in each grid cell."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qpcells.core.compiled import compiled
from qpcells.models.points import base

CELL_PX, BOX_PX = 8, 12
_CORRECT_IOU, _SUPPRESSING_IOU = 0.5, 0.1
_COORDINATE_WEIGHT = 5
_WIDTHS = (32, 64, 128, 256, 512, 512, 448)
_NEIGHBOURS = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]


def _overlap_at(iou: float) -> float:
    """Return the area that two boxes share when they have that IoU."""
    return 2 * BOX_PX**2 * iou / (1 + iou)


class Yollo(base.PointNetwork):
    margin_px = 80
    least_threshold = 0.2

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for number, (inputs, outputs) in enumerate(pairwise((3, *_WIDTHS))):
            layers += [
                nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.LeakyReLU(0.1, inplace=True),
                *([nn.MaxPool2d(2)] if number < 3 else []),
            ]
        self.body, self.head = nn.Sequential(*layers), nn.Conv2d(_WIDTHS[-1], 3, 1)
        self.initialise()
        assert self.head.bias is not None
        self.head.bias.data[2] = -2

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of x and y within each cell, and of the confidence."""
        return self.head(self.body(x))

    def targets(self, xy_px: NDArray[np.float32], known: NDArray[np.bool_]) -> list[NDArray]:
        """Return each cell's point as shares of the cell, NaN if it has none, and the mask."""
        side = len(known) // CELL_PX
        cells, shares = np.divmod(xy_px[((xy_px >= 0) & (xy_px < len(known))).all(1)] / CELL_PX, 1)
        grid = np.full((2, side, side), np.nan, np.float32)
        for row in np.argsort(-np.hypot(*(shares - 0.5).T)):  # the most central comes last
            grid[:, int(cells[row, 1]), int(cells[row, 0])] = shares[row]
        return [grid, known[CELL_PX // 2 :: CELL_PX, CELL_PX // 2 :: CELL_PX]]

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        true, known = targets
        place, confidence = output[:, :2].float().sigmoid(), output[:, 2].float().sigmoid()
        occupied, side = ~true[:, 0].isnan(), true.shape[-1]
        # A correct box is under a cell away from its point, so only neighbours can excuse one.
        around = nn.functional.pad(true, (1, 1, 1, 1), value=torch.nan)
        excused = torch.zeros_like(occupied)
        for dx, dy in _NEIGHBOURS:
            theirs = around[..., 1 + dy : 1 + dy + side, 1 + dx : 1 + dx + side]
            apart = theirs + place.new_tensor([dx, dy])[:, None, None] - place.detach()
            shared = (BOX_PX - CELL_PX * apart.abs()).clamp(min=0).prod(dim=1)
            excused |= shared >= _overlap_at(_CORRECT_IOU)
        misplaced = (place - true.nan_to_num()).square().sum(dim=1)
        errors = torch.where(
            occupied,
            _COORDINATE_WEIGHT * misplaced + (confidence - 1).square(),
            confidence.square() * ~excused,
        )
        return (errors * known).sum() / len(output)

    def points(self, x: Tensor, threshold: float, corner_px: tuple[int, int]) -> base.Points:
        along, down, confidence = self(x)[0].float().sigmoid().cpu().numpy()
        rows, columns = np.indices(confidence.shape)
        xy = np.stack([columns + along, rows + down], axis=2).astype(np.float64) * CELL_PX
        kept = suppress(xy, confidence, max(threshold, self.least_threshold))
        return xy[kept], confidence[kept]


def suppress(xy_px: NDArray, confidence: NDArray, threshold: float) -> NDArray[np.bool_]:
    """Mark the boxes of a grid that non-maximum suppression keeps."""
    order = np.argsort(-confidence, axis=None, kind="stable")
    best_first = order[: np.count_nonzero(confidence >= threshold)]
    return _greedy(xy_px, best_first, _overlap_at(_SUPPRESSING_IOU))


@compiled
def _greedy(xy_px: NDArray, best_first: NDArray, most_shared: float) -> NDArray[np.bool_]:
    height, width, _ = xy_px.shape
    kept = np.zeros((height, width), np.bool_)
    for index in best_first:
        row, column, shared = index // width, index % width, 0.0
        for y in range(max(row - 2, 0), min(row + 3, height)):
            for x in range(max(column - 2, 0), min(column + 3, width)):
                if kept[y, x]:
                    wide = BOX_PX - abs(xy_px[y, x, 0] - xy_px[row, column, 0])
                    tall = BOX_PX - abs(xy_px[y, x, 1] - xy_px[row, column, 1])
                    shared = max(shared, max(wide, 0) * max(tall, 0))
        kept[row, column] = shared <= most_shared
    return kept
