"""Review fields, and the evaluation on them."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

import qpcells
from qpcells.analysis.fields import random_squares
from qpcells.cli import app
from qpcells.core.regions import RANDOM_FIELD, UNCERTAIN_FIELD, has_class
from tests.support import Study, checksums, discs, write_dataset


def placed(study, **options):
    return qpcells.review(study.path, **{"size_um": 50, "backend": "builtin", **options}).fields


def test_fields_are_apart_seeded_and_choose_nothing(study):
    study.infer()
    before, count = checksums(study.folder), len(study.index())

    def random_places(**options):
        return [
            f.annotation.shape.bounds
            for f in placed(study, dry_run=True, random=4, **options)
            if f.purpose == "random"
        ]

    assert random_places(uncertain=0) == random_places(uncertain=5) != random_places(seed=1)
    assert checksums(study.folder) == before
    fields = placed(study, uncertain=3, random=3) + placed(study, uncertain=2, random=2)
    shapes = [field.annotation.shape for field in fields]
    assert len(shapes) == 10
    assert shapely.union_all(shapes).area == pytest.approx(sum(shape.area for shape in shapes))
    assert [a.class_name for a in study.annotations()].count(UNCERTAIN_FIELD) == 5
    assert study.infer().plans[0].regions == 1
    assert len(study.index()) == count


def test_uncertain_fields_are_where_the_model_doubts(study):
    study.draw((0, 0, 700, 500), "Tumor")
    cells = discs(np.mgrid[10:700:20, 10:500:20].reshape(2, -1).T)
    doubtful = shapely.box(200, 100, 300, 200)
    cells.measurements["Confidence"] = np.where(
        shapely.contains_xy(doubtful, *cells.index.xy_px.T), 0.4, 0.95
    )
    study.add(cells)
    (field,) = placed(study, uncertain=1, random=0)
    assert field.annotation.shape.equals(doubtful)


def test_random_squares_are_drawn_by_area():
    drawn = [random_squares(np.array([1, 0.25, 0, 0.75]), 1, seed)[0] for seed in range(2000)]
    assert np.bincount(drawn) / 2000 == pytest.approx([0.5, 0.125, 0, 0.375], abs=0.03)


def test_the_error_is_measured_on_random_fields_only_against_what_was_predicted(study, tmp_path):
    study.infer()
    fields, index = placed(study, uncertain=2, random=3, size_um=70), study.index()

    def rows(purpose):
        shape = shapely.union_all([f.annotation.shape for f in fields if f.purpose == purpose])
        return np.flatnonzero(shapely.contains_xy(shape, *study.index().xy_px.T))

    predicted = len(rows("random"))
    study.delete([*rows("random")[:2], *rows("uncertain")[:5]])
    first = next(
        row
        for row in rows("random")
        if index.class_names[study.index().class_index[row]] != "Connective"
    )
    study.reclassify([first], "Connective")
    study.mark_reviewed(lambda a: has_class(a, "Review"))
    for _ in range(2):
        result = qpcells.evaluate(study.path, out=tmp_path / "out")
        (scores,) = result.figures["models"]
        assert result.figures["split"] == "test"
        assert [scores["detection"][key] for key in ("tp", "fp", "fn")] == [predicted - 2, 2, 0]
        assert np.trace(scores["confusion"]["counts"]) == predicted - 3
        study.infer()
    assert (
        json.loads(result.json.read_bytes(), parse_constant=pytest.fail)["models"][0]["detection"][
            "fp"
        ]
        == 2
    )
    plan = qpcells.train(study.path, tmp_path / "m", dry_run=True).plan
    assert {surveyed.image.metadata["purpose"] for surveyed in plan.images} == {"uncertain"}
    assert plan.test_images == sum(has_class(a, RANDOM_FIELD) for a in study.annotations())


def test_another_tools_detections_are_scored_against_clicks(study):
    study.draw((100, 100, 300, 300), "Validation")
    study.add(discs([(150, 150), (200, 150), (250, 150), (500, 500)], ("A", "B")))
    study.click([(151, 151), (200, 152), (120, 250)], "A")
    (scores,) = qpcells.evaluate(study.path).figures["models"]
    assert [scores["detection"][key] for key in ("tp", "fp", "fn")] == [2, 1, 1]
    assert scores["classes"]["A"]["f1"] == pytest.approx(2 / 5)


def test_the_page_has_every_part_and_keeps_text_as_text(tmp_path):
    dataset = write_dataset(
        tmp_path / "<b>data",
        patients=0,
        test=6,
        names=lambda _, classes: [
            {"Round": "inflammatory", "Long": "<script>"}[c] for c in classes
        ],
    )
    (tmp_path / "map.csv").write_text("label,class\n<script>,connective\n")
    result = qpcells.evaluate(
        dataset,
        model=["he-nuclei"] * 2,
        out=tmp_path / "out",
        by=["Site", "patient"],
        class_map=tmp_path / "map.csv",
    )
    page, scores = result.page.read_text(encoding="utf-8"), result.figures["models"][0]
    for part in (
        "Detection F1",
        "mPQ+",
        "only the parent is labelled",
        "Confusion",
        "FROC",
        "Bland-Altman",
        "By site",
        "&lt;script&gt;",
    ):
        assert part in page
    assert not re.search("<script|<b>|https?:", page)
    assert list(scores["strata"]["site"]["values"]) == ["A", "B"]
    assert scores["froc"][-1]["recall"] >= scores["detection"]["recall"] > 0.9
    assert scores["classes"]["Connective"]["labels"] == result.figures["labels"]["<script>"]


def test_the_tutorial(steps, tmp_path, monkeypatch):
    """Its commands run as written, with a script in the pathologist's place."""
    from tests.tutorial import correct_fields

    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
    commands = [
        line for block in re.findall(r"```sh\n(.*?)```", text, re.S) for line in block.splitlines()
    ]
    assert len(commands) >= 7
    steps(60)
    for command in commands:
        arguments = shlex.split(command)[1:]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if arguments[0] == "review":
            correct_fields(Study(tmp_path / "loop/project.qpproj"))
    assert "Fibroblast" in Study(tmp_path / "loop/project.qpproj").index().class_counts()
    before, after = (
        json.loads((tmp_path / name / "evaluation.json").read_bytes())["models"][0]
        for name in ("before", "after")
    )
    assert "Fibroblast" in set(after["classes"]) - set(before["classes"])
    assert after["detection"]["f1"] > 0.85
