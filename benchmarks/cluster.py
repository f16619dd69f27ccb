"""How a cluster scales: `python -m benchmarks.cluster [--mm2 50]`. Each worker has one core."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import qpcells
from benchmarks.support import write_dense_slide
from qpcells.projects.project import Project
from qpcells.workflows.infer import Progress


class LastTile(Progress):
    def advanced(self, label: str, area_mm2: float) -> None:
        self.at, self.cpu_s = time.perf_counter(), time.process_time()


def timed(folder: Path, slide: Path, small: Path, workers: int) -> tuple[float, np.ndarray]:
    """Return the seconds that a new cluster takes for the slide, and its cells' places."""
    own = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **own) as cluster, Client(cluster):
        how = {"cluster": cluster.scheduler_address, "backend": "builtin"}
        # The first image pays for imports, once in a cohort.
        qpcells.infer(qpcells.new(folder / "first", small).path, **how)
        project = Project(qpcells.new(folder / "study", slide).path)
        last, started, cpu_s = LastTile(), time.perf_counter(), time.process_time()
        qpcells.infer(project.path, progress=last, **how)
        ended = time.perf_counter()
    with project.read(project.images[0]) as data:
        places = data.index.xy_px
    shutil.rmtree(folder)
    print(
        f"{workers} worker(s), {len(places):,} cells: {ended - started:.1f} s, "
        f"of which merging and writing {ended - last.at:.1f} s; until then the client and "
        f"scheduler used {last.cpu_s - cpu_s:.1f} CPU-s",
        flush=True,
    )
    return ended - started, places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mm2", type=float, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        small, slide = Path(name, "small.tif"), Path(name, "slide.tif")
        write_dense_slide(small, 2)
        print(f"{write_dense_slide(slide, options.mm2):.1f} mm²")
        for _ in range(options.repeats):
            (one, first), (two, second) = (
                timed(Path(name, "run"), slide, small, n) for n in (1, 2)
            )
            ratios.append(one / two)
            print(f"{ratios[-1]:.3f} times as fast; the same cells:", np.array_equal(first, second))
    print(f"Median: {np.median(ratios):.3f} times as fast")


if __name__ == "__main__":
    main()
