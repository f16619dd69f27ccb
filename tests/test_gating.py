import csv
import json
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import qpcells
from qpcells import PartlyFailedError, QpcellsError
from qpcells.core.cells import Cells
from qpcells.core.outlines import Outlines
from qpcells.core.raster import paint_shapes
from qpcells.datasets.opening import read_dataset
from qpcells.evaluation.matching import match_points
from qpcells.markers import logic
from qpcells.markers.proposing import propose
from qpcells.markers.rules import read_rules
from qpcells.markers.thresholds import read_thresholds
from qpcells.training import recipes
from tests.multiplex import render_multiplex, write_multiplex
from tests.support import SHARED, Study, checksums, discs, needs_qupath, needs_shared
from tests.test_cli import run

PLANES, CENTRES, KINDS = render_multiplex(420, 300)
T, B = "Immune cells: Lymphocyte: T (other)", "Immune cells: Lymphocyte: B"
EXPECTED = {
    "CD3": T,
    "CD3 CD8": "Immune cells: Lymphocyte: Cytotoxic T",
    "CD20": B,
    "CD68": "Immune cells: Macrophage",
    "PanCK": "Epithelial",
    "": "Other",
}
TWO_CLASSES = """
[[exclude]]
reason = "<b>Both</b>"
when = "CD3 & CD8"
[[class]]
name = "T"
when = "cd3"
[[class]]
name = "B"
when = "CD20 and not CD3"
"""


@pytest.fixture
def cells(tmp_path):
    """A project whose cells are found but not gated."""
    study = Study(
        qpcells.new(tmp_path / "study", write_multiplex(tmp_path / "core 1.ome.tif", PLANES)).path
    )
    study.infer()
    return study


def gate(study, **options):
    return qpcells.gate(study.path, **{"backend": "builtin", **options})


def classes(study):
    index = study.index()
    match = match_points(CENTRES, index.xy_px, 4)
    rows = match.prediction_index[np.argsort(match.label_index)]
    return [index.class_names[at] for at in index.class_index[rows]]


