"""What is measured in a cell: a brightfield image's stains, or a fluorescence image's channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.compartments import NAMES, Compartments
from qpcells.analysis.measurements import density_tables
from qpcells.core.cells import Cells
from qpcells.core.errors import QpcellsError
from qpcells.core.objects import Plane
from qpcells.core.stains import Stains
from qpcells.markers.names import distinct, nuclear_channels, require_channel
from qpcells.slides.slide import Scale, Slide

STAIN_SAMPLE_UM = 0.5
_REACH_UM = 4200  # beyond the largest tile; a detection that spans more is measured in part


@dataclass(frozen=True)
class ChannelRequest:
    nuclear: str | None = None
    measured: Sequence[str] = ()
    """With none, all."""
    subtract: str | None = None
    subtract_factor: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.subtract_factor <= 100:
            raise QpcellsError(
                f"--subtract-factor {self.subtract_factor:g} is not between 0 and 100. The usual "
                "one is 1."
            )


@dataclass(frozen=True)
class Channels:
    names: Sequence[str]
    nuclear: Sequence[int]
    measured: Sequence[int]
    background: int | None
    background_factor: float
    matches: Sequence[tuple[str, str]]
    """What the user wrote, and the channel that it was taken for."""

    @classmethod
    def of(
        cls, channels: Sequence[str], request: ChannelRequest, need_nuclear: bool = True
    ) -> Channels:
        names = distinct(list(channels))
        found = {w: require_channel(w, names) for w in (*request.measured, request.subtract) if w}
        return cls(
            names,
            nuclear_channels(request.nuclear, names) if need_nuclear else [],
            sorted({found[wanted] for wanted in request.measured}) or range(len(names)),
            found.get(request.subtract or ""),
            request.subtract_factor,
            [(wanted, names[at]) for wanted, at in found.items()],
        )


Signals = Stains | Channels
Means = dict[str, NDArray[np.floating]]
"""For each stain or channel, a row a cell and a column for each of the compartments' `NAMES`."""


def compartment_means(cells: Cells, slide: Slide, signals: Signals) -> Means:
    """Measure cells that lie near each other: channels in the slide's own pixels."""
    seen, stained = slide.description, isinstance(signals, Stains)
    scale = slide.scale(STAIN_SAMPLE_UM) if stained else Scale((1.0, 1.0), 0)
    step, plane = np.array(scale.step_px), Plane(*cells.index.planes[0].tolist())
    boxes = np.vstack([cells.outlines.bounds(), cells.nuclei.bounds()])
    if np.isnan(boxes).all():
        return {}
    centre = np.median(cells.index.xy_px, axis=0) / step
    assert seen.pixel_size
    reach = _REACH_UM / (step * seen.pixel_size)
    bounds = np.floor([np.nanmin(boxes[:, :2], 0) / step, np.nanmax(boxes[:, 2:], 0) / step + 1])
    bounds = np.clip(bounds, centre - reach, centre + reach)
    low, high = (bounds if stained else np.clip(bounds, 0, (seen.width, seen.height))).astype(int)
    if (high <= low).any():
        return {}
    box = (*low.tolist(), *(high - low).tolist())
    pixels = Compartments(cells.outlines, cells.nuclei, step, low, (box[3], box[2]))
    if isinstance(signals, Stains):
        colours = zip(
            cv2.split(slide.read(scale, plane, *box)), density_tables(signals), strict=True
        )
        densities = [pixels.means(cv2.LUT(colour, table)) for colour, table in colours]
        return signals.amounts(np.stack(densities, axis=-1))
    wanted = {*signals.measured, *([] if signals.background is None else [signals.background])}
    means = {c: pixels.means(slide.read_channel(c, scale, plane, *box)) for c in sorted(wanted)}
    if signals.background is not None:
        glow = signals.background_factor * means[signals.background]
        means |= {c: np.maximum(means[c] - glow, 0) for c in wanted - {signals.background}}
    return {signals.names[c]: means[c] for c in signals.measured}


def mean_columns(means: Means, is_cell: NDArray[np.bool_]) -> dict[str, NDArray[np.float32]]:
    """Name means as QuPath does: by compartment for a cell object, and plainly for the others."""
    columns = {}
    for name, values in means.items():
        if not is_cell.all():
            columns[f"{name}: Mean"] = np.where(is_cell, np.nan, values[:, NAMES.index("Cell")])
        if is_cell.any():
            parts = zip(NAMES, np.where(is_cell, values.T, np.nan), strict=True)
            columns |= {f"{part}: {name}: Mean": column for part, column in parts}
    return {name: values.astype(np.float32) for name, values in columns.items()}
