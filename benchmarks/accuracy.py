"""Score a model on the `test` splits through the product: `new`, `infer`, then the project's cells.

python -m benchmarks.accuracy [--model NAME|FILE] [--precision fp32]
"""

import argparse
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np

import qpcells
from benchmarks.support import DATA
from qpcells.core.cells import CONFIDENCE, Cells
from qpcells.core.objects import SAME_NUCLEUS_UM
from qpcells.core.raster import paint_labels
from qpcells.datasets.labelled import TEST
from qpcells.datasets.opening import read_dataset
from qpcells.evaluation.metrics import calibration_error
from qpcells.evaluation.scoring import Groups, Objects, confirmed, count_region
from qpcells.evaluation.summary import Region, summarise
from qpcells.models.compact.layout import RAYS
from qpcells.projects.project import Project
from qpcells.training.he_nuclei import CLASSES, MEANINGS, SOURCES


def score(name: str, folder: Path, **options: str) -> str:
    images = sorted(
        (i for i in read_dataset(DATA / "he" / name) if i.split == TEST),
        key=lambda i: i.pixel_size_um,
    )
    for size, alike in groupby(images, lambda image: image.pixel_size_um):
        files = [DATA / "he" / name / TEST / f"{image.id}.jpg" for image in alike]
        qpcells.new(folder, files, type="he", pixel_size_um=size)
    qpcells.infer(folder, backend="builtin", **options)
    project, classes, regions, judged = Project(folder), list(CLASSES), [], []
    used = {label for image in images for label in image.labels().names}
    groups = Groups.of(
        classes, {k: v for k, v in (MEANINGS | SOURCES[name].own_meanings).items() if k in used}
    )
    for entry, image in zip(project.images, images, strict=True):
        with project.read(entry) as data:
            cells, labels, size = (
                Cells.join(list(data.batches())),
                image.labels(),
                image.pixel_size_um,
            )
        rings = cells.outlines.vertices.reshape(-1, RAYS, 2).astype(float)
        painted = None if labels.instances is None else paint_labels(rings, *labels.instances.shape)
        true = Objects(
            labels.xy_px * size,
            groups.labelled(labels.names),
            labels.is_known(labels.xy_px),
            labels.instances,
        )
        found = Objects(
            cells.index.xy_px * size,
            cells.index.classes_among(classes),
            labels.is_known(cells.index.xy_px),
            painted,
        )
        rows, right = confirmed(true, found, groups, SAME_NUCLEUS_UM)
        judged.append((cells.measurement(CONFIDENCE)[rows], right))
        regions.append(
            Region(
                image.id, image.patient, {}, 1, count_region(true, found, groups, SAME_NUCLEUS_UM)
            )
        )
    figures = summarise(regions, groups, [], {})
    found, each = figures["detection"], figures["classes"].items()
    line = (
        f"{name:13} detection F1 {found['f1']:.4f}, count "
        f"{found['recall'] / found['precision'] - 1:+.1%}"
    )
    if figures["outlines"]:
        line += f", PQ {figures['outlines']['pq']:.4f}"
    if not np.isnan(figures["mean_class_f1"]):
        by_class = ", ".join(
            f"{c.rpartition(': ')[2]} {f['f1']:.3f}" for c, f in each if f["labels"]
        )
        line += f", mean class F1 {figures['mean_class_f1']:.4f} ({by_class})"
        line += f", ECE {calibration_error(*map(np.concatenate, zip(*judged, strict=True))):.4f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="he-nuclei")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dataset", nargs="+", default=list(SOURCES))
    options = vars(parser.parse_args())
    for name in options.pop("dataset"):
        with tempfile.TemporaryDirectory() as folder:
            print(score(name, Path(folder), **options), flush=True)


if __name__ == "__main__":
    main()
