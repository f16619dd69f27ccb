"""Every command in turn, on H&E of real tissue and on synthetic fluorescence."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import qpcells
from benchmarks import support
from qpcells.core.regions import has_class
from qpcells.models.resnet import PatchResNet
from qpcells.study import store
from tests.multiplex import render_multiplex, write_multiplex
from tests.support import Study

_MINUTES = 0.1


class Step(NamedTuple):
    label: str
    arguments: tuple
    call: Callable[[], object]

    def seconds(self, from_python: bool) -> float:
        if not from_python:
            return support.qpcells(*self.arguments).wall_s
        started = time.perf_counter()
        self.call()
        return time.perf_counter() - started


def step(
    command: str, *given: object, label: str = "", function: str = "", **options: object
) -> Step:
    """Make a command line and the same call. An option's name may be `python__command_line`."""
    flags = [
        f"--{name.rpartition('__')[2].replace('_', '-')}" + f"={value}" * (value is not True)
        for name, value in options.items()
    ]
    named = {name.partition("__")[0]: value for name, value in options.items()}
    call = getattr(qpcells, function or command.replace(" ", "_"))
    return Step(
        f"`{command}`{label}", (*command.split(), *given, *flags), lambda: call(*given, **named)
    )


def write_inputs(folder: Path, area_mm2: float) -> None:
    support.write_dense_slide(folder / "he.tif", area_mm2)
    side = round(area_mm2**0.5 * 2000)
    write_multiplex(folder / "glow.ome.tif", render_multiplex(side, side)[0])
    (folder / "sheet.csv").write_text("image,patient\nhe.tif,P1\n")
    weights = PatchResNet(14).state_dict()
    torch.save({k: v for k, v in weights.items() if k != "log_prior"}, folder / "resnet.pt")


def steps(inputs: Path, work: Path) -> Iterator[Step]:
    """Each step must be run before the next is asked for."""
    he, other, glow, virtual = (work / name for name in ("he", "other", "glow", "virtual"))
    yield step("new", he, inputs / "he.tif")
    yield step("infer", he)
    yield step("infer", he, label=" again")
    yield step("info", he)
    yield step("doctor", he)
    yield step("measure", he)
    yield step("classify", he, model="he-nuclei")
    yield step("cells", he, work / "cells.csv", label=" to CSV")
    yield step("cells", he, work / "geojson", label=" to GeoJSON")
    qpcells.new(other, inputs / "he.tif")
    yield step("import", other, work / "geojson/he.tif.geojson", function="import_objects")
    yield step("undo", other)
    yield step("metadata", he, inputs / "sheet.csv")
    yield step("scripts", he)
    yield step("review", he)
    Study(he / "project.qpproj").mark_reviewed(lambda field: has_class(field, "Review"))
    yield step("export", he, work / "set")
    yield step("train", he, label=", given 6 s", out=work / "mine", minutes=_MINUTES)
    yield step("evaluate", he, model="he-nuclei", out=work / "scores")
    yield step("report", he, out=work / "report.html")
    yield step("study new", he, work / "readers", readers__reader="A")
    store.Study(work / "readers").answer("A", 0, 3)
    yield step("study report", work / "readers")
    qpcells.new(glow, inputs / "glow.ome.tif")
    yield step("infer", glow, label=", fluorescence")
    yield step("gate", glow)
    yield step("stain", glow, out=virtual)
    yield step("transfer", glow, virtual)
    yield step("convert", inputs / "resnet.pt", work / "converted")
    yield step("models", function="list_models")
    yield step("demo", work / "demo")
