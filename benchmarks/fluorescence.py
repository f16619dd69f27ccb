"""Accuracy and cost on multiplexed fluorescence.

python -m benchmarks.fluorescence accuracy|codex|measuring|gating
python -m benchmarks.fluorescence speed [--side 20000] [--pixel-size 0.5]
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile
from skimage.measure import regionprops_table

import qpcells
from benchmarks import support
from benchmarks.support import DATA
from qpcells.analysis.compartments import Compartments
from qpcells.core.cells import CellIndex, Cells
from qpcells.core.objects import Plane
from qpcells.core.raster import paint_labels
from qpcells.datasets.folder import read_folder
from qpcells.datasets.labelled import TEST
from qpcells.evaluation.matching import match_masks, match_points
from qpcells.inference import gating
from qpcells.markers.measured import Mean
from qpcells.markers.panel import Gate
from qpcells.markers.rules import read_rules
from qpcells.models.compact.layout import RAYS
from qpcells.projects.project import Project
from qpcells.training.fluo_nuclei import DSB, DSB_PIXEL_UM

CODEX = DATA / "mxif/codex_lymph_node/test/ln_core_left"
CHANNELS, _TILE_PX = 27, 512


def cells_of(project: Path, number: int = 0) -> Cells:
    opened = Project(project)
    with opened.read(opened.images[number]) as data:
        return Cells.join(list(data.batches()))


def painted(outlines: object, shape: tuple) -> np.ndarray:
    return paint_labels(outlines.vertices.reshape(-1, RAYS, 2).astype(float), *shape)


def accuracy(folder: Path) -> None:
    """Score nuclei through `new` and `infer`, pairing them at an IoU above 0.5."""
    for name in ("vectra_dapi", "hnscc_dapi", DSB, "mibi_nuclei"):
        images = [
            i
            for i in read_folder(DATA / "fluo" / name, DSB_PIXEL_UM if name == DSB else None)
            if i.split == TEST
        ]
        files = [DATA / "fluo" / name / TEST / f"{image.id}.png" for image in images]
        project = qpcells.new(folder / name, files, pixel_size_um=images[0].pixel_size_um).path
        qpcells.infer(project, backend="builtin")
        counts = []
        for number, image in enumerate(images):
            true = image.labels().instances
            match = match_masks(true, painted(cells_of(project, number).nuclei, true.shape))
            counts.append((2 * match.pairs, match.labels + match.predictions))
        pairs, both = np.array(counts).T
        print(
            f"{name:22} F1 {pairs.sum() / both.sum():.4f} pooled, {np.mean(pairs / both):.4f} as "
            f"the mean of {len(images)} images"
        )


def codex(folder: Path) -> None:
    """Compare our classes, by proposed thresholds, with the authors' on the cells that pair up."""
    project = qpcells.new(folder, f"{CODEX}.ome.tif").path
    qpcells.infer(project, backend="builtin")
    qpcells.gate(project, backend="builtin")
    rows, cells = (
        list(csv.DictReader(Path(f"{CODEX}.csv").read_text().splitlines())),
        cells_of(project),
    )
    xy = np.array([(row["x"], row["y"]) for row in rows], float) + 0.5
    match = match_points(xy, cells.nuclei.centroids(), 6)
    theirs = np.array([row["class"] for row in rows])[match.label_index]
    names = np.array([name.rpartition(": ")[2] for name in cells.index.class_names])
    ours = names[cells.index.class_index[match.prediction_index]]
    print(f"{match.pairs:,} of their {len(rows):,} cells pair with our {len(cells):,}")
    recalls = []
    kinds = {
        "B": ["B"],
        "T": ["Helper T", "Cytotoxic T", "Regulatory T", "T (other)"],
        "Macro": ["Macrophage"],
    }
    for kind, own in kinds.items():
        true, called = np.char.startswith(theirs, kind), np.isin(ours, own)
        recalls.append(called[true].mean())
        print(
            f"{kind:6} {true.sum():5} cells: recall {recalls[-1]:.4f}, precision "
            f"{true[called].mean():.3f}, balanced accuracy against the rest "
            f"{(recalls[-1] + 1 - called[~true].mean()) / 2:.4f}"
        )
    print(f"Balanced accuracy, as the mean recall of the three: {np.mean(recalls):.4f}")


