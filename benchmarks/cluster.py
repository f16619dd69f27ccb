"""How a cluster scales: `python -m benchmarks.cluster [--mm2 50]`. Each worker has one core."""

import argparse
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mm2", type=float, default=50)
    with tempfile.TemporaryDirectory() as name:
        small, slide = Path(name, "small.tif"), Path(name, "slide.tif")
        write_dense_slide(small, 2)
        area, places = write_dense_slide(slide, parser.parse_args().mm2), []
        for workers in (1, 2):
            own = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
            with LocalCluster(n_workers=workers, **own) as cluster, Client(cluster):
                how = {"cluster": cluster.scheduler_address, "backend": "builtin"}
                # The first image pays for imports, once in a cohort.
                qpcells.infer(qpcells.new(Path(name, f"first{workers}"), small).path, **how)
                project = Project(qpcells.new(Path(name, str(workers)), slide).path)
                last, started, cpu_s = LastTile(), time.perf_counter(), time.process_time()
                qpcells.infer(project.path, progress=last, **how)
                ended = time.perf_counter()
            with project.read(project.images[0]) as data:
                places.append(data.index.xy_px)
            print(
                f"{workers} worker(s), {area:.1f} mm², {len(places[-1]):,} cells: "
                f"{ended - started:.1f} s, "
                f"of which merging and writing {ended - last.at:.1f} s; until then the client and "
                f"scheduler used {last.cpu_s - cpu_s:.1f} CPU-s"
            )
        print("The same cells:", np.array_equal(*places))


if __name__ == "__main__":
    main()
