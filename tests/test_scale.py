import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
from filelock import FileLock

import qpcells
from qpcells import QpcellsError
from qpcells.core.regions import USUAL_PIXEL, Locator, containers
from qpcells.inference import detector
from qpcells.inference.analyst import Analyst
from qpcells.inference.batching import BatchingDetector
from qpcells.inference.planning import ImagePlan
from qpcells.inference.tiling import default_tile_px, shared_tile_px
from qpcells.models.compact.network import CompactNetwork
from qpcells.projects.builtin import BuiltinBackend
from qpcells.workflows.infer import Progress
from tests.multiplex import render_multiplex, write_multiplex
from tests.support import Study, checksums
from tests.test_cli import run

SMALL = {"precision": "fp32", "tile_px": 128}
LOOPBACK = "127.0.0.1"


class StopAt(Progress):
    def __init__(self, tiles, act=None):
        self.left, self.act = tiles, act

    def advanced(self, label, area_mm2):
        self.left -= 1
        if not self.left:
            if not self.act:
                raise KeyboardInterrupt
            self.act()


def assert_same(first, second):
    assert len(first) > 50
    assert np.array_equal(first.outlines.vertices, second.outlines.vertices)
    assert first.index.class_counts() == second.index.class_counts()
    assert list(first.measurements) == list(second.measurements)
    for name, values in first.measurements.items():
        assert np.allclose(values, second.measurements[name], atol=1e-4, equal_nan=True)


def blocks(study):
    return sorted(study.project.folder.glob("qpcells/unfinished/*/*/*.npz"))


@pytest.fixture
def glowing(tmp_path):
    slide = write_multiplex(tmp_path / "a.ome.tif", render_multiplex(380, 300)[0])
    return Study(qpcells.new(tmp_path / "glowing", slide).path)


@pytest.fixture
def searched(monkeypatch):
    tiles, find = [], Analyst.find
    monkeypatch.setattr(Analyst, "find", lambda self, tile: tiles.append(tile) or find(self, tile))
    return tiles


def local_cells(study):
    study.infer(**SMALL)
    cells = study.cells()
    study.undo()
    return cells


def test_an_interrupted_run_repeats_only_unfinished_and_damaged_tiles(study, searched):
    expected, before, tiles = local_cells(study), checksums(study.project.folder), len(searched)
    with pytest.raises(KeyboardInterrupt):
        study.infer(progress=StopAt(10), **SMALL)
    assert checksums(study.project.folder) == before
    cut, zeroed, *_ = kept = blocks(study)
    assert len(kept) == 10
    cut.write_bytes(cut.read_bytes()[:-50])
    zeroed.write_bytes(zeroed.read_bytes()[:100] + bytes(60) + zeroed.read_bytes()[160:])
    searched.clear()
    study.infer(**SMALL)
    assert len(searched) == tiles - 8
    assert_same(study.cells(), expected)
    assert not blocks(study)


def test_cells_that_grow_resume_in_their_second_pass(glowing, searched):
    expected, tiles = local_cells(glowing), len(searched)
    with pytest.raises(KeyboardInterrupt):
        glowing.infer(progress=StopAt(tiles + 2), **SMALL)
    searched.clear()
    glowing.infer(**SMALL)
    assert not searched
    assert_same(glowing.cells(), expected)


@pytest.mark.parametrize("change", ["model", "slide"])
def test_tiles_of_other_settings_or_pixels_are_not_reused(study, searched, tmp_path, change):
    with pytest.raises(KeyboardInterrupt):
        study.infer(progress=StopAt(3), **SMALL)
    first = searched[0]
    searched.clear()
    if change == "slide":
        os.utime(tmp_path / "colon.tif", (1, 1))
    study.infer(model="ihc-nuclei" if change == "model" else None, **SMALL)
    assert first in searched


