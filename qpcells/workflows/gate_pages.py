"""What `gate` shows of each threshold: a histogram, and the cells nearest to the cut."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import Cells
from qpcells.core.errors import QpcellsError
from qpcells.core.objects import Plane
from qpcells.core.pixels import Rgb
from qpcells.core.regions import USUAL_PIXEL
from qpcells.inference.gating import SetGate
from qpcells.markers.names import distinct, find_marker, nuclear_channels
from qpcells.markers.proposing import sample_of
from qpcells.projects.qpdata.document import DataFile
from qpcells.reports.gating import THUMB_PX, Histogram, thumbnail
from qpcells.reports.pictures import strip
from qpcells.slides.slide import Scale, Slide

_SAMPLES, _SIDE_UM = 6, 24


def _nearest(means: NDArray[np.float32], threshold: float) -> dict[str, NDArray[np.intp]]:
    sides = {"Just below": means < threshold, "Just above": means >= threshold}
    chosen = {}
    for side, mask in sides.items():
        rows = np.flatnonzero(mask)
        if len(rows) > _SAMPLES:
            rows = rows[np.argpartition(np.abs(means[rows] - threshold), _SAMPLES)[:_SAMPLES]]
        chosen[side] = rows[np.argsort(means[rows])]
    return chosen


def _thumbnail(
    slide: Slide, cell: Cells, channel: int, nuclear: int | None, gate: SetGate, floor: float
) -> Rgb:
    """The threshold is drawn at a third of full brightness."""
    size = np.ceil(_SIDE_UM / np.array(slide.description.pixel_size or USUAL_PIXEL)).astype(int)
    corner = (cell.index.xy_px[0] - size / 2).astype(int)
    where: tuple = (
        Scale((1.0, 1.0), 0),
        Plane(*cell.index.planes[0].tolist()),
        *corner.tolist(),
        *size.tolist(),
    )
    marker = (slide.read_channel(channel, *where) - np.float64(floor)) / (
        3 * (gate.threshold - floor) or 1
    )
    nuclei = (
        np.zeros_like(marker)
        if nuclear is None
        else np.nan_to_num(slide.read_channel(nuclear, *where).astype(float))
    )
    return thumbnail(
        marker, (nuclei - nuclei.min()) / (np.ptp(nuclei) or 1), cell.outlines.vertices - corner
    )


def gate_views(
    data: DataFile,
    rows: NDArray[np.intp],
    means: Mapping[str, NDArray[np.float32]],
    gates: Sequence[SetGate],
    slide: Slide | None,
) -> dict[str, dict[str, Any]]:
    """`means` are of the image's cells at `rows`. With no slide there are no pictures."""
    names, nuclear = distinct(slide.description.channels) if slide else [], None
    with suppress(QpcellsError):
        nuclear = nuclear_channels(None, names)[0] if names else None
    nearest = {gate.marker: _nearest(means[gate.marker], gate.threshold) for gate in gates}
    wanted = np.unique(
        rows[np.concatenate([r for sides in nearest.values() for r in sides.values()])]
    )
    cells, views = data.cells_at(np.isin(np.arange(len(data.index)), wanted)) if slide else None, {}
    for gate in gates:
        values, channel, pictures = (
            sample_of(means[gate.marker]),
            find_marker(gate.channel, names),
            {},
        )
        floor = min(float(values[len(values) // 100]), gate.threshold)
        for side, own in nearest[gate.marker].items():
            if slide and cells and channel is not None:
                places = np.searchsorted(wanted, rows[own])
                pictures[side] = strip(
                    [
                        _thumbnail(slide, cells.take(at), channel, nuclear, gate, floor)
                        for at in places[:, None]
                    ],
                    THUMB_PX,
                )
        views[gate.marker] = {"histogram": Histogram.of(values, gate.threshold), "cells": pictures}
    return views
