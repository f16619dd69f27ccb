"""What a report shows of one slide: maps, hotspots, galleries and quality flags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.analysis.quality import picture_flags
from qpcells.core.cells import CONFIDENCE, DETECTION_SCORE, TILE, CellIndex, Cells
from qpcells.core.classes import UNCLASSIFIED, class_colour
from qpcells.core.images import ImageType
from qpcells.core.objects import Annotation, Colour, Plane
from qpcells.core.pixels import Rgb
from qpcells.core.raster import paint_shapes
from qpcells.core.regions import HOTSPOT, Locator, has_class
from qpcells.inference.scoring import ImageScores
from qpcells.markers.names import nuclear_channels
from qpcells.projects.qpdata.document import DataFile
from qpcells.reports.maps import density_map, draw_ring, fitted
from qpcells.reports.pictures import data_address, strip
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import Coarse, Overview, read_coarse, tissue_boxes
from qpcells.slides.slide import Slide
from qpcells.slides.tissue import inked_share

_THUMBNAIL_PX, _MAP_PX, _HOTSPOT_PX, _CELL_PX, _CELL_UM = 900, 330, 900, 80, 24
_MOST_MAPS, _MOST_GALLERIES, _MOST_HOTSPOTS, _GALLERY = 9, 20, 3, 10


@dataclass
class SlidePictures:
    slide: Slide
    data: DataFile
    scores: ImageScores
    colours: Mapping[str, Colour]

    def __post_init__(self) -> None:
        seen, planes = self.slide.description, list(self.scores.ground)
        assert seen.pixel_size
        self._size, self._plane = (
            seen.pixel_size,
            seen.default_plane if seen.default_plane in planes or not planes else planes[0],
        )
        self._glowing = not seen.is_colour or self.data.image_type is ImageType.FLUORESCENCE
        self._read = (
            NuclearSignal(self.slide, nuclear_channels(None, seen.channels)).read
            if self._glowing
            else self.slide.read
        )
        self._coarse = read_coarse(self.slide, self._read, self._plane, 1)

    def _ground(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        seen, ground = (
            self.slide.description,
            self.scores.ground.get(self._plane, shapely.Polygon()),
        )
        scaled = shapely.transform(
            ground, lambda xy: xy * (shape[1] / seen.width, shape[0] / seen.height)
        )
        return paint_shapes(np.array([scaled], object), *shape[:2]) > 0

    def flags(self) -> list[str]:
        if self._glowing:
            return []
        overview, scale = Overview(*self._coarse), self.slide.scale(0.5)
        where = self._ground(overview.rgb.shape) & (np.ptp(overview.rgb, axis=2) > 10)
        boxes = tissue_boxes(self.slide, scale, 32, 192, Coarse(where, *self._coarse[1:]))
        flags = list(
            picture_flags(
                [self.slide.read(scale, self._plane, *box) for box in boxes], inked_share(overview)
            )
        )
        stated, judged = self.data.image_type, overview.judge_type()
        if stated and judged not in (None, stated):
            flags.append(
                f"Odd stain: it is set as {stated.label}, but its colours are those of "
                f"{judged.label}."
            )
        return flags

    def thumbnail(self, annotations: Sequence[Annotation]) -> str:
        picture, seen = fitted(self._coarse.pixels, _THUMBNAIL_PX), self.slide.description
        scale = picture.shape[1] / seen.width, len(picture) / seen.height
        for annotation in (a for a in annotations if a.plane == self._plane):
            colour = annotation.colour or class_colour(
                annotation.class_name, {"": (255, 0, 0), **self.colours}
            )
            for ring in shapely.get_rings(shapely.get_parts(annotation.shape)):
                draw_ring(picture, shapely.get_coordinates(ring) * scale, colour, 2)
        return data_address(picture, 80)

    def maps(self) -> list[dict[str, Any]]:
        picture, seen, cells = (
            fitted(self._coarse.pixels, _MAP_PX),
            self.slide.description,
            self.scores.cells,
        )
        scale, ground = (
            np.array([picture.shape[1] / seen.width, len(picture) / seen.height]),
            self._ground(picture.shape),
        )
        counts, maps, here = cells.class_counts(), [], (cells.planes == self._plane).all(axis=1)
        for name in sorted(counts, key=lambda name: -counts[name])[:_MOST_MAPS]:
            xy = cells.xy_px[here & (cells.class_index == cells.class_names.index(name))] * scale
            rgb, top = density_map(picture, xy, ground, math.prod(self._size / scale) / 1e6)
            maps.append(
                {"name": name or UNCLASSIFIED, "top": top, "picture": data_address(rgb, 85)}
            )
        return maps

    def close_ups(self, annotations: Sequence[Annotation]) -> dict[str, Any]:
        """Return the hotspots with their cells' outlines, and galleries of single cells."""
        index, rng = self.data.index, np.random.default_rng(0)
        usable, locator = (index.kinds != TILE) & np.isfinite(index.xy_px[:, 0]), Locator(index)
        spots = [a for a in annotations if has_class(a, HOTSPOT)][:_MOST_HOTSPOTS]
        counts = index.take(usable).class_counts()
        galleries = {
            name or UNCLASSIFIED: rng.permutation(
                np.flatnonzero(usable & (index.class_index == index.class_names.index(name)))
            )[:_GALLERY]
            for name in sorted(counts, key=lambda name: -counts[name])[:_MOST_GALLERIES]
        }
        sureness = np.concatenate(
            [
                c.measurement(CONFIDENCE) * c.measurement(DETECTION_SCORE)
                for c in self.data.batches()
            ]
        )
        least_sure = np.argsort(np.where(usable, sureness, np.nan))[
            : min(_GALLERY, np.isfinite(sureness).sum())
        ]
        wanted = locator.in_any(spots)
        wanted[np.concatenate([least_sure, *galleries.values()])] = True
        cells, places = self.data.cells_at(wanted), np.cumsum(wanted) - 1

        def gallery(rows: NDArray[np.intp]) -> str | None:
            return strip([self._one_cell(cells.take(at)) for at in places[rows][:, None]], _CELL_PX)

        return {
            "hotspots": [
                {"name": a.name, "picture": self._hotspot(a, cells.take(places[locator.inside(a)]))}
                for a in spots
            ],
            "galleries": {name: gallery(rows) for name, rows in galleries.items()},
            "least_sure": gallery(least_sure),
            "least_sure_classes": [
                index.class_names[at] or UNCLASSIFIED for at in index.class_index[least_sure]
            ],
        }

    def _outlined(
        self, centre: NDArray, side_um: float, side_px: int, plane: Plane, cells: Cells
    ) -> tuple[Rgb, NDArray, NDArray]:
        """Also return the corner and the factors that take the image's pixels to the picture's."""
        scale = self.slide.scale(side_um / side_px)
        corner = np.round(centre / scale.step_px - side_px / 2).astype(int)
        rgb, step = (
            self._read(scale, plane, int(corner[0]), int(corner[1]), side_px, side_px).copy(),
            np.array(scale.step_px),
        )
        rings = np.split(cells.outlines.vertices / step - corner, cells.outlines.offsets[1:-1])
        for ring, at in zip(rings, cells.index.class_index, strict=False):
            draw_ring(
                rgb,
                ring,
                class_colour(cells.index.class_names[at], {"": (255, 0, 0), **self.colours}),
            )
        return rgb, corner, step

    def _one_cell(self, cell: Cells) -> Rgb:
        index: CellIndex = cell.index
        return self._outlined(
            index.xy_px[0], _CELL_UM, _CELL_PX, Plane(*index.planes[0].tolist()), cell
        )[0]

    def _hotspot(self, spot: Annotation, cells: Cells) -> str:
        low, high = np.reshape(spot.shape.bounds, (2, 2))
        side_um = 1.08 * max((high - low) * self._size)
        rgb, corner, step = self._outlined(
            (low + high) / 2, side_um, _HOTSPOT_PX, spot.plane, cells
        )
        draw_ring(rgb, shapely.get_coordinates(spot.shape) / step - corner, (0, 0, 0), 2)
        return data_address(rgb, 75)