def test_several_devices_share_tiles_and_shrink_batches_that_do_not_fit(study, monkeypatch):
    expected, find, sizes, networks = local_cells(study), CompactNetwork.on_tiles, Counter(), set()

    def cramped(self, x, *rest):
        sizes[len(x)] += 1
        networks.add(id(self))
        time.sleep(0.05)  # so that tiles pile up
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return find(self, x, *rest)

    monkeypatch.setattr(CompactNetwork, "on_tiles", cramped)
    monkeypatch.setattr(
        detector, "make_detector", lambda m, device: BatchingDetector(m, device, device)
    )
    study.infer(**SMALL)
    assert_same(study.cells(), expected)
    assert len(networks) == 2
    assert 1 <= sizes.total() - sizes[1] <= 6


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real scheduler and two worker processes, on loopback."""
    folder = tmp_path_factory.mktemp("dask")
    file = folder / "scheduler.json"
    shared = ["--host", LOOPBACK, "--scheduler-file", file, "--no-dashboard"]
    shared += ["--dashboard-address", f"{LOOPBACK}:0"]

    def start(kind, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *shared, *options]
        return subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)

    processes = [start("scheduler", "--port", "0")]
    processes += [start("worker", "--no-nanny", "--nthreads", "2") for _ in range(2)]
    try:
        deadline = time.monotonic() + 120
        while not (file.exists() and file.read_bytes().endswith(b"}")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield json.loads(file.read_bytes())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_grows_and_measures_the_same_cells(glowing, cluster):
    expected = local_cells(glowing)
    assert "workers of tcp://" in glowing.infer(cluster=cluster[0], **SMALL).device
    assert_same(glowing.cells(), expected)


def test_a_workers_refusal_reaches_the_user(study, cluster):
    with pytest.raises(QpcellsError, match="no device 'cuda:99'"):
        study.infer(cluster=cluster[0], device="cuda:99")


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_client_and_a_killed_worker_lose_nothing(study, cluster, caplog):
    (address, workers), expected = cluster, local_cells(study)
    script = f"""
import os, qpcells
from qpcells.projects.builtin import BuiltinBackend
from qpcells.workflows.infer import Progress
class Dies(Progress):
    done = 0
    def advanced(self, *_):
        self.done += 1
        if self.done == 7:
            os.kill(os.getpid(), 9)
qpcells.infer({str(study.path)!r}, cluster={address!r}, device="cpu", backend="builtin", progress=Dies(), **{SMALL})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    study.infer(cluster=address, progress=StopAt(3, workers[0].kill), **SMALL)
    assert "had finished 7 of" in caplog.text
    assert workers[0].wait(5) == -signal.SIGKILL
    assert_same(study.cells(), expected)


def test_a_cluster_that_cannot_be_had_is_refused(study):
    with pytest.raises(QpcellsError, match="Check the address"):
        study.infer(cluster="nonsense://x")
    assert "workers of slurm" in run("infer", study.path, "--cluster", "slurm", "--dry-run")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_slurm_workers_connect_over_tls(study, tmp_path):
    """sbatch is a stand-in here, which runs the job on this machine."""
    expected, tools = local_cells(study), tmp_path / "bin"
    tools.mkdir()
    for name, body in {
        "sbatch": f'cp "$1" {tmp_path}/job; setsid bash {tmp_path}/job >/dev/null 2>&1 & echo $!',
        "scancel": 'kill -9 -- "-$1"',
    }.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tools / name).chmod(0o755)
    (tmp_path / "jobqueue.yaml").write_text(f"""
jobqueue:
  slurm:
    cores: 2
    memory: 8GB
    shared-temp-directory: {tmp_path}
    worker-extra-args: ["--host {LOOPBACK}"]
    scheduler-options: {{host: {LOOPBACK}}}
""")
    settings = {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "DASK_CONFIG": str(tmp_path / "jobqueue.yaml"),
    }
    options = [
        "--cluster=slurm",
        "--device=cpu",
        "--precision=fp32",
        "--tile-size=128",
        "--backend=builtin",
    ]
    command = [sys.executable, "-m", "qpcells", "infer", study.path, *options]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=300)
    assert f"tls://{LOOPBACK}:" in (tmp_path / "job").read_text()
    assert_same(study.cells(), expected)


