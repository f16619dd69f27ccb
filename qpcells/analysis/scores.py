"""The scores of one region, from the cells whose centroids lie in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.densest import fullest, radius_of
from qpcells.core.classes import UNCLASSIFIED, class_parts
from qpcells.core.threads import in_order

AREA = "Area analysed mm^2"
ALL = "Cells"
_DISTANCE_CLASSES, _DISTANCE_SAMPLE = 6, 1000

Mask = NDArray[np.bool_]


class Score(NamedTuple):
    name: str
    """As in QuPath's table, after our prefix."""
    kind: str
    class_name: str
    value: float
    denominator: float | None = None
    of: str = ""
    """The name under which the denominator is shown."""


def _words(name: str) -> set[str]:
    return {part.casefold().removesuffix("s").removesuffix(" cell") for part in class_parts(name)}


def is_lymphocyte(name: str) -> bool:
    return "lymphocyte" in _words(name)


def is_tumour(name: str) -> bool:
    return bool(_words(name) & {"tumor", "tumour", "neoplastic"})


def is_epithelial(name: str) -> bool:
    return bool(_words(name) & {"epithelial", "epithelium"})


def class_groups(names: Sequence[str]) -> dict[str, Mask]:
    """Return which classes each shown name covers: itself, or as a base all derived from it."""
    groups = {name or UNCLASSIFIED: np.array([n == name for n in names]) for name in sorted(names)}
    chains = [class_parts(name) for name in names]
    for base in sorted({": ".join(chain[:n]) for chain in chains for n in range(1, len(chain))}):
        members = np.array([f"{name}: ".startswith(f"{base}: ") for name in names])
        if members.sum() > 1:
            groups[f"{base} (base)"] = members
    return groups


