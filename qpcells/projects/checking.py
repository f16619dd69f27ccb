"""Prove that a newly written data file holds what it should, before it replaces the old one."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
import shapely

from qpcells.core.cells import CellIndex
from qpcells.core.ids import find_ids
from qpcells.core.objects import ROOT, Annotation, with_scores
from qpcells.core.stains import Stains
from qpcells.core.threads import in_order
from qpcells.projects.edit import Edit
from qpcells.projects.qpdata.document import IMAGE_TYPES, DataFile


def fingerprint(annotation: Annotation) -> str:
    """Spell out everything about an annotation but its ID and its place in the hierarchy."""
    a = annotation
    # A polygon is stored in single precision.
    vertices = shapely.get_coordinates(a.shape).astype(np.float32).tobytes().hex()
    values = sorted((name, repr(float(value))) for name, value in a.measurements.items())
    flags = [a.class_name, a.name, *a.plane, a.is_core, a.missing, a.locked, a.colour]
    return repr([vertices, flags, values, sorted(a.metadata.items())])


def _tree(annotations: list[Annotation], removed: set[int]) -> Counter[Hashable]:
    hashes = [hash(fingerprint(annotation)) for annotation in annotations]
    tree: Counter[Hashable] = Counter()
    for position in set(range(len(annotations))) - removed:
        parent = annotations[position].parent
        while parent in removed:
            parent = annotations[parent].parent
        tree[hashes[position], None if parent == ROOT else hashes[parent]] += 1
    return tree


def _checksum(index: CellIndex, class_names: tuple[str, ...], ids: bool) -> tuple[int, int]:
    """Sum a hash of each cell's place, plane, kind and class, so that order does not count."""
    mixed = np.zeros(len(index), np.uint64)
    place = np.nan_to_num(index.xy_px).astype(np.float32).view(np.uint32)
    columns = [*place.T, *index.planes.T, index.kinds, index.classes_among(class_names)]
    for column in columns + list(index.ids.T) * ids:
        np.add(mixed, column, out=mixed, dtype=np.uint64, casting="unsafe")
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return len(index), int(mixed.sum())


@dataclass(frozen=True)
class Expectation:
    """Taken before the edit is carried out."""

    annotations: Counter[Hashable]
    annotation_ids: set[Hashable]
    cells: CellIndex
    type_constant: str
    stains: Stains | None
    workflow_steps: int
    properties: set[str]

    @classmethod
    def of(cls, edit: Edit) -> Expectation:
        data, removed = edit.data, edit.removed_annotations
        annotations = data.annotations + edit.added_annotations
        for position, scores in edit.scores.items():
            annotations[position] = with_scores(annotations[position], scores)
        return cls(
            annotations=_tree(annotations, removed),
            annotation_ids={a.id for at, a in enumerate(annotations) if a.id and at not in removed},
            cells=edit.resulting_cells(),
            type_constant=IMAGE_TYPES[edit.image_type] if edit.image_type else data.type_constant,
            stains=data.stains,
            workflow_steps=len(data.workflow),
            properties=set(data.property_names),
        )

    def unmet_by(self, written: DataFile) -> str | None:
        """Name what is wrong in the written file, if anything is."""
        # QuPath gives IDs to objects that had none, so only known IDs are compared.
        ids = {annotation.id for annotation in written.annotations}
        if _tree(written.annotations, set()) != self.annotations or not self.annotation_ids <= ids:
            return "annotations"
        known = np.bitwise_or(*self.cells.ids.T) > 0
        checksum = partial(_checksum, class_names=self.cells.class_names, ids=bool(known.all()))
        if len(set(in_order(checksum, (written.index, self.cells)))) > 1:
            return "cells"
        if not known.all() and (find_ids(self.cells.ids[known], written.index.ids) < 0).any():
            return "cell IDs"
        if written.type_constant != self.type_constant:
            return "image type"
        if self.stains and not (written.stains and self.stains.same_as(written.stains)):
            return "stain vectors"
        if len(written.workflow) < self.workflow_steps:
            return "workflow"
        return None if self.properties <= set(written.property_names) else "properties"
