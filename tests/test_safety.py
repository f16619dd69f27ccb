"""No crash, full disk or other writer costs an annotation."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qpcells
from qpcells.projects import saving
from qpcells.projects.builtin import BuiltinBackend
from qpcells.workflows.infer import Progress
from tests.support import checksums

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


def command(study, *options):
    return [sys.executable, "-m", "qpcells", "infer", study.path, "--backend", "builtin", *options]


def leftovers(study):
    return [p for p in study.folder.rglob("*") if "partial" in p.name or p.name == "staging"]


@posix_only
def test_runs_killed_while_writing():
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-m", "tests.stress.kills", "8"], cwd=root, capture_output=True, text=True
    )
    assert "8 runs killed" in done.stdout, done.stderr


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_disk_that_fills_at_any_step(study, function, monkeypatch):
    study.draw((50, 50, 600, 500), "Tumor")
    study.infer()
    annotations, counts, real = (
        study.annotations(),
        study.index().class_counts(),
        getattr(os, function),
    )
    failures = 0
    for allowed in range(8):
        calls = iter(range(100))

        def filling(*args, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args)

        before = checksums(study.folder)
        with monkeypatch.context() as patch:
            patch.setattr(os, function, filling)
            try:
                study.infer()
                message = None
            except qpcells.QpcellsError as error:
                message = str(error)
        if message:
            failures += 1
            assert "No space left on device" in message
            assert checksums(study.folder) == before
        assert not leftovers(study)
        assert (study.annotations(), study.index().class_counts()) == (annotations, counts)
        assert study.infer().images[0].replaced == sum(counts.values())
    assert 4 <= failures < 8


@posix_only
def test_a_write_that_the_system_cuts_short(study):
    import resource

    study.draw((50, 50, 600, 500), "Tumor")
    study.infer()
    before, limit = checksums(study.folder), study.data_path().stat().st_size - 1000
    done = subprocess.run(
        command(study),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert done.returncode == 1
    assert "Cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert checksums(study.folder) == before
    assert not leftovers(study)


@pytest.mark.parametrize("name", ["project.qpproj", "classes.json"])
def test_a_file_that_a_disk_fails_to_report_is_not_taken_as_absent(study, name, monkeypatch):
    study.draw((0, 0, 200, 200))
    before, stat = checksums(study.folder), os.stat
    slide = shutil.copy(study.folder.parent / "colon.tif", study.folder.parent / "second.tif")

    def failing(path, **options):
        if str(path).endswith(name):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return stat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing)
        with pytest.raises((OSError, qpcells.QpcellsError), match=name):  # noqa: PT012
            if name == "project.qpproj":
                qpcells.new(study.path, slide)
            else:
                study.infer()
    assert checksums(study.folder) == before


def test_two_runs_at_once_leave_one_set_of_cells(study):
    runs = [
        subprocess.Popen(command(study, "--workers", "1"), stdout=subprocess.DEVNULL)
        for _ in range(2)
    ]
    assert [run.wait() for run in runs] == [0, 0]
    count = len(study.index())
    assert len(study.annotations()) == 1
    assert sum(study.infer().images[0].counts.values()) == count == len(study.index())


def test_a_save_in_the_middle_of_a_run_is_kept(study, caplog):
    study.draw((50, 50, 400, 500), "Tumor")
    study.infer()

    class Pathologist(Progress):
        def planned(self, result):
            study.reclassify([0], "Other")
            study.draw((420, 50, 700, 500), "Stroma")

    study.infer(progress=Pathologist())
    assert [a.class_name for a in study.annotations()] == ["Tumor", "Stroma"]
    assert study.index().class_counts()["Other"] == 1
    assert "regions grew" in caplog.text


@pytest.mark.parametrize("saves", [1, 99])
def test_a_save_at_the_last_moment_is_never_overwritten(study, saves, monkeypatch):
    study.draw((50, 50, 400, 500), "Tumor")
    monkeypatch.setattr(saving, "_RETRY_AFTER_S", 0)
    describe, drawn = saving.Change._describe_edit, []

    def interrupted(*args):
        describe(*args)
        if len(drawn) < saves:
            drawn.append(study.draw((0, 0, 9, 9), f"Note {len(drawn)}"))

    monkeypatch.setattr(saving.Change, "_describe_edit", interrupted)
    if saves == 1:
        assert study.infer().images[0].counts == study.index().class_counts()
    else:
        with pytest.raises(qpcells.QpcellsError, match="kept changing"):
            study.infer()
        with pytest.raises(qpcells.QpcellsError, match="nothing to undo"):
            study.undo()
    assert [a.id for a in study.annotations()[1:]] == [a.id for a in drawn]


def test_a_save_that_has_only_begun_is_waited_for(study, monkeypatch):
    study.draw((50, 50, 400, 500), "Tumor")
    path, backup = study.data_path(), study.data_path().with_name("data.qpdata.bkp")
    whole = path.read_bytes()

    class SlowSave(Progress):
        def planned(self, result):
            path.rename(backup)
            path.write_bytes(whole[:300])

    def finish(_):
        path.write_bytes(whole)
        backup.unlink(missing_ok=True)

    monkeypatch.setattr(saving.time, "sleep", finish)
    assert study.infer(progress=SlowSave()).images[0].counts
    assert len(study.annotations()) == 1


def test_a_half_written_file_never_replaces_a_good_one(study, monkeypatch):
    study.draw((50, 50, 400, 500), "Tumor")
    before, write = checksums(study.folder), BuiltinBackend.write

    def short(self, image, source, edit, target, scratch):
        write(self, image, source, edit, target, scratch)
        os.truncate(target, target.stat().st_size // 2)

    monkeypatch.setattr(BuiltinBackend, "write", short)
    with pytest.raises(qpcells.QpcellsError, match="did not read back"):
        study.infer()
    assert checksums(study.folder) == before