@dataclass(frozen=True)
class Population:
    """The cells of one plane of an image."""

    xy_um: NDArray[np.float64]
    classes: NDArray[np.int32]
    names: Sequence[str]
    analysed: Mask
    in_tumour: Mask | None
    """None if no region is marked as tumour, and likewise below."""
    in_epithelium: Mask | None

    @cached_property
    def groups(self) -> dict[str, Mask]:
        return class_groups(self.names)

    def of_classes(self, wanted: Sequence[bool] | Mask) -> Mask:
        return np.array(wanted, bool)[self.classes]

    @cached_property
    def _lymphocytes(self) -> Mask:
        return self.of_classes([*map(is_lymphocyte, self.names)])

    @cached_property
    def _epithelial(self) -> Mask:
        return self.of_classes([is_epithelial(name) or is_tumour(name) for name in self.names])

    @cached_property
    def _infiltrating(self) -> Mask:
        return self._lymphocytes | self.of_classes(["plasma" in _words(n) for n in self.names])

    @cached_property
    def _tumour(self) -> Mask | None:
        """An epithelial cell counts as malignant only where a person outlined tumour."""
        named = self.of_classes([*map(is_tumour, self.names)])
        if self.in_tumour is None or not self._epithelial.any():
            return named if named.any() else None
        return named | (self._epithelial & self.in_tumour)

    def scores(self, rows: NDArray[np.intp], area_mm2: float, field_mm2: float) -> Iterator[Score]:
        """Counts are of all `rows`, as QuPath's are. All else is of those on analysed ground."""
        kept = rows[self.analysed[rows]]
        classes = self.classes[kept]
        stored, counted = (
            np.bincount(own, minlength=len(self.names)) for own in (self.classes[rows], classes)
        )
        yield Score(AREA, "area", "", area_mm2)
        if len(kept) < len(rows):
            yield Score("Num outside the area analysed", "count", "", len(rows) - len(kept))
        groups = {ALL: np.ones(len(self.names), bool), **self.groups}
        for name, members in groups.items():
            yield Score(f"Num {name}", "count", name, int(stored[members].sum()))
            yield Score(
                f"{name} per mm^2",
                "density",
                name,
                counted[members].sum() / area_mm2,
                area_mm2,
                AREA,
            )
        yield from self._ratios(kept)
        for name, members in self.groups.items() if area_mm2 >= field_mm2 else ():
            places = self.xy_um.take(kept.compress(members.take(classes)), axis=0)
            peak = fullest(places, radius_of(field_mm2))
            yield Score(
                f"{name} in the fullest field",
                "fullest field",
                name,
                peak,
                field_mm2,
                "Field area mm^2",
            )

    def _ratios(self, kept: NDArray[np.intp]) -> Iterator[Score]:
        def share(name: str, part: int, whole: int, of: str) -> Iterator[Score]:
            if whole:
                yield Score(name, "ratio", "", 100 * part / whole, whole, of)

        # Where only lymphocytes were looked for, they are no share of anything.
        if not any(map(is_lymphocyte, self.names)) or all(map(is_lymphocyte, self.names)):
            return
        immune = int(self._infiltrating[kept].sum())
        yield from share("TILs % of all cells (etTILs)", immune, len(kept), "Num cells analysed")
        if self._tumour is not None:
            tumour = int(self._tumour[kept].sum())
            yield Score("Num tumor cells", "count", "tumor cells", tumour)
            if tumour:
                yield from share(
                    "TILs % of TILs and tumor cells (eTILs)",
                    immune,
                    immune + tumour,
                    "Num TILs and tumor cells",
                )
            yield from share(
                "TILs % of non-tumor cells (esTILs)",
                immune,
                len(kept) - tumour,
                "Num non-tumor cells",
            )
        if self.in_epithelium is not None:
            within = kept[self.in_epithelium[kept]]
            lymphocytes, epithelial = (
                int(m[within].sum()) for m in (self._lymphocytes, self._epithelial)
            )
            yield from share(
                "Intraepithelial lymphocytes per 100 epithelial cells",
                lymphocytes,
                epithelial,
                "Num epithelial cells in epithelium",
            )

    def distances(self, regions: Sequence[NDArray[np.intp]]) -> list[list[Score]]:
        """Give each region its classes' median distances to the nearest cell of each other class.

        That cell may lie outside the region. All regions are done at once, since there may be many.
        """
        counts = np.bincount(self.classes, minlength=len(self.names)) * np.array(
            [bool(n) for n in self.names]
        )
        common = sorted(
            k for k in np.argsort(-counts, kind="stable")[:_DISTANCE_CLASSES].tolist() if counts[k]
        )
        scores: list[list[Score]] = [[] for _ in regions]
        if len(common) < 2 or not regions:
            return scores
        from scipy.spatial import KDTree  # slow to import

        samples = []
        for number, rows in enumerate(regions):
            classes = np.where(self.analysed[rows], self.classes[rows], -1)
            owns = ((kind, rows[classes == kind]) for kind in common)
            samples += [
                (number, kind, own[:: -(-len(own) // _DISTANCE_SAMPLE)])
                for kind, own in owns
                if len(own)
            ]
        asked, ends = (
            np.concatenate([np.empty(0, int), *(rows for *_, rows in samples)]),
            np.cumsum([len(rows) for *_, rows in samples]),
        )

        def nearest(other: int) -> NDArray[np.float64]:
            places = self.xy_um.compress(self.classes == other, axis=0)
            tree = KDTree(places, 32, balanced_tree=False, compact_nodes=False)
            return tree.query(self.xy_um[asked])[0]

        for other, all_apart in zip(common, in_order(nearest, common), strict=True):
            for (number, kind, _), apart in zip(samples, np.split(all_apart, ends), strict=False):
                if kind != other:
                    apart.sort()
                    median = (apart[len(apart) // 2] + apart[(len(apart) - 1) // 2]) / 2
                    name = f"Median distance from {self.names[kind]} to {self.names[other]} µm"
                    scores[number].append(
                        Score(name, "distance", self.names[kind], median, len(apart))
                    )
        return scores
