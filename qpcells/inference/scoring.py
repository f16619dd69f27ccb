"""Score an image's annotations, and derive its hotspots and margins."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.analysis import zones
from qpcells.analysis.densest import radius_of
from qpcells.analysis.scores import Population, Score, is_epithelial, is_lymphocyte, is_tumour
from qpcells.core.cells import TILE, CellIndex
from qpcells.core.classes import class_parts
from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description
from qpcells.core.objects import SCORE_PREFIX, Annotation, Plane, is_score
from qpcells.core.regions import (
    HOTSPOT,
    INVASIVE_MARGIN,
    TISSUE_CLASS,
    TUMOUR_CENTRE,
    Locator,
    Role,
    has_class,
    is_reviewed,
    role_of,
)
from qpcells.core.shapes import GRID_PX, union_of
from qpcells.inference.scope import ADDED_BY_HAND, Scope
from qpcells.markers.ihc import is_call
from qpcells.projects.edit import Edit
from qpcells.projects.record import Record

COLOURS = {HOTSPOT: (255, 60, 0), TUMOUR_CENTRE: (140, 0, 0), INVASIVE_MARGIN: (255, 160, 0)}
_MARK = "qpcells: Checksum"
_FIELDS_FOR_HOTSPOTS = 4  # on less ground than so many, every field is a hotspot
_SCORED = (Role.REGION, Role.TRAINING, Role.FIELD, Role.DERIVED)


@dataclass(frozen=True)
class ScoreSettings:
    field_mm2: float = 0.24
    margin_um: float = 500
    hotspots: int = 3
    hotspot_class: str = ""
    """With none, lymphocytes, or else positive cells."""

    def __post_init__(self) -> None:
        if not (
            0.001 <= self.field_mm2 <= 10
            and 0 <= self.margin_um <= 5000
            and 0 <= self.hotspots <= 100
        ):
            raise QpcellsError(
                "--field-area goes from 0.001 to 10 mm², --margin from 0 to 5,000 µm, and "
                "--hotspots "
                "from 0 to 100. The usual ones are 0.24, 500 and 3."
            )


class ImageScores:
    """`tissue` finds the tissue's outline, if margins need one and no annotation gives it."""

    def __init__(
        self,
        annotations: Sequence[Annotation],
        cells: CellIndex,
        record: Record,
        seen: Description,
        settings: ScoreSettings,
        tissue: Callable[[], BaseGeometry] | None,
    ) -> None:
        assert seen.pixel_size
        self._annotations, self._seen, self._size, self._settings = (
            annotations,
            seen,
            seen.pixel_size,
            settings,
        )
        self._record, self._tissue = record, tissue
        self.cells = cells if (cells.kinds != TILE).all() else cells.take(cells.kinds != TILE)
        self._locator, self._roles = (
            Locator(self.cells),
            [role_of(a, self._size) for a in annotations],
        )

    def _having(self, *roles: Role) -> list[Annotation]:
        return [a for a, role in zip(self._annotations, self._roles, strict=True) if role in roles]

    @cached_property
    def ground(self) -> dict[Plane, BaseGeometry]:
        """What was really analysed: what our runs covered, and regions that others filled."""
        covered = [
            Annotation(area, plane=plane) for plane, area in self._record.runs.ground.items()
        ]
        explained, left_out = self._locator.in_any(covered), self._having(Role.EXCLUDED)
        for region in sorted(self._having(Role.REGION, Role.TRAINING), key=lambda a: a.shape.area):
            rows = self._locator.inside(region)
            if np.count_nonzero(~explained[rows]) > ADDED_BY_HAND * explained[rows].any():
                covered.append(region)
                explained[rows] = True
            elif not len(rows) and not is_reviewed(region) and len(self._written.inside(region)):
                left_out.append(region)  # a person emptied it, which resets it
        return Scope(covered, left_out, [], []).areas(self._seen.width, self._seen.height)

    @cached_property
    def _written(self) -> Locator:
        return Locator(self._record.cells)

    def area_mm2(self, annotation: Annotation) -> float:
        if (ground := self.ground.get(annotation.plane)) is None:
            return 0
        shapely.prepare(ground)
        shape = (
            annotation.shape
            if ground.contains(annotation.shape)
            else ground.intersection(annotation.shape)
        )
        return shape.area * math.prod(self._size) / 1e6

    def _named(self, test: Callable[[str], bool], plane: Plane) -> list[Annotation]:
        return [a for a in self._having(Role.REGION) if a.plane == plane and test(a.class_name)]

    @cached_property
    def _populations(self) -> dict[Plane, tuple[Locator, Population]]:
        populations = {}
        for plane, ground in self.ground.items():
            own = (self.cells.planes[:, 0] == plane.z) & (self.cells.planes[:, 1] == plane.t)
            cells = self.cells if own.all() else self.cells.take(own)
            locator = self._locator if own.all() else Locator(cells)
            # A class that the model has, but that no cell got, counts as none and not as unknown.
            names = [*dict.fromkeys([*self._record.runs.classes, *self.cells.class_counts()])]
            within = (self._named(test, plane) for test in (is_tumour, is_epithelial))
            populations[plane] = (
                locator,
                Population(
                    cells.xy_px * self._size,
                    cells.classes_among(names),
                    names,
                    locator.in_any([Annotation(ground, plane=plane)]),
                    *(locator.in_any(regions) if regions else None for regions in within),
                ),
            )
        return populations

    def of(self, annotations: Sequence[Annotation]) -> list[list[Score]]:
        """Return each one's scores. A label, or what lies on no analysed ground, has none."""
        scores: list[list[Score]] = [[] for _ in annotations]
        for plane, (locator, population) in self._populations.items():
            areas = {
                at: area
                for at, a in enumerate(annotations)
                if a.plane == plane
                and role_of(a, self._size) in _SCORED
                and (area := self.area_mm2(a)) > 1e-9
            }
            rows = [locator.inside(annotations[at]) for at in areas]
            for (at, area), own, distances in zip(
                areas.items(), rows, population.distances(rows), strict=True
            ):
                whole = annotations[at].shape.area * math.prod(self._size) / 1e6
                part = [Score("Share analysed %", "ratio", "", 100 * area / whole, whole)] * (
                    area < 0.995 * whole
                )
                scores[at] = [
                    *population.scores(own, area, self._settings.field_mm2),
                    *part,
                    *distances,
                ]
        return scores

    def _in_um(self, shape: BaseGeometry) -> BaseGeometry:
        return shapely.transform(shape, lambda xy: xy * self._size)

    def _made(
        self, shape_um: BaseGeometry, class_name: str, name: str, plane: Plane
    ) -> Iterator[Annotation]:
        shape = shapely.make_valid(shapely.transform(shape_um, lambda xy: xy / self._size))
        parts = shapely.get_parts(shapely.get_parts(shapely.set_precision(shape, 1)))
        if len(parts := parts[shapely.area(parts) > GRID_PX]):
            yield Annotation(shapely.union_all(parts), class_name, name, plane, locked=True)

    def hotspots(self) -> Iterator[Annotation]:
        field, wanted = self._settings.field_mm2, self._settings.hotspot_class
        for plane, (_, population) in self._populations.items():
            ground = self._in_um(self.ground[plane])
            tests = (
                [
                    lambda n: (
                        has_class(Annotation(None, n), wanted)
                        or n.casefold().endswith(f": {wanted}".casefold())
                    )
                ]
                if wanted
                else [is_lymphocyte, _is_positive]
            )
            chosen = next(
                filter(any, ([test(n) for n in population.names] for test in tests)), None
            )
            if chosen and ground.area >= _FIELDS_FOR_HOTSPOTS * field * 1e6:
                xy = population.xy_um[population.of_classes(chosen) & population.analysed]
                for number, circle in enumerate(
                    zones.hotspots(xy, ground, radius_of(field), self._settings.hotspots), 1
                ):
                    yield from self._made(circle, HOTSPOT, f"Hotspot {number}", plane)

    def margins(self) -> Iterator[Annotation] | None:
        """Return None if they cannot be worked out, for want of the tissue's outline."""
        made: list[Annotation] = []
        for plane in self.ground if self._settings.margin_um else ():
            tumour = self._in_um(union_of([a.shape for a in self._named(is_tumour, plane)]))
            # A tumour that is narrower than its margin has no centre to compare that with.
            if tumour.is_empty or tumour.buffer(-self._settings.margin_um / 2).is_empty:
                continue
            drawn = [
                a.shape
                for a in self._having(Role.REGION)
                if a.plane == plane and has_class(a, TISSUE_CLASS)
            ]
            if not (drawn or self._tissue):
                return None
            tissue = self._in_um(
                shapely.union_all(drawn) if drawn or not self._tissue else self._tissue()
            )
            centre, margin = zones.centre_and_margin(tumour, tissue, self._settings.margin_um)
            made += [
                *self._made(centre, TUMOUR_CENTRE, "Tumor centre", plane),
                *self._made(margin, INVASIVE_MARGIN, "Invasive margin", plane),
            ]
        return iter(made)