def written(folder, text, name="rules.toml"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def test_all_65536_patterns_give_the_intestinal_counts():
    rules, notes = read_rules("intestine")
    patterns = np.array(list(product([False, True], repeat=16)))
    decided = Counter(
        rules.decide(dict(zip(rules.markers, patterns.T, strict=True)), len(patterns)).tolist()
    )
    assert [decided[-n] for n in range(1, 13)] == [
        46080,
        9424,
        4560,
        2128,
        912,
        128,
        1016,
        512,
        248,
        372,
        0,
        93,
    ]
    assert [decided[n] for n in range(15)] == [0, 4, 4, 3, 2, 1, 2, 6, 6, 4, 4, 4, 4, 1, 18]
    assert notes == read_rules("immune")[1] == []


@pytest.mark.parametrize(
    ("positive", "number"),
    [
        ("Vimentin CD45 CD3d CD4", 7),
        ("PanCK Sox9", 14),
        ("Muc2", 1),
        ("PanCK Vimentin", -1),
        ("Vimentin CD4", -5),
        ("CD45 CD3d CD4", -6),
        ("PanCK CD45 CD3d CD8", -12),
    ],
)
def test_the_intestinal_spot_checks(positive, number):
    rules, _ = read_rules("intestine")
    assert rules.decide({m: np.array([m in positive.split()]) for m in rules.markers}, 1) == number


conditions = st.recursive(
    st.sampled_from("abcd"),
    lambda inner: st.one_of(
        inner.map("not {}".format),
        inner.map("({})".format),
        st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(" ".join),
    ),
    max_leaves=12,
)


@given(conditions)
def test_conditions_mean_what_they_do_in_python(text):
    patterns = np.array(list(product([False, True], repeat=4)))
    expected = [bool(eval(text, dict(zip("abcd", row, strict=True)))) for row in patterns]
    parsed = logic.parse(text)
    assert logic.holds(parsed, dict(zip("abcd", patterns.T, strict=True))).tolist() == expected
    example = logic.Search().example(parsed)
    assert (
        eval(text, {name: name in example for name in "abcd"}) if any(expected) else example is None
    )


@given(st.text(alphabet="ab &|!()+-?\"'.;_", max_size=20))
def test_any_text_parses_or_says_why_not(text):
    try:
        assert isinstance(logic.parse(text), logic.Condition.__value__)
    except ValueError as error:
        assert "should" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[class]]\nname="A"\nwhen="CD3"\n[[class]]\nname="B"\nwhen="CD8"',
            "only CD3, CD8 would be both 'A' and 'B'",
        ),
        (
            "[[class]]\nname=\"A\"\nwhen=\"__import__('os').system('x')\"",
            "'\\(' comes where & or | should",
        ),
        ('[[class]]\nname="A"\nwhen="CD3 &"', "the end comes where a marker should"),
        ('[[class]]\nname="A"\nwhen="' + "(" * 50 + 'a"', "nested more than 40"),
        ('[[class]]\nname="A"\nwen="CD3"', "has 'wen'"),
        ('[[class]]\nname=3\nwhen="CD3"', "wrong kind"),
        ('[[class]]\nname="A"\nwhen="CD3"\ncolour=[1,2,300]', "colour of 'A'"),
        ('[groups]\nG="G | a"\n[[class]]\nname="A"\nwhen="G"', "defined before"),
        (
            '[groups]\ng0="a"\n' + "".join(f'g{n + 1}="g{n} | !g{n}"\n' for n in range(60)),
            "over 5,000 times",
        ),
        ("format_version = 2", "newer qpcells"),
        ("", "at least one"),
        ("[[class", "Expected"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_bad_rules_are_refused_by_name(text, message, tmp_path):
    with pytest.raises(QpcellsError, match=f"rules.toml: .*{message}"):
        read_rules(written(tmp_path, text))


def test_gaps_and_unreachable_classes_are_named(tmp_path):
    _, notes = read_rules(
        written(tmp_path, TWO_CLASSES + '[[class]]\nname="C"\nwhen="CD3+ & CD8+"')
    )
    assert "No cell can become 'C'" in notes[0]
    assert "a cell that is positive for nothing gets no class" in notes[1]


@pytest.mark.parametrize("share", [0.004, 0.05, 0.5, 0.9])
def test_a_proposal_parts_two_populations(share):
    rng = np.random.default_rng(0)
    positive = rng.random(20_000) < share
    means = 100 + np.where(positive, 900, 60) * rng.lognormal(0, 0.3, len(positive))
    proposal = propose(means)
    assert not proposal.doubtful
    assert np.mean(means[positive] >= proposal.threshold) > 0.9
    assert np.mean(means[~positive] >= proposal.threshold) < 0.002


@pytest.mark.parametrize(
    "means", [np.random.default_rng(0).normal(100, 5, 5000), np.zeros(50), np.array([7.0])]
)
def test_a_proposal_does_not_split_a_background(means):
    proposal = propose(means)
    assert proposal.doubtful
    assert np.mean(means >= proposal.threshold) < 0.01


def test_proposals_are_marked_until_a_person_confirms_them(cells, backend, tmp_path):
    printed = run("gate", cells.path, "--backend", backend)
    assert classes(cells) == [EXPECTED[kind] for kind in KINDS]
    assert "by unconfirmed thresholds" in printed
    assert cells.cells().measurements["Gate: Unconfirmed"].all()
    page, table = cells.folder / "gating/image-1.html", cells.folder / "gating/thresholds.csv"
    assert "Unconfirmed" in page.read_text(encoding="utf-8")
    assert page.read_text(encoding="utf-8").count("<img") == 10
    qpcells.export(cells.path, tmp_path / "first")
    assert (
        read_dataset(tmp_path / "first")[0].metadata["labelled by"]
        == "gating with unconfirmed thresholds"
    )

    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    for row in rows:
        row.update({"threshold": "99999"} if row["marker"] == "CD20" else {"status": "ok"})
    edited = "\r\n".join(
        ";".join(line).replace(".", ",").replace(",ome,", ".ome.")
        for line in [rows[0], *(r.values() for r in rows)]
    )
    table.write_bytes(edited.encode())
    assert not gate(cells, backend=backend).images[0].unconfirmed
    assert table.read_bytes() == edited.encode()
    assert B not in classes(cells)
    assert not cells.cells().measurements["Gate: Unconfirmed"].any()
    assert "nconfirmed" not in page.read_text(encoding="utf-8")
    cells.undo(backend)
    assert classes(cells) == [EXPECTED[kind] for kind in KINDS]


def test_proposals_join_a_persons_table_in_its_own_manner(cells):
    (cells.folder / "gating").mkdir()
    own = "My gates\r\nMarker;Note;Threshold;Image;Status\r\nCD3;checked twice;700,5;core 1;"
    table = cells.folder / "gating/thresholds.csv"
    table.write_bytes(own.encode())
    first = gate(cells).images[0]
    assert table.read_bytes().startswith(own.encode() + b"\r\nCD20;;")
    assert [g.threshold for g in gate(cells).images[0].gates] == [g.threshold for g in first.gates]
    assert set(first.unconfirmed) == {"CD8", "CD20", "CD68", "PanCK"}


@pytest.mark.parametrize(
    "text",
    [
        "image,marker,threshold\ncore 1.ome.tif,CD3,700.5\ncore 1.ome.tif,CD8,700\ncore 1.ome.tif,CD20,700\n",
        "\ufeffThresholds, March\n\nIMAGE; Marker ;THRESHOLD\nCORE 1;cd3;700,5\n;;\ncore 1;Cd8;700\ncore 1;CD-20;700\n",
        "marker\tthreshold\nCD3e\t700.5\nCD8a\t7e2\nCD20\t700\nCD4\t5\n",
    ],
)
def test_a_table_as_people_save_it(cells, text, tmp_path):
    result = gate(
        cells, rules=written(tmp_path, TWO_CLASSES), thresholds=written(tmp_path, text, "t.csv")
    )
    (image,) = result.images
    assert [g.threshold for g in image.gates] == [700.5, 700, 700]
    assert classes(cells) == [{"CD3": "T", "CD20": "B"}.get(kind, "") for kind in KINDS]
    assert image.decided[-1] == KINDS.count("CD3 CD8")
    assert Counter(cells.cells().measurements["Gate: Rule"].tolist()) == image.decided
    assert "&lt;b&gt;Both" in image.page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("*,CD3,5", "no threshold for its CD8, CD20"),
        ("*,CD3,5\n*,cd3,6", "two thresholds, in t.csv, line 2 and in t.csv, line 3"),
        ("*,CD3,high", "line 2: 'high' is not a number"),
        ("*,,5", "line 2: there is no marker"),
        ("*,CD3,700,5", "more values than the header"),
    ],
)
def test_a_bad_table_changes_nothing(cells, rows, message, tmp_path):
    before = checksums(cells.folder)
    with pytest.raises(QpcellsError, match=message):
        gate(
            cells,
            rules=written(tmp_path, TWO_CLASSES),
            thresholds=written(tmp_path, f"image,marker,threshold\n{rows}", "t.csv"),
        )
    assert checksums(cells.folder) == before


