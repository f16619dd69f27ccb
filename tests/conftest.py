import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import settings

import qpcells
from qpcells.slides.synthetic import render_section, write_pyramid
from qpcells.training import cyclegan_task, recipes
from qpcells.training.loop import Budget
from tests.support import Study

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def section():
    """Synthetic H&E at 0.5 µm/px, and the centres and kinds of its nuclei."""
    return render_section(720, 560, seed=3)


@pytest.fixture(scope="session")
def slide_file(section, tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "colon.tif"
    write_pyramid(path, section[0], 0.5, compression="zlib")
    return path


@pytest.fixture
def study(slide_file, tmp_path):
    """A project of one slide that was never opened."""
    slide = shutil.copy(slide_file, tmp_path)
    return Study(qpcells.new(tmp_path / "study", slide).path)


@pytest.fixture(params=["builtin", "paquo"])
def backend(request):
    if request.param == "paquo" and not os.environ.get("PAQUO_QUPATH_DIR"):
        pytest.skip("needs QuPath: set PAQUO_QUPATH_DIR")
    return request.param


@pytest.fixture(scope="module")
def browser():
    if not (
        path := next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
    ):
        pytest.skip("needs Chromium on the path")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=path,
            args=[
                f"--disable-{name}"
                for name in ("gpu", "quic", "background-networking", "component-update", "sync")
            ],
        )
        yield launched
        launched.close()


@pytest.fixture
def steps(monkeypatch):
    """Shrink every training, and give a function that sets its length."""

    def limit(count):
        def prepare(*arguments):
            return replace(recipes.prepare(*arguments), most_steps=count, validations=1)

        monkeypatch.setattr("qpcells.workflows.train.prepare", prepare)
        monkeypatch.setattr(
            "qpcells.workflows.train_translation.Budget", lambda *_: Budget(count, validations=2)
        )

    monkeypatch.setattr(recipes, "PAPER_BATCH", 16)
    monkeypatch.setitem(recipes.INPUT_PX, "fast", 152)
    monkeypatch.setitem(
        cyclegan_task.SETTINGS,
        "fast",
        replace(
            cyclegan_task.SETTINGS["fast"],
            width=8,
            blocks=1,
            crop_px=48,
            rate=4e-3,
            anchored_share=0.95,
        ),
    )
    return limit
