"""Time what does not involve a network: start-up, writing, reopening, export and import.

    python -m benchmarks.projects

With PAQUO_QUPATH_DIR set, it also compares the paquo backend with paquo's own `add_cell` loop.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

import qpcells
from benchmarks import support
from benchmarks.support import measured
from qpcells.core.cells import CellIndex, Cells
from qpcells.core.objects import ROOT, Plane
from qpcells.core.outlines import Outlines
from qpcells.models.compact.layout import RAY_DIRECTIONS
from qpcells.projects.backends import BackendChoice
from qpcells.projects.edit import Edit
from qpcells.projects.project import Project
from qpcells.projects.record import Record
from qpcells.projects.saving import Change

CLASSES = ("Epithelial", "Connective", *(f"Immune cells: {name}" for name in "ABCD"))
REOPEN = """
import sys
from qpcells.projects.project import Project
from qpcells.projects.record import compare, current_record
project = Project(sys.argv[1])
with project.read(project.images[0]) as data:
    record = current_record(project, project.images[0], data.index)
    assert compare(record.cells, data.index).untouched.sum() == int(sys.argv[2])
"""


def made_cells(count: int, with_nuclei: bool = False) -> Cells:
    """Return cells like `infer`'s: 32 vertices, 10 measurements and 6 classes."""
    rng = np.random.default_rng(count)
    centres, rays = (
        20 + rng.random((count, 1, 2)) * 20_000,
        rng.uniform(5, 7, (count, 32, 1)) * RAY_DIRECTIONS,
    )
    outlines = Outlines.of_rings((centres + rays).round(2))
    index = CellIndex.new(outlines.centroids(), rng.integers(0, 6, count), CLASSES, Plane())
    values = {f"Measurement {n}": rng.random(count, np.float32) for n in range(10)}
    if with_nuclei:
        nuclei = Outlines.of_rings((centres + rays / 2).round(2))
        return Cells(replace(index, kinds=np.ones(count, np.uint8)), outlines, nuclei, values)
    return Cells(index, outlines, Outlines.none(count), values)


def new_project(folder: Path) -> Project:
    shutil.rmtree(folder / "study", ignore_errors=True)
    tifffile.imwrite(folder / "a.tif", np.full((256, 256, 3), 240, np.uint8), tile=(256, 256))
    return Project(qpcells.new(folder / "study", folder / "a.tif", pixel_size_um=0.5).path)


def seconds_to_write(project: Project, batches: list[Cells], backend: str) -> float:
    """Count all but a JVM's start: snapshot, writing, reading back, record and rename."""

    def prepare(edit: Edit) -> None:
        for cells in batches:
            edit.add_cells(cells, np.full(len(cells), ROOT))
        index = CellIndex.join(edit.added_cells)
        edit.record = replace(Record.empty(), cells=index, groups=np.zeros(len(index), np.int32))

    with BackendChoice(backend, print) as choice:
        change = Change(project, "infer", choice.backend)
        started = time.perf_counter()
        change.edit_image(project.images[0], prepare)
        return time.perf_counter() - started


def add_cell_loop(project_file: str, count: int) -> None:
    """Go from the same columns to a saved file, again without the JVM's start."""
    from paquo.classes import QuPathPathClass
    from paquo.projects import QuPathProject

    cells = made_cells(count, with_nuclei=True)
    started = time.perf_counter()
    shapes = zip(
        cells.outlines.shapes(), cells.nuclei.shapes(), cells.index.class_index, strict=True
    )
    values = np.stack(list(cells.measurements.values()), axis=1).tolist()
    classes = [QuPathPathClass(name.rpartition(" ")[2]) for name in CLASSES]
    with QuPathProject(project_file, mode="r+") as project:
        hierarchy = project.images[0].hierarchy
        for (outline, nucleus, row), numbers in zip(shapes, values, strict=True):
            measurements = dict(zip(cells.measurements, numbers, strict=True))
            hierarchy.add_cell(outline, classes[row], measurements, nucleus_roi=nucleus)
    print(f"\n{time.perf_counter() - started}", flush=True)
    os._exit(0)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds_to_write(new_project(folder), [made_cells(5000)], "builtin")  # loads compiled loops
        for count in (100_000, 1_000_000):
            batches = [made_cells(count // 20) for _ in range(20)]
            times = [
                seconds_to_write(project := new_project(folder), batches, "builtin")
                for _ in range(3)
            ]
            print(f"{count:,} cells\n  write, median of 3 {statistics.median(times):6.2f} s wall")
            print(
                "  reopen            ", measured(sys.executable, "-c", REOPEN, project.path, count)
            )
            print("  info              ", support.qpcells("info", project.path))
            for out in ("a.csv", "a.parquet", "geojson"):
                print(f"  cells {out:12}", support.qpcells("cells", project.path, folder / out))
            project = new_project(folder)
            project.path.write_text(project.path.read_text().replace(": 256,", ": 25600,"))
            exported = folder / "geojson/a.tif.geojson"
            cost = support.qpcells("import", project.path, exported, "--backend", "builtin")
            print("  import geojson    ", cost)
            print(
                "  undo              ",
                support.qpcells("undo", project.path, "--backend", "builtin"),
            )
        print("--help              ", support.qpcells("--help"))

        if os.environ.get("PAQUO_QUPATH_DIR"):
            ours = seconds_to_write(new_project(folder), [made_cells(100_000, True)], "paquo")
            project = new_project(folder)
            code = (
                f"from benchmarks.projects import *; add_cell_loop({str(project.path)!r}, 100_000)"
            )
            loop = float(measured(sys.executable, "-c", code).printed.split()[-1])
            assert qpcells.info(project.path).images[0].objects["cell"] == 100_000
            print(
                f"100,000 cells through paquo: {ours:.2f} s; add_cell "
                f"{loop:.2f} s; {loop / ours:.2f} times as fast"
            )


if __name__ == "__main__":
    main()