def write_slide(path: Path, side: int, pixel_um: float) -> None:
    """Repeat the CODEX core as 27 channels of 16 bits, with camera noise, in zlib tiles."""
    rng, core = np.random.default_rng(0), tifffile.imread(f"{CODEX}.ome.tif")
    core = np.stack(
        [cv2.resize(plane, None, fx=0.5 / pixel_um, fy=0.5 / pixel_um) for plane in core]
    )
    core = rng.poisson(20 + 4.0 * core[np.arange(CHANNELS) % len(core), :1024, :1024]).astype(
        np.uint16
    )

    def tiles(step: int) -> object:
        across = -(-side // step // _TILE_PX)
        for plane in core:
            plane = np.tile(
                cv2.resize(plane, (1024 // step,) * 2, interpolation=cv2.INTER_AREA), (step, step)
            )
            packed = [
                [imagecodecs.deflate_encode(np.ascontiguousarray(t)) for t in np.hsplit(row, 2)]
                for row in np.vsplit(plane, 2)
            ]
            yield from (packed[y % 2][x % 2] for y, x in np.ndindex(across, across))

    names = ["DAPI", *(f"Marker {n}" for n in range(1, CHANNELS))]
    about = {
        "axes": "CYX",
        "Channel": {"Name": names},
        "PhysicalSizeX": pixel_um,
        "PhysicalSizeY": pixel_um,
    }
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for step in (1, 4, 16):
            level = {"subifds": 2, "metadata": about} if step == 1 else {"subfiletype": 1}
            tiff.write(
                tiles(step),
                shape=(CHANNELS, side // step, side // step),
                dtype="uint16",
                tile=(_TILE_PX, _TILE_PX),
                compression="zlib",
                **level,
            )


def speed(folder: Path, side: int, pixel_um: float) -> None:
    write_slide(slide := folder / "slide.ome.tif", side, pixel_um)
    project, area = qpcells.new(folder / "study", slide).path, (side * pixel_um / 1000) ** 2
    cost = support.qpcells("infer", project, "--backend", "builtin")
    wrote = next(line for line in cost.printed.splitlines() if line.startswith("Wrote"))
    print(
        f"{area:.0f} mm², {slide.stat().st_size / 1e9:.1f} GB: {cost}, {cost.cpu_s / area:.2f} "
        f"CPU-s/mm². {wrote}"
    )


def measuring(folder: Path) -> None:
    """Time the means of 27 channels, from pixels in memory, against scikit-image's."""
    project = qpcells.new(folder, f"{CODEX}.ome.tif").path
    qpcells.infer(project, backend="builtin")
    cells, core = cells_of(project), tifffile.imread(f"{CODEX}.ome.tif")
    planes = core[np.arange(CHANNELS) % len(core)].astype(np.uint16)
    shape, last = planes.shape[1:], np.ascontiguousarray(np.moveaxis(planes, 0, 2))
    whole, nucleus = painted(cells.outlines, shape), painted(cells.nuclei, shape)
    inner = cv2.erode(whole.astype(np.float32), np.ones((3, 3))) == whole
    masks = (whole, nucleus, whole * (nucleus == 0), whole * ~inner)

    def ours() -> None:
        pixels = Compartments(cells.outlines, cells.nuclei, np.ones(2), np.zeros(2), shape)
        for plane in planes:
            pixels.means(plane)

    def seconds(work: object) -> float:
        times = []
        for _ in range(3):
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
        return min(times)

    own, four = (
        seconds(ours),
        seconds(lambda: [regionprops_table(m, last, ["intensity_mean"]) for m in masks]),
    )
    one = seconds(lambda: regionprops_table(whole, last, ["intensity_mean"]))
    print(
        f"{len(cells):,} cells, four compartments: {own:.3f} s against regionprops' {four:.3f} "
        f"s, {four / own:.1f}x; its one compartment takes {one:.3f} s"
    )


def gating_alone(_: Path) -> None:
    """Propose thresholds and apply the intestinal rules to 1,000,000 synthetic cells."""
    rng, count = np.random.default_rng(0), 1_000_000
    index = CellIndex.new(rng.random((count, 2)), np.zeros(count, int), [""], Plane())
    markers = read_rules("intestine")[0].markers
    means = {
        m: (rng.lognormal(4, 0.3, count) * np.where(rng.random(count) < 0.15, 10, 1)).astype(
            np.float32
        )
        for m in markers
    }
    started = time.perf_counter()
    rules, _ = read_rules("intestine")
    gates = [gating.set_gate(Gate(m, Mean(m, "Nucleus"), None), means[m]) for m in markers]
    classes = gating.apply_rules(index, means, gates, rules).cells.class_counts()
    print(f"{count:,} cells into {len(classes)} classes in {time.perf_counter() - started:.2f} s")


def main() -> None:
    jobs = {"accuracy": accuracy, "codex": codex, "measuring": measuring, "gating": gating_alone}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*jobs, "speed"], nargs="+")
    parser.add_argument("--side", type=int, default=20_000)
    parser.add_argument("--pixel-size", type=float, default=0.5)
    options = parser.parse_args()
    for job in options.job:
        with tempfile.TemporaryDirectory() as folder:
            if job == "speed":
                speed(Path(folder), options.side, options.pixel_size)
            else:
                jobs[job](Path(folder))


if __name__ == "__main__":
    main()