def test_a_dry_run_and_a_panel_that_lacks_markers_change_nothing(cells):
    before = checksums(cells.folder)
    assert gate(cells, dry_run=True).images[0].decided
    with pytest.raises(PartlyFailedError, match="no channel for NaKATPase, Muc2"):
        gate(cells, rules="intestine")
    assert checksums(cells.folder) == before


def test_one_channel_can_have_two_gates(cells, tmp_path):
    rules = 'first_match = true\n[gates]\nCD3hi = "CD3"\n[[class]]\nname="High"\nwhen="CD3hi"\n[[class]]\nname="Low"\nwhen="CD3"'
    cut = np.sort(cells.cells().measurements["Cell: CD3: Mean"])[-10]
    table = written(tmp_path, f"marker,threshold\nCD3,700\nCD3hi,{cut}", "t.csv")
    decided = gate(cells, rules=written(tmp_path, rules), thresholds=table).images[0].decided
    assert (decided[1], decided[2]) == (10, sum("CD3" in kind for kind in KINDS) - 10)


def test_a_persons_correction_survives_gating(cells):
    gate(cells)
    cells.reclassify([0], "Mine")
    cells.add(discs([[5, 5]], ["Drawn"]))
    assert gate(cells).images[0].kept == 1
    assert {"Mine", "Drawn"} < set(cells.index().class_counts())


def check_classifier_is_used(cells):
    (used,) = (g for g in gate(cells).images[0].gates if g.marker == "CD20")
    assert (used.threshold, used.compartment, used.confirmed) == (12345, "Nucleus", True)
    assert "CD20" not in [t.marker for t in read_thresholds(cells.folder / "gating/thresholds.csv")]


def test_qupaths_classifiers_set_thresholds(cells):
    (folder := cells.folder / "classifiers/object_classifiers").mkdir()
    for name, value in (("B cells", 1), ("B cells in core 1", 12345)):
        function = {
            "classifier_fun": "ClassifyByMeasurementFunction",
            "measurement": "CD20: Nucleus: Mean",
            "threshold": value,
        }
        written(
            folder,
            json.dumps({"object_classifier_type": "SimpleClassifier", "function": function}),
            f"{name}.json",
        )
    check_classifier_is_used(cells)


