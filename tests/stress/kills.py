"""Kill runs at random moments while they write, and check the project after each.

    python -m tests.stress.kills 200 [builtin|paquo]

Each run is a fork of one warm process, so that it spends its life writing. POSIX only.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import qpcells
from qpcells.core.ids import find_ids
from qpcells.projects.saving import Change
from qpcells.slides.synthetic import render_section, write_pyramid
from tests.support import Study, discs


def prepared(folder):
    write_pyramid(folder / "a.tif", render_section(400, 300)[0], 0.5)
    study = Study(qpcells.new(folder / "study", folder / "a.tif").path)
    study.draw((20, 20, 380, 280), "Tumor", name="irreplaceable")
    # Cells of another tool, outside the region, make the file big enough to be caught half-written.
    study.add(discs(1000 + np.random.default_rng(0).random((20_000, 2)) * 1e4))
    study.infer(workers=1)
    study.reclassify([0], "Corrected")
    return study


def killed_run(study, backend, delay_s):
    """Start a run, and kill it `delay_s` after it starts to write. Return how long it wrote."""
    ready, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        edit_image = Change.edit_image
        Change.edit_image = lambda *args: os.write(writing, b"w") and edit_image(*args)
        try:
            study.infer(backend=backend, workers=1)
        finally:
            os._exit(0)
    os.close(writing)
    assert os.read(ready, 1) == b"w"
    os.close(ready)
    started = time.monotonic()
    if delay_s is not None:
        time.sleep(delay_s)
        os.killpg(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    return time.monotonic() - started, os.WIFSIGNALED(status)


def main(runs, backend="builtin"):
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    rng, outcomes = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as folder:
        study = prepared(Path(folder))
        study.infer(workers=1)
        annotations, first = study.annotations(), study.index()
        writing_s, _ = killed_run(study, backend, None)
        while outcomes["old file"] + outcomes["new file"] < int(runs):
            before = study.index()
            _, killed = killed_run(study, backend, rng.uniform(0, writing_s))
            after = study.index()
            assert study.annotations() == annotations
            assert after.class_counts() == first.class_counts()
            assert study.project.classes()
            unchanged = (find_ids(after.ids, before.ids) >= 0).all()
            outcomes["too late" if not killed else "old file" if unchanged else "new file"] += 1

            assert study.infer(workers=1).images[0].kept == 1
            assert study.index().class_counts() == first.class_counts()
            litter = [*study.folder.rglob("*partial"), *study.folder.rglob("staging")]
            assert not litter, litter
    print(
        f"{runs} runs killed within {writing_s:.2f} s of writing, with nothing lost: "
        f"{dict(outcomes)}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