def test_the_plan_says_when_the_result_will_be_heavy_for_qupath(study, monkeypatch):
    assert not study.infer(dry_run=True).plans[0].notes
    monkeypatch.setattr(ImagePlan, "area_mm2", 500)
    (note,) = study.infer(dry_run=True).plans[0].notes
    assert "4.0 million cells, and QuPath needs over 3 GB" in note


def test_an_image_is_written_while_the_next_is_searched(study, tmp_path, monkeypatch):
    add_copies(study, tmp_path, "bc")
    write, searching = BuiltinBackend.write, threading.Event()

    def slow(self, image, *rest):
        assert searching.wait(60)
        if image.name == "b.tif":
            raise OSError(28, "No space left on device")
        write(self, image, *rest)

    class Watching(Progress):
        def advanced(self, label, area_mm2):
            if label == "b.tif":
                searching.set()

    monkeypatch.setattr(BuiltinBackend, "write", slow)
    with pytest.raises(qpcells.PartlyFailedError, match=r"b\.tif: Cannot write") as raised:
        study.infer(progress=Watching())
    assert [image.name for image in raised.value.result.images] == ["colon.tif", "c.tif"]
    assert len(study.index(0)) == len(study.index(2)) > len(study.index(1)) == 0
    assert {path.parts[-3] for path in blocks(study)} == {"2"}  # its tiles wait for another run


def add_copies(study, tmp_path, names):
    slides = [shutil.copy(tmp_path / "colon.tif", tmp_path / f"{name}.tif") for name in names]
    qpcells.new(study.path, slides)


def test_small_images_are_searched_side_by_side(study, tmp_path, monkeypatch):
    add_copies(study, tmp_path, "bc")
    find, together = Analyst.find, threading.Barrier(3, timeout=60)
    monkeypatch.setattr(Analyst, "find", lambda *given: (together.wait(), find(*given))[1])
    threads, seen = torch.get_num_threads(), []

    class Watching(Progress):
        def advanced(self, label, area_mm2):
            seen.append((label, threading.current_thread()))

    result = study.infer(workers=3, tile_px=4096, progress=Watching())
    names = ["colon.tif", "b.tif", "c.tif"]
    assert [image.name for image in result.images] == names
    assert seen == [(name, threading.current_thread()) for name in names]
    assert_same(study.cells(0), study.cells(2))
    assert torch.get_num_threads() == threads


def test_an_interruption_lets_go_of_the_images_that_were_started_early(study, tmp_path):
    add_copies(study, tmp_path, "bc")
    with pytest.raises(KeyboardInterrupt) as held_by_the_caller:
        study.infer(progress=StopAt(3), **SMALL)
    assert len(blocks(study)) == 3
    for image in study.project.images:
        with FileLock(study.folder / f"qpcells/unfinished/{image.id}.lock", timeout=0):
            assert held_by_the_caller.traceback
    assert len(study.infer(**SMALL).images) == 3
    assert not blocks(study)


def test_cells_reach_their_parents_from_batches_of_any_mix(study, monkeypatch):
    expected = local_cells(study)
    width, height = np.ceil(expected.index.xy_px.max(axis=0)) + 20
    study.draw((0, 0, width, height), "Tumor")
    for left in range(0, int(width) - 150, 200):
        study.draw((left, 100, left + 150, 250), "Stroma")
    monkeypatch.setattr("qpcells.inference.blocks._BATCH_CELLS", len(expected) // 3)
    study.infer(**SMALL)
    with study.read() as data:
        parents = data.parents()
        regions = containers(data.annotations, USUAL_PIXEL)
        assert np.array_equal(parents, Locator(data.index).innermost(regions))
    assert len(np.unique(parents)) > 2
    assert_same(study.cells(), expected)


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_every_core_gets_a_share_of_a_square_millimetre(workers):
    side = min(shared_tile_px(2000**2, workers), default_tile_px(workers))
    assert 2 * workers <= math.ceil(2000 / side) ** 2 <= 16