@needs_qupath
def test_a_composite_classifier_that_qupath_saved_is_read(cells):
    cells.in_qupath(
        """import qupath.lib.classifiers.object.ObjectClassifiers as C
        def one = new C.ClassifyByMeasurementBuilder('Nucleus: CD20: Mean').threshold(12345).aboveEquals(getPathClass('CD20')).build()
        def two = new C.ClassifyByMeasurementBuilder('Cell: Area µm^2').threshold(5).aboveEquals(getPathClass('Big')).build()
        getProject().objectClassifiers.put('both', C.createCompositeClassifier(one, two))"""
    )
    check_classifier_is_used(cells)


def test_objects_from_a_label_image_are_measured_and_gated(tmp_path):
    study = Study(
        qpcells.new(tmp_path / "study", write_multiplex(tmp_path / "core.ome.tif", PLANES)).path
    )
    tifffile.imwrite(
        tmp_path / "core.tif", paint_shapes(discs(CENTRES, radius=8).outlines.shapes(), 300, 420)
    )
    qpcells.import_objects(
        study.path, tmp_path / "core.tif", image="core.ome.tif", backend="builtin"
    )
    gate(study)
    assert classes(study) == [EXPECTED[kind] for kind in KINDS]
    assert "CD3: Mean" in study.cells().measurements


def test_gated_cells_feed_export_and_train(cells, tmp_path, monkeypatch):
    qpcells.new(
        cells.path, write_multiplex(tmp_path / "core 2.ome.tif", render_multiplex(200, 200, 1)[0])
    )
    cells.infer()
    gate(cells, rules=written(tmp_path, TWO_CLASSES))
    labels = qpcells.export(cells.path, tmp_path / "set", images="core 1").labels
    named = {"T": KINDS.count("CD3"), "B": KINDS.count("CD20")}
    assert labels == {**named, "": len(KINDS) - sum(named.values())}

    monkeypatch.setattr(
        "qpcells.workflows.train.prepare", lambda *a: replace(recipes.prepare(*a), most_steps=2)
    )
    trained = qpcells.train(cells.path, tmp_path / "model", device="cpu").models[0]
    assert (trained.card.stain, trained.card.training["started_from"]) == (
        "fluorescence",
        "fluo-nuclei",
    )
    assert "unconfirmed" in trained.card.training_data[0]["credit"]
    assert set(cells.infer(model=trained.path).images[0].counts) <= {"T", "B"}


@needs_shared
def test_the_mibi_table_gives_the_calls_worked_out_here(tmp_path):
    folder = SHARED / "data/mxif/mibi_granuloma"
    rows, cuts = (
        list(csv.DictReader((folder / name).read_text().splitlines()))
        for name in ("other_fields_cell_table.csv", "thresholds.csv")
    )
    cuts = {row["marker"]: float(row["threshold"]) for row in cuts if row["marker"] in rows[0]}

    def call(row):
        on = {marker for marker, cut in cuts.items() if float(row[marker]) >= cut}
        rivals = [m for m in ("CD20", "CD3", "CD68", "PanCK", "E-cadherin") if m in on]
        on -= set(rivals) - {max(rivals, key=lambda m: float(row[m]) / cuts[m], default=None)}
        if "CD20" in on:
            return "B"
        if "CD3" in on:
            return {"CD4": "Helper T", "CD8": "Cytotoxic T"}.get(
                "".join(on & {"CD4", "CD8"}), "T (other)"
            )
        return "Macrophage" if "CD68" in on else None

    study = Study(
        qpcells.new(tmp_path / "study", write_multiplex(tmp_path / "a.ome.tif", PLANES)).path
    )
    plain = discs([(n, 0) for n in range(len(rows))], [""])
    means = {f"Cell: {m} mean": np.array([row[m] for row in rows], np.float32) for m in cuts}
    study.add(Cells(plain.index, plain.outlines, Outlines.none(len(rows)), means))
    gate(study, thresholds=folder / "thresholds.csv")
    index = study.index()
    in_order = index.class_index[np.argsort(index.xy_px[:, 0])]
    names = [index.class_names[at].rpartition(": ")[2] for at in in_order]
    expected = [call(row) for row in rows]
    assert [name if name in set(expected) else None for name in names] == expected
    assert len(set(expected)) == 6
