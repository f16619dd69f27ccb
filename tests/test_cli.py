import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import qpcells
from qpcells.cli import app
from tests.support import FIXTURES, Study

PACKAGE = Path(qpcells.__file__).parent
LAYERS = [
    {"core"},
    {"projects", "slides", "models", "evaluation", "analysis", "reports", "markers", "stains"},
    {"inference", "datasets", "study"},
    {"training"},
    {"workflows"},
    {"terminal"},
    {"commands"},
    {"cli"},
]


def run(*arguments, status=0):
    result = CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.stdout


def test_every_command_in_turn(slide_file, tmp_path):
    project = tmp_path / "my study.v2"
    assert "Added 1 image" in run("new", project, slide_file)
    assert "nothing was written" in run("infer", project, "--dry-run")
    printed = run("infer", project / "project.qpproj", "--device", "cpu")
    (image,) = json.loads(run("info", project, "--json"))["images"]
    count = image["objects"]["detection"]
    assert (image["id"], image["name"], image["pixel_size_um"]) == (1, "colon.tif", 0.5)
    assert image["objects"] == {
        "annotation": 1,
        "detection": count,
        "cell": 0,
        "tile": 0,
        "tma_core": 0,
    }
    for part in (
        "H&E (from its colours)",
        "he-nuclei learned from",
        "Device   CPU",
        "Immune cells: Lymphocyte",
        f"Wrote {count} cells",
        "Reload data",
    ):
        assert part in printed
    assert f"Wrote {count} cells" in run("cells", project, tmp_path / "out")
    assert str(count) in run("import", project, tmp_path / "out/colon.tif.geojson")
    (tmp_path / "sheet.csv").write_text("image,patient\ncolon,P1")
    assert "Changed 1 value" in run("metadata", project, tmp_path / "sheet.csv")
    assert "patient=P1" in run("info", project)
    assert "`metadata`" in run("undo", project)
    assert "`infer`" in run("undo", project)
    assert "Find cells in selected annotations" in run("scripts", project)
    assert "CC BY-NC-SA" in run("models")
    assert json.loads(run("models", "he-nuclei", "--json"))["models"][0]["stain"] == "he"


def test_doctor_names_each_images_problem_and_its_fix(study, tmp_path):
    assert "720 x 560 px; 0.5 µm/px from the project; H&E" in run("doctor", study.path)
    (tmp_path / "colon.tif").unlink()
    lines = run("doctor", study.path, status=1).splitlines()
    assert [line.split()[1] for line in lines] == [
        "System:",
        "Device:",
        "Readers:",
        "Models:",
        "QuPath:",
        "Project:",
        "colon.tif:",
    ]
    assert lines[-1].startswith("FIX")
    assert "--slides" in lines[-1]


def test_info_does_not_trust_a_stale_summary(study):
    study.infer()
    study.delete(slice(None))
    assert qpcells.info(study.path).images[0].objects["detection"] == 0


@pytest.mark.parametrize("arguments", [["--help"], ["info", FIXTURES / "0.7.0/cells"]])
def test_help_and_info_load_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qpcells", *arguments],
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "numba", "shapely", "jpype"}


def test_a_console_without_unicode_still_shows_every_name(tmp_path):
    study = Study.of_fixture("0.7.0/cells", tmp_path)
    study.rewrite(lambda document: document["images"][0].update(imageName="腫瘍 \x1b[2J[bold]"))
    done = subprocess.run(
        [sys.executable, "-m", "qpcells", "info", study.path],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert rb"\u816b\u760d  [2J[bold]" in done.stdout


def test_no_module_takes_a_failing_disk_for_a_missing_file():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    assert [path for path, text in sources.items() if ".exists(" in text] == [], "use files.exists"


def test_imports_point_one_way():
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    checked = 0
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if (
                own in level
                and isinstance(node, ast.ImportFrom)
                and node.module.startswith("qpcells.")
            ):
                other = node.module.split(".")[1]
                assert other == own or level[other] < level[own], f"{path} imports {other}"
                checked += 1
    assert checked > 100
