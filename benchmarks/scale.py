"""Check that evaluation is fast, and that training's memory does not grow with the dataset.

python -m benchmarks.scale
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.support import DATA, qpcells
from qpcells.datasets.opening import read_dataset
from qpcells.evaluation.scoring import Groups, Objects, count_region
from qpcells.models.store import open_model


def match_a_million() -> None:
    """Lay Lizard's labelled centres side by side as one region, and match a noisy copy."""
    fields = [image.labels().xy_px / 2 for image in read_dataset(DATA / "he/lizard")]
    placed = [xy + np.array(divmod(n, 32)) * 700 for n, xy in enumerate(fields * 11)]
    rng, true = np.random.default_rng(0), np.concatenate(placed)[:1_000_000]
    found = true + rng.normal(0, np.where(rng.random((len(true), 1)) < 0.15, 6, 0.7), true.shape)
    every, groups = (
        np.ones(len(true), bool),
        Groups.of(list("abcdef"), {name: [name] for name in "abcdef"}),
    )
    labels = Objects(true, rng.integers(0, 6, len(true)), every)
    predictions = Objects(found, labels.classes, every, scores=rng.random(len(true)))
    for froc in (False, True):
        started = time.perf_counter()
        count_region(labels, predictions, groups, 3, froc=froc)
        print(
            f"Matching {len(true):,} cells{', and again at 18 thresholds' * froc}: "
            f"{time.perf_counter() - started:.1f} s"
        )


def train_on_copies(folder: Path, copies: int) -> None:
    source, dataset = DATA / "he/lizard", folder / f"copies{copies}"
    header, *rows = (source / "manifest.csv").read_text().splitlines()
    lines = [header]
    (dataset / "train").mkdir(parents=True)
    for copy in range(copies):
        for row in (row for row in rows if ",train," in row):
            lines.append(f"{copy}{row}")
            for file in (source / "train").glob(f"{row.partition(',')[0]}.*"):
                shutil.copyfile(file, dataset / "train" / f"{copy}{file.name}")
    (dataset / "manifest.csv").write_text("\n".join(lines))
    cost = qpcells("train", dataset, "--out", folder / "m", "--minutes", 0.4 + 0.15 * copies)
    waiting = open_model(folder / "m.safetensors").card.training["share_waiting_for_data"]
    print(f"train on {len(lines) - 1} fields: {cost}, {waiting:.1%} waiting for data")


if __name__ == "__main__":
    match_a_million()
    with tempfile.TemporaryDirectory() as name:
        for count in (1, 10):
            train_on_copies(Path(name), count)
