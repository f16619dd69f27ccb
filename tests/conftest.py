import os
import shutil

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

import qpcells
from qpcells.slides.synthetic import render_section, write_pyramid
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
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=path,
            args=[
                f"--disable-{name}"
                for name in ("gpu", "quic", "background-networking", "component-update", "sync")
            ],
        )
        yield launched
        launched.close()
