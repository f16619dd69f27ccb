"""Projects of other shapes than the one that `infer` was tuned on."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely

import qpcells
from benchmarks.support import DATA, write_dense_slide
from qpcells.core.objects import ROOT, Annotation
from qpcells.projects.qpdata import classes
from tests.support import Study

_SPREAD_MM2, _SPREAD_PX = 200, 28_000


def _dense(mm2: float, *how: object) -> Callable[[Path], Study]:
    def make(folder: Path) -> Study:
        write_dense_slide(folder / "slide.tif", mm2, *how)
        return Study(qpcells.new(folder / "study", folder / "slide.tif").path)

    return make


def _real(name: str, **about: object) -> Callable[[Path], Study]:
    return lambda folder: Study(qpcells.new(folder / "study", DATA / "slides" / name, **about).path)


def _many_images(folder: Path) -> Study:
    fields = sorted((DATA / "he/crchisto/test").glob("*.jpg"))
    files = [shutil.copy(fields[n % len(fields)], folder / f"{n}.jpg") for n in range(500)]
    return Study(qpcells.new(folder / "study", files, type="he", pixel_size_um=0.55).path)


def _many_annotations(folder: Path) -> Study:
    study, rng = _dense(_SPREAD_MM2)(folder), np.random.default_rng(0)
    with study.person() as edit:
        for circle in shapely.buffer(shapely.points(rng.uniform(50, _SPREAD_PX, (5000, 2))), 50):
            edit.add_annotation(Annotation(circle, "Tumor"))
    return study


def _tissue_microarray(folder: Path) -> Study:
    """Draw 100 cores of 0.6 mm. A core is stored as an annotation is, with one more byte."""
    study, places = (
        _dense(_SPREAD_MM2)(folder),
        np.mgrid[1400:_SPREAD_PX:2800, 1400:_SPREAD_PX:2800],
    )
    with study.person() as edit:
        for number, circle in enumerate(
            shapely.buffer(shapely.points(places.reshape(2, -1).T), 600)
        ):
            *members, last = edit.builder.annotation(Annotation(circle, name=str(number))).extra()
            last.data += b"\0"
            edit.additions[ROOT].append(
                classes.instance(classes.PATH_OBJECTS["tma_core"], *members, last)
            )
    assert sum(annotation.is_core for annotation in study.annotations()) == 100
    return study


INPUTS: dict[str, Callable[[Path], Study]] = {
    "JPEG, 0.5 µm": _dense(20),
    "JPEG, 0.25 µm": _dense(20, 0.25),
    "JPEG 2000, 0.5 µm": _dense(20, 0.5, "jpeg2000"),
    "A real SVS": _real("CMU-1-Small-Region.svs"),
    "A real SVS of JPEG 2000, 1 µm": _real("TCGA-CR-7395-01A-01-TS1.svs", pixel_size_um=1),
    "A real NDPI, fluorescent": _real("test3-TRITC.ndpi", type="fluorescence"),
    "500 images": _many_images,
    "5,000 circles of 50 µm": _many_annotations,
    "A TMA of 100 cores": _tissue_microarray,
}
