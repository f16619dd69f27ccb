"""Choose small fields for a person to review."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans, vq
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import CellIndex
from qpcells.core.objects import Plane

FEWEST_CELLS = 10
_MIX_WEIGHT = 6  # a sixth more of one class counts like one SD of another trait
_CLUSTERED_SQUARES = 5000


@dataclass(frozen=True)
class Candidates:
    """One image's squares. Each is clipped to the analysed area only once it is chosen."""

    image: int
    area: BaseGeometry
    plane: Plane
    bounds: NDArray[np.float64]
    shares: NDArray[np.float64]
    """How much of each square lies in the area."""
    cells: NDArray[np.int64]
    doubt: NDArray[np.float64]
    looks: NDArray[np.float64]
    """A few numbers for each square, by which unlike ones are told apart."""
    mixes: dict[str, NDArray[np.float64]]
    """The share of each predicted class."""

    @classmethod
    def of(
        cls,
        image: int,
        area: BaseGeometry,
        plane: Plane,
        side_px: NDArray,
        cells: CellIndex,
        values: NDArray,
    ) -> Candidates:
        """Lay a grid over an area. `values` has a row of the cells' doubt, then other traits."""
        first, last = np.floor(np.reshape(area.bounds, (2, 2)) / side_px).astype(int)
        columns, rows = last - first + 1
        corners = (np.mgrid[:rows, :columns].reshape(2, -1).T[:, ::-1] + first) * side_px
        # A few points in each square tell how much of it is analysed, at little cost.
        probes = corners[:, None] + (np.mgrid[:4, :4].reshape(2, -1).T + 0.5) / 4 * side_px
        shapely.prepare(area)
        shares = shapely.contains_xy(area, probes[..., 0], probes[..., 1]).mean(axis=1)
        square = ((cells.xy_px // side_px - first) @ (1, columns)).astype(int)
        counts = np.bincount(square, minlength=len(corners))
        used = shares > 0

        def mean(trait: NDArray) -> NDArray[np.float64]:
            return (np.bincount(square, trait, len(corners)) / np.maximum(counts, 1))[used]

        return cls(
            image,
            area,
            plane,
            bounds=np.hstack([corners, corners + side_px])[used],
            shares=shares[used],
            cells=counts[used],
            doubt=mean(values[0]),
            looks=np.column_stack([*map(mean, values[1:]), np.log1p(counts[used])]),
            mixes={name: mean(cells.class_index == n) for n, name in enumerate(cells.class_names)},
        )


def random_squares(shares: NDArray[np.float64], count: int, seed: int) -> NDArray[np.intp]:
    """Draw squares with chances in proportion to their area, whatever the model thinks of them."""
    count = min(count, int(np.count_nonzero(shares)))
    return (
        np.random.default_rng(seed).choice(
            len(shares), count, replace=False, p=shares / shares.sum()
        )
        if count
        else np.empty(0, np.intp)
    )


def doubtful_squares(
    groups: Sequence[Candidates], free: NDArray[np.bool_], count: int
) -> list[int]:
    """Cluster the squares by their looks, and take the one of most doubt from each cluster.

    Doubt alone picks one kind of tissue over and over, and the other classes go untaught.
    """
    doubt, cells, looks = (
        np.concatenate([getattr(g, name) for g in groups]) for name in ("doubt", "cells", "looks")
    )
    names = sorted({name for group in groups for name in group.mixes})
    mixes = np.array(
        [np.concatenate([g.mixes.get(name, 0 * g.doubt) for g in groups]) for name in names]
    ).T
    images = np.concatenate([np.full(len(group.doubt), group.image) for group in groups])
    rows = np.flatnonzero(free & (cells >= FEWEST_CELLS) & (doubt > 0))
    if len(rows) <= count or not count:
        return rows[:count].tolist()
    # The mean doubt of a few cells is mostly chance, and a few cells teach little.
    worth = (doubt * cells / (cells + 3 * FEWEST_CELLS))[rows]
    features = np.hstack(
        [looks[rows] / (looks[rows].std(axis=0) + 1e-9), _MIX_WEIGHT * mixes[rows]]
    )
    sample = features[:: len(features) // _CLUSTERED_SQUARES + 1]
    clusters = vq(features, kmeans(sample, count, rng=0)[0])[0]
    chosen: list[int] = []
    for number in range(count):
        # Equal squares can leave fewer clusters than fields; then doubt alone decides.
        best = int(np.argmax(np.where(worth > 0, worth + (clusters == number) * 10, -1)))
        chosen.append(int(rows[best]))
        worth[images[rows] == images[rows[best]]] *= 0.8  # other slides teach more
        worth[best] = 0
    return chosen
