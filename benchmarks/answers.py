"""The coverage of corrected counts, and the cost of a report.

python -m benchmarks.answers coverage [--split train]
python -m benchmarks.answers report [--mm2 128]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

import qpcells
from benchmarks import support
from benchmarks.fluorescence import cells_of
from benchmarks.support import DATA
from qpcells.datasets.folder import read_folder
from qpcells.evaluation.correcting import corrected_density
from qpcells.training.he_nuclei import CLASSES, MEANINGS

_SIDE_PX, _AREA_MM2, _DRAWS = 200, 0.01, 4000


def squares(folder: Path, split: str) -> np.ndarray:
    """Return true and predicted counts by class, for each whole 100 µm square of Lizard."""
    images = [image for image in read_folder(DATA / "he/lizard") if image.split == split]
    files = [DATA / "he/lizard" / split / f"{image.id}.jpg" for image in images]
    project = qpcells.new(folder, files, type="he", pixel_size_um=0.5).path
    qpcells.infer(project, backend="builtin")
    names, counts = list(CLASSES), []
    for number, image in enumerate(images):
        labels, found = image.labels(), cells_of(project, number).index
        sides = (
            (labels.xy_px, [names.index(MEANINGS[n][0]) for n in labels.names]),
            (found.xy_px, found.classes_among(names)),
        )
        edges = [np.arange(0, side + 1, _SIDE_PX) for side in labels.instances.shape[::-1]]
        if min(map(len, edges)) > 1:
            tables = [
                np.histogramdd((*xy.T, kinds), [*edges, np.arange(len(names) + 1)])[0]
                for xy, kinds in sides
            ]
            counts.append(np.stack(tables, axis=2).reshape(-1, 2, len(names)))
    counts = np.concatenate(counts)
    return np.concatenate([counts.sum(axis=2, keepdims=True), counts], axis=2)


def coverage(counts: np.ndarray) -> None:
    """Draw fields from a slide ten times as large, so that few of its squares are seen."""
    rng, slide = np.random.default_rng(0), np.tile(counts, (10, 1, 1))
    area, (truth, model) = len(slide) * _AREA_MM2, slide.sum(axis=0)
    print(
        f"{len(counts)} squares. Coverage in %, and the interval's width as a share of counting "
        "by hand:"
    )
    for fields in (6, 12, 30):
        draws, line = (
            [slide[rng.choice(len(slide), fields, replace=False)] for _ in range(_DRAWS)],
            [],
        )
        for kind, name in enumerate(["All", *CLASSES]):
            spread = np.var(slide[:, 1, kind] / _AREA_MM2)
            estimates = [
                corrected_density(*d[..., kind].T, [_AREA_MM2] * fields, model[kind], area, spread)
                for d in draws
            ]
            covered = np.mean([e.low <= truth[kind] / area <= e.high for e in estimates])
            hand = np.array([d[:, 0, kind] for d in draws]) / _AREA_MM2
            half = (
                stdtrit(fields - 1, 0.975)
                * hand.std(axis=1, ddof=1)
                * np.sqrt(1 / fields - 1 / len(slide))
            )
            width = np.mean(half + np.minimum(half, hand.mean(axis=1)))
            ratio = np.mean([e.high - e.low for e in estimates]) / width
            by_hand = np.mean(np.abs(hand.mean(axis=1) - truth[kind] / area) <= half)
            line.append(
                f"{name.rpartition(': ')[2]} {100 * covered:.1f} ({ratio:.2f}; by hand "
                f"{100 * by_hand:.0f})"
            )
        print(f"{fields} fields:", ", ".join(line))


def report(folder: Path, area_mm2: float) -> None:
    support.write_dense_slide(folder / "slide.tif", area_mm2)
    project = qpcells.new(folder / "study", folder / "slide.tif", type="he").path
    cells = sum(qpcells.infer(project, backend="builtin").images[0].counts.values())
    cost = support.qpcells("report", project, "--out", folder / "report.html")
    print(
        f"{cells:,} cells: {cost}; the page has "
        f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("coverage", "report"))
    parser.add_argument("--split", default="test")
    parser.add_argument("--mm2", type=float, default=130)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.job == "coverage":
            coverage(squares(Path(folder), options.split))
        else:
            report(Path(folder), options.mm2)


if __name__ == "__main__":
    main()
