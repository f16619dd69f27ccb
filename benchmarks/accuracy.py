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
from qpcells.core.cells import Cells
from qpcells.core.raster import paint_labels
from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import Tally, panoptic_quality
from qpcells.projects.project import Project
from qpcells.training.datasets import labelled_images
from qpcells.training.he_nuclei import CLASSES, MEANINGS, SOURCES
from qpcells.training.validation import MATCH_RADIUS_UM

SIX_CLASSES = ("lizard", "lizard-rare")


def score(name: str, folder: Path, model: str, precision: str) -> str:
    images = sorted(labelled_images(DATA / "he" / name, "test"), key=lambda i: i.pixel_size_um)
    for size, alike in groupby(images, lambda image: image.pixel_size_um):
        qpcells.new(folder, [image.path for image in alike], type="he", pixel_size_um=size)
    qpcells.infer(folder, model=model, precision=precision, backend="builtin")
    project, classes = Project(folder), list(CLASSES)
    tally, qualities = Tally(classes), []
    for entry, image in zip(project.images, images, strict=True):
        with project.read(entry) as data:
            index, batches = data.index, list(data.batches())
        match = match_points(image.xy_px, index.xy_px, MATCH_RADIUS_UM / image.pixel_size_um)
        true = [
            classes.index(MEANINGS[label][0]) if name in SIX_CLASSES else -1
            for label in image.labels
        ]
        tally.add(match, np.array(true, int), index.classes_among(classes))
        if (instances := image.instances()) is not None:
            rings = Cells.join(batches).outlines.vertices if batches else np.empty((0, 2))
            qualities.append(
                panoptic_quality(
                    instances,
                    paint_labels(rings.reshape(-1, 32, 2).astype(float), *instances.shape),
                )
            )
    _, labelled, found = tally.detection
    line = (
        f"{name:13} {labelled:6} nuclei  detection F1 {tally.detection_f1:.4f}  count "
        f"{found / labelled - 1:+.1%}"
    )
    if qualities:
        line += f"  PQ {np.nanmean(qualities):.4f}"
    if name in SIX_CLASSES:
        each = ", ".join(f"{c.rpartition(': ')[2]} {f1:.3f}" for c, f1 in tally.class_f1.items())
        line += f"  mean class F1 {np.mean(list(tally.class_f1.values())):.4f} ({each})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="he-nuclei")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    for name in SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            print(score(name, Path(folder), options.model, options.precision), flush=True)


if __name__ == "__main__":
    main()
