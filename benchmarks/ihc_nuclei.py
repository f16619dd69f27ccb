"""Score ihc-nuclei on the `test` splits: `python -m benchmarks.ihc_nuclei`."""

import numpy as np

import qpcells
from benchmarks.lymphocytes import with_interval
from benchmarks.support import DATA
from qpcells.datasets.folder import read_folder
from qpcells.evaluation.statistics import bootstrap


def main() -> None:
    (model,) = qpcells.evaluate(DATA / "ihc/endonuke", model="ihc-nuclei").figures["models"]
    print(
        "EndoNuke F1", with_interval(model["detection"]["f1"], model["detection"]["f1_interval"], 4)
    )
    counts = []
    for image in read_folder(DATA / "ihc/bcdata_ki67"):
        figures = qpcells.evaluate(
            DATA / "ihc/bcdata_ki67", model="ihc-nuclei", patients=image.patient
        ).figures
        (model,) = figures["models"]
        pairs = np.array(model["confusion"]["counts"])[:2, :2]
        counts.append((sum(figures["labels"].values()), pairs.sum(), pairs.trace()))

    def rates(total: np.ndarray) -> list[float]:
        return [total[1] / total[0], total[2] / total[1]]

    intervals = bootstrap(np.array(counts), rates)
    for name, value, interval in zip(
        ("recall", "right calls"), rates(np.sum(counts, axis=0)), intervals, strict=True
    ):
        print(f"BCData {name}", with_interval(value, interval, 4))


if __name__ == "__main__":
    main()