def _is_positive(name: str) -> bool:
    return is_call(name) and class_parts(name)[-1].casefold() != "negative"


def _checksum(annotation: Annotation) -> float:
    shape = shapely.normalize(annotation.shape)
    text = (
        f"{annotation.name} {annotation.class_name} {tuple(annotation.plane)} {annotation.locked}"
    )
    return (
        zlib.crc32(
            shapely.get_coordinates(shape).round().astype(np.int64).tobytes()
            + text.encode(errors="replace")
        )
        % 2**24
    )


def is_renewed(annotation: Annotation, margins_known: bool) -> bool:
    """Say whether we can derive it anew, and nobody has changed it or vouched for it."""
    own = all(is_score(name) or name == _MARK for name in annotation.measurements)
    return (
        own
        and (margins_known or has_class(annotation, HOTSPOT))
        and annotation.measurements.get(_MARK) == _checksum(annotation)
        and not annotation.metadata
    )


def as_measurements(scores: Sequence[Score]) -> dict[str, float]:
    """Each denominator gets a column too. Values are rounded as QuPath may store them."""
    values = {s.name: s.value for s in scores} | {s.of: s.denominator or 0 for s in scores if s.of}
    return {SCORE_PREFIX + name: float(np.float32(value)) for name, value in values.items()}


def write_scores(
    edit: Edit,
    record: Record,
    seen: Description,
    settings: ScoreSettings,
    tissue: Callable[[], BaseGeometry] | None,
) -> None:
    """Bring the scores and derived regions up to date with all else that `edit` does."""
    annotations = [*edit.data.annotations, *edit.added_annotations]
    image = ImageScores(annotations, edit.resulting_cells(), record, seen, settings, tissue)
    margins = image.margins()
    derived = {_checksum(a): a for a in (*image.hotspots(), *(margins or ()))}
    for position, annotation in enumerate(annotations):
        if is_renewed(annotation, margins is not None) and not derived.pop(
            _checksum(annotation), None
        ):
            edit.removed_annotations.add(position)
    added = [replace(a, measurements={_MARK: mark}) for mark, a in derived.items()]
    for position, scores in enumerate(image.of([*annotations, *added])):
        if position >= len(annotations):
            edit.add_annotation(added[position - len(annotations)])
        if position not in edit.removed_annotations:
            edit.set_scores(position, as_measurements(scores))
