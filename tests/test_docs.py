"""Follow the docs as a new user would, on small synthetic slides."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.main import get_command

import qpcells
from qpcells.cli import app
from qpcells.models.hovernet.network import HoverNet
from qpcells.slides.synthetic import render_section, write_pyramid
from qpcells.study import store
from scripts import reference
from tests.multiplex import render_multiplex, write_multiplex
from tests.support import Study, write_dataset
from tests.test_cli import run
from tests.test_ihc import stained
from tests.tutorial import correct_fields

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONLY_PARSED = re.compile(r"--cluster|mesmer|study serve|resnet|\.\./shared|--out taught")
"""These need a network, other data, a second process or hours. Other tests run their like."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    parts = (shlex.split(part, comments=True) for line in lines for part in line.split("&&"))
    return [words[1:] for words in parts if words and Path(words[0]).name == "qpcells"]


def he_slide(name="a", seed=0):
    write_pyramid(path := Path(f"slides/{name}.svs"), render_section(900, 700, seed)[0], 0.5)
    return path


def analysed(name="a"):
    qpcells.infer(qpcells.new("study", he_slide(name)).path)


def ihc_slides():
    for marker in ("CD3", "Ki67"):
        rgb = stained([0, 1.2], rings=marker == "CD3", side=400)[0]
        write_pyramid(Path(f"slides/case12_{marker}.svs"), rgb, 0.5)


def click_lymphocytes():
    study, (_, xy, levels) = Study("study/project.qpproj"), stained([0, 1.2], rings=True, side=400)
    for left in (5, 125, 245):
        study.draw((left, 5, left + 120, 395), "Training")
    study.click(xy[levels > 0], "Lymphocyte")


def files_to_import():
    analysed("colon-07")
    qpcells.cells("study", "results")
    qpcells.undo("study")
    nucleus = {"contour": [[10, 10], [14, 10], [14, 14]], "type": 2}
    Path("nuclei.json").write_text(json.dumps({"mag": None, "nuc": {"1": nucleus}}))
    Path("type_info.json").write_text('{"2": ["inflam", [0, 255, 0]]}')
    Path("samples.csv").write_text(blocks(ROOT / "docs/exchange.md", "csv")[0])


def corrected():
    qpcells.demo("study")
    qpcells.review("study", images="synthetic-he.tif")
    correct_fields(Study("study/project.qpproj"))
    for name in ("lizard", "more-labels"):
        write_dataset(Path(name))


def for_teaching():
    slides = [
        write_multiplex(Path(f"slides/P{n}.ome.tif"), render_multiplex(300, 260, n)[0])
        for n in range(5)
    ]
    qpcells.infer(qpcells.new("mxif", slides).path)
    qpcells.gate("mxif")
    for name in ("he-study", "cohort"):
        qpcells.new(name, he_slide(), type="he")
    Path("sites.csv").write_text("image,site\na,Bern")
    qpcells.metadata("cohort", "sites.csv")
    qpcells.stain("mxif", "scans")
    qpcells.new("restained", sorted(Path("scans").rglob("*.ome.tif")), type="he")
    torch.save({"desc": HoverNet("fast", 3, width=8).state_dict()}, "net_epoch=50.tar")


STARTS = {
    "README": he_slide,
    "api": he_slide,
    "pathologists": he_slide,
    "infer": he_slide,
    "ihc": ihc_slides,
    "fluorescence": lambda: write_multiplex(
        Path("slides/a.ome.tif"), render_multiplex(420, 300)[0]
    ),
    "exchange": files_to_import,
    "learning": corrected,
    "evaluation": corrected,
    "teaching": for_teaching,
    **dict.fromkeys(("qupath", "scores", "study"), analysed),
}
BY_A_PERSON = {
    "train study --recipe unet": click_lymphocytes,
    "study report": lambda: store.Study(Path("readers")).answer("Ann", 0, 3),
    "export loop": lambda: correct_fields(Study("loop/project.qpproj")),
}
"""What a person does before a command."""


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) or blocks(p, "python")], ids=lambda p: p.stem
)
def test_the_commands_of_a_page_work_in_turn(page, steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slides").mkdir()
    STARTS.get(page.stem, list)()
    for words in commands(page):
        line = " ".join(words)
        steps(60 if "cyclegan" in words else 2)
        if ONLY_PARSED.search(line):
            command = get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("qpcells", words)
            continue
        for start, act in BY_A_PERSON.items():
            if line.startswith(start):
                act()
        assert run(
            *(w for word in words for w in (sorted(Path().glob(word)) if "*" in word else [word]))
        )
    for code in blocks(page, "python"):
        exec(code, {})


def test_the_references_are_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, "run python -m scripts.reference"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
