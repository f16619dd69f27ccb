from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import torch
from PIL import Image

import qpcells
from qpcells import QpcellsError
from qpcells.core.cells import CELL
from qpcells.core.stains import H_DAB, Stains
from qpcells.datasets.opening import read_dataset
from qpcells.evaluation.counting import bin_agreement, bins_of, false_density, joint, linear_kappa
from qpcells.evaluation.matching import match_points
from qpcells.markers.ihc import marker_of
from qpcells.models.devices import choose_device
from qpcells.models.store import POINT_RECIPES, open_model
from qpcells.training import point_task, recipes
from qpcells.training.counts import place_count
from qpcells.training.fields import load_field
from tests.support import SHARED, Study, needs_shared


def stained(dab, seed=0, rings=False, side=160):
    """Draw nuclei on a grid at 0.5 µm/px with these DAB densities in turn; return their centres."""
    rng = np.random.default_rng(seed)
    xy = np.mgrid[20:side:30, 20:side:30].reshape(2, -1).T
    xy, levels = xy + rng.integers(-4, 5, xy.shape), np.resize(dab, len(xy))
    blue, brown = np.full((side, side), 0.04, np.float32), np.zeros((side, side), np.float32)
    for centre, level in zip(xy.tolist(), levels.tolist(), strict=True):
        cv2.circle(brown, centre, 8 if rings else 7, level, -1)
        cv2.circle(blue, centre, 5 if rings else 7, 0.6, -1)
        if rings:
            cv2.circle(brown, centre, 5, 0, -1)
    amounts = cv2.GaussianBlur(
        np.dstack([blue, brown]) * rng.normal(1, 0.15, (side, side, 2)), (0, 0), 0.7
    )
    return (255 * 10 ** -(amounts @ H_DAB.matrix()[:2])).astype(np.uint8), xy + 0.5, levels


def project_of(folder, name, rgb):
    Image.fromarray(rgb).save(folder / name)
    study = Study(qpcells.new(folder / "study", folder / name, type="ihc", pixel_size_um=0.5).path)
    return study


def classes_at(study, xy):
    cells = study.cells()
    match = match_points(xy, cells.index.xy_px, 5)
    assert match.pairs == len(xy) == len(cells)
    rows = match.prediction_index[np.argsort(match.label_index)]
    return [cells.index.class_names[at] for at in cells.index.class_index[rows]], cells.take(rows)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("case12_CD3.svs", "lymphocytes"),
        ("cd8-colon.ndpi", "lymphocytes"),
        ("B 12 CD 3.svs", "lymphocytes"),
        ("CD3-1.svs", "lymphocytes"),
        ("PR-0012_CD8a.svs", "lymphocytes"),
        ("CD3_CD8.svs", "lymphocytes"),
        ("case12_CD31.svs", "other"),
        ("CD30.svs", "other"),
        ("CD3_CD20.svs", "other"),
        ("PR-7_HER2.svs", "other"),
        ("Ki-67.tif", "nuclear"),
        ("KI67_12.tif", "nuclear"),
        ("breast ER.svs", "nuclear"),
        ("ER_01.svs", "nuclear"),
        ("12_PgR.svs", "nuclear"),
        ("cancer_liver.svs", None),
        ("P53_block2.svs", None),
    ],
)
def test_a_marker_is_a_whole_word_of_the_name(name, expected):
    marker = marker_of(None, {}, name)
    assert (
        marker
        and ("lymphocytes" if marker.of_lymphocytes else "nuclear" if marker.nuclear else "other")
    ) == expected


def test_the_option_outranks_the_metadata_and_that_the_name():
    assert marker_of("ki67", {"Marker": "CD8"}, "CD3.svs").name == "Ki-67"
    assert marker_of(None, {"Marker ": "p53"}, "CD3.svs").nuclear
    assert marker_of(None, {"marker": "Desmin"}, "CD3.svs").name == "Desmin"
    assert marker_of(None, {"stain": "IHC"}, "CD3.svs").name == "CD3"


def test_a_nuclear_marker_is_called_and_graded(tmp_path):
    rgb, xy, levels = stained([0, 0.33, 0.56, 0.9])
    study = project_of(tmp_path, "Ki-67.png", rgb)
    result = study.infer()
    assert result.plans[0].model.card.name == "ihc-nuclei"
    names, cells = classes_at(study, xy)
    assert names == ["Positive" if level else "Negative" for level in levels]
    # An outline takes in the blurred rim, which is paler.
    assert cells.measurements["DAB: Mean"] == pytest.approx(0.88 * levels, rel=0.08, abs=0.02)
    assert result.images[0].positive_share == 18 / 25

    result = study.infer(h_score=True)
    assert classes_at(study, xy)[0] == np.resize(["Negative", "1+", "2+", "3+"], 25).tolist()
    assert result.images[0].h_score == pytest.approx(100 * 36 / 25)
    assert study.infer(dab_thresholds=0.7).images[0].counts == {"Negative": 19, "Positive": 6}


def test_a_dim_scan_does_not_make_negative_nuclei_positive(tmp_path):
    rgb, xy, levels = stained([0.19, 0.4])
    study = project_of(tmp_path, "Ki-67.png", (rgb * 0.85).astype(np.uint8))
    study.infer()
    assert classes_at(study, xy)[0] == ["Positive" if d > 0.2 else "Negative" for d in levels]
    # A threshold that is given applies to the measurement as it is.
    assert study.infer(dab_thresholds=0.2).images[0].counts == {"Positive": 25}


def test_the_projects_own_stain_vectors_decide(tmp_path, monkeypatch):
    study = project_of(tmp_path, "ER.png", stained([0])[0])
    swapped = Stains(H_DAB.names, H_DAB.vectors[::-1])
    monkeypatch.setattr("qpcells.projects.qpdata.document.DataFile.stains", swapped)
    assert study.infer().images[0].counts == {"Positive": 25}


def test_another_marker_is_called_only_in_a_named_compartment(tmp_path, caplog):
    rgb, xy, levels = stained([0, 0.9], rings=True)
    study = project_of(tmp_path, "CD31.png", rgb)
    assert study.infer().images[0].counts == {"Nucleus": 25}
    assert "CD31 is not known as a nuclear marker" in caplog.text
    assert "DAB: Mean" in study.cells().measurements

    study.infer(compartment="Cell")
    names, cells = classes_at(study, xy)
    assert names == ["Positive" if level else "Negative" for level in levels]
    assert (cells.index.kinds == CELL).all()
    assert {f"{part}: DAB: Mean" for part in ("Nucleus", "Cytoplasm", "Membrane")} < set(
        cells.measurements
    )


def test_cd3_gets_only_the_stained_lymphocytes(tmp_path):
    rgb, xy, levels = stained([0, 1.2], rings=True)
    study = project_of(tmp_path, "case_CD3.png", rgb)
    assert study.infer().plans[0].model.card.name == "ihc-lymphocytes"
    assert set(classes_at(study, xy[levels > 0])[0]) == {"Immune cells: Lymphocyte"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compartment": "golgi"}, "no compartment 'golgi'"),
        ({"dab_thresholds": [0.2, 0.4]}, "one optical density"),
        ({"dab_thresholds": [0.4, 0.2, 0.6]}, "three rising"),
        ({"dab_thresholds": float("nan")}, "above zero"),
        ({"dab_thresholds": 0.2, "h_score": True}, "needs three"),
        ({"expansion_um": -1}, "between 0 and 30"),
    ],
)
def test_bad_options(study, options, message):
    with pytest.raises(QpcellsError, match=message):
        study.infer(**options)


def asap_folder(folder, count=4, side=160):
    """Write pictures with the dots of their stained cells. The last is for testing."""
    for number in range(count + 1):
        rgb, xy, levels = stained([0, 1.2, 1], number, rings=True, side=side)
        place = folder / ("test" if number == count else "train")
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rgb).save(place / f"CD3 {number}.png")
        shapes = [("Dot", "lymphocytes", [point]) for point in xy[levels > 0]]
        shapes += [("Polygon", "Clusters", [(0, 0), (side, 0), (side, side), (0, side)])] * (
            number % 2
        )
        xml = "".join(
            f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>'
            + "".join(
                f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>'.replace(".", ",")
                for n, (x, y) in enumerate(points)
            )
            + "</Coordinates></Annotation>"
            for kind, group, points in shapes
        )
        (place / f"CD3 {number}.xml").write_text(
            f"<ASAP_Annotations><Annotations>{xml}</Annotations></ASAP_Annotations>"
        )
    return folder


def test_asap_files_are_a_dataset(tmp_path):
    images = read_dataset(asap_folder(tmp_path / "set", 2), 0.5)
    assert [(i.split, i.metadata["kind"], i.metadata["marker"]) for i in images] == [
        ("test", "regular", "CD3"),
        ("train", "regular", "CD3"),
        ("train", "clusters", "CD3"),
    ]
    rgb, xy, levels = stained([0, 1.2, 1], 1, rings=True)
    assert np.array_equal(images[2].rgb(), rgb)
    assert sorted(images[2].labels().xy_px.tolist()) == sorted(xy[levels > 0].tolist())
    with pytest.raises(QpcellsError, match="Pass --pixel-size"):
        read_dataset(tmp_path / "set")


@pytest.mark.parametrize(
    ("recipe", "count", "smaller"),
    [
        ("unet", 50, {"crop_px": 48, "batch": 4, "rate": 0.01}),
        ("fcn", 30, {"crop_px": 148, "lone_crop_px": 300, "rate": 0.01}),
        ("yollo", 80, {"crop_px": 48, "batch": 2}),
        ("lsm", 150, {"batch": 8}),
    ],
)
def test_each_recipe_learns_from_dots_and_runs_through_infer(
    recipe, count, smaller, steps, monkeypatch, tmp_path
):
    fast = point_task.SETTINGS["fast"]
    monkeypatch.setitem(fast, recipe, replace(fast[recipe], **smaller))
    steps(count)
    source = asap_folder(tmp_path / "set", side=100)
    trained = qpcells.train(
        source, tmp_path / recipe, recipe=recipe, pixel_size_um=0.5, device="cpu"
    ).models[0]
    assert (trained.card.finds, list(trained.card.classes)) == ("lymphocytes", ["lymphocytes"])

    rgb, xy, levels = stained([0, 1.2, 1], 9, rings=True, side=100)
    study = project_of(tmp_path, "new.png", rgb)
    study.infer(model=trained.path)
    found = study.cells()
    pairs = match_points(xy[levels > 0], found.index.xy_px, 8).pairs
    assert 2 * pairs / (len(found) + 6) > 0.8
    assert "DAB: Mean" in found.measurements
    assert "Area µm^2" not in found.measurements  # its discs are all alike


@pytest.mark.parametrize("recipe", POINT_RECIPES)
def test_the_papers_settings_take_a_step(recipe, tmp_path, monkeypatch):
    settings = replace(point_task.SETTINGS["paper"][recipe], batch=1)
    monkeypatch.setitem(point_task.SETTINGS["paper"], recipe, settings)
    plan = qpcells.train(
        asap_folder(tmp_path / "set", 2, 70),
        tmp_path / "m",
        recipe=recipe,
        settings="Paper",
        pixel_size_um=0.5,
        dry_run=True,
    ).plan
    with (tmp_path / "scratch").open("w+b") as scratch:
        task = recipes.prepare(plan.setup, plan.splits[0], choose_device("cpu"), scratch).task
        (optimiser,), batch = task.optimisers(torch.float32), task.batch([0])
    assert batch[0].shape == (1, settings.crop_px, settings.crop_px, 3)
    before = task.losses(task.network, batch, torch.float32)["points"]
    before.backward()
    weights = [weight.clone() for weight in task.network.parameters()]
    optimiser.step()
    assert before.isfinite()
    assert not all(map(torch.equal, weights, task.network.parameters(), strict=True))


def test_the_plateau_schedule_waits_25_epochs(monkeypatch):
    task = point_task.PointTask(
        torch.nn.Linear(1, 1), None, None, None, point_task.SETTINGS["paper"]["fcn"]
    )
    monkeypatch.setattr(task, "_held_out_loss", lambda: 1.0)
    optimisers, rates = task.optimisers(torch.float32), []
    for epoch in range(1, 28):
        task.set_rates(optimisers, 200 * epoch, 0)
        rates.append(optimisers[0].param_groups[0]["lr"])
    assert rates == pytest.approx([1e-4] * 25 + [0.75e-4] * 2)


def test_a_point_recipe_takes_one_class_and_the_rest_are_background(tmp_path):
    rgb, xy, levels = stained([0, 1.2], rings=True)
    study = project_of(tmp_path, "CD8.png", rgb)
    study.draw((0, 0, 160, 65), "Training")
    study.draw((0, 65, 160, 160), "Training")
    study.click(xy[levels > 0], "CD8")
    study.click(xy[levels == 0], "Other")
    with pytest.raises(QpcellsError, match="finds one class"):
        qpcells.train(study.path, tmp_path / "m", recipe="unet", dry_run=True)
    (table := tmp_path / "map.csv").write_text("label,class\nCD8,T cell\n")
    plan = qpcells.train(
        study.path, tmp_path / "m", recipe="unet", class_map=table, dry_run=True
    ).plan
    assert sum(len(s.image.labels().names) for s in plan.images) == 12


@pytest.fixture
def counted(tmp_path):
    rgb, xy, levels = stained([0, 1.2], rings=True)
    study = project_of(tmp_path, "CD8.png", rgb)
    boxes = [(0, 0, 65, 160), (65, 0, 160, 160)]
    counts = [int(shapely.contains_xy(shapely.box(*box), *xy[levels > 0].T).sum()) for box in boxes]
    study.draw(boxes[0], name=f"Count: {counts[0]}")
    study.draw(boxes[1], "Count", name=str(counts[1]))
    return study, counts, xy[levels > 0]


def test_counted_regions_survive_export_and_are_scored(counted, tmp_path):
    study, counts, _ = counted
    qpcells.export(study.path, tmp_path / "set")
    assert [image.labels().count for image in read_dataset(tmp_path / "set")] == counts
    for source in (study.path, tmp_path / "set"):
        result = qpcells.evaluate(source, model="ihc-lymphocytes", out=tmp_path / "scores")
        (model,) = result.figures["models"]
        assert (result.figures["radius_um"], model["detection"]) == (4, None)
        assert model["bland_altman"]["manual"] == model["bland_altman"]["model"] == counts
        assert "12 counted cells" in result.page.read_text()


def test_a_count_is_placed_on_the_likeliest_cells(counted):
    study, counts, xy = counted
    image = qpcells.train(study.path, study.folder / "m", dry_run=True).plan.images[0].image
    device = choose_device("cpu")
    network = device.place(open_model("ihc-lymphocytes").finder().folded())
    field = load_field(
        replace(image, rgb=lambda: stained([0, 1.2], rings=True)[0][:, :113]), 0.5, ["T"], {}
    )
    assert match_points(xy, place_count(field, network, device).xy_px, 4).pairs == counts[0]
    assert len(place_count(replace(field, count=2), network, device).xy_px) == 2
    too_many = place_count(replace(field, count=500), network, device)
    assert too_many.known.sum() < field.known.sum() / 2


def test_counts_alone_teach_a_detector(counted, steps, tmp_path):
    """The starting model finds every nucleus, and only the counts say that fewer are meant."""
    study, counts, _ = counted
    steps(120)
    trained = qpcells.train(study.path, tmp_path / "m", start="ihc-nuclei", device="cpu").models[0]
    assert trained.card.training["counted_cells"] in counts
    assert trained.score > trained.start_score


def test_a_region_that_was_cut_into_fields_is_scored_whole(tmp_path):
    rgb, xy, levels = stained([0, 1.2], rings=True)
    study = project_of(tmp_path, "CD8.png", np.hstack([rgb] * 7 + [stained([0])[0]]))
    study.draw((0, 0, 1120, 160), "Clusters")
    study.draw((1120, 0, 1280, 160), "Artifact")
    study.click(np.vstack([xy[levels > 0] + (160 * n, 0) for n in range(7)]), "Lymphocyte")
    result = qpcells.evaluate(study.path, model="ihc-lymphocytes", out=tmp_path / "scores")
    (model,) = result.figures["models"]
    assert model["bland_altman"]["manual"] == [0, 84]
    kinds = model["strata"]["kind"]["values"]
    assert (kinds["clusters"]["recall"], kinds["artifact"]["empty_regions"]["false_cells"]) == (
        1,
        0,
    )
    assert kinds["clusters"]["froc"][-1]["recall"] == 1
    assert "Bland-Altman plot of clusters regions" in result.page.read_text()


def test_kappa_has_the_worked_values():
    reference, model = (
        bins_of([0, 3, 8, 15, 30, 120, 250, 0]),
        bins_of([1, 4, 12, 14, 55, 110, 260, 0]),
    )
    assert (reference.tolist(), model.tolist()) == (
        [0, 1, 2, 3, 4, 5, 6, 0],
        [1, 1, 3, 3, 5, 5, 6, 0],
    )
    agreement = bin_agreement(reference, model, range(8))
    assert agreement["kappa"] == pytest.approx(0.844156, abs=1e-6)
    assert agreement["sensitivity"] == [0.5, 1, 0, 1, 0, 1, 1]
    assert linear_kappa(joint([0, 1, 1, 6], [1, 0, 1, 6])) == pytest.approx(7 / 9)
    assert bins_of([5, 6, 10, 11, 20, 21, 50, 51, 200, 201]).tolist() == [
        1,
        2,
        2,
        3,
        3,
        4,
        4,
        5,
        5,
        6,
    ]


def test_false_cells_get_poissons_interval():
    assert false_density(0, 1)["per_mm2_interval"] == pytest.approx([0, 3.689], abs=1e-3)
    assert false_density(4, 2)["per_mm2_interval"] == pytest.approx(
        [1.090 / 2, 10.242 / 2], abs=1e-3
    )


@needs_shared
def test_real_ki67_is_scored_by_its_calls():
    (model,) = qpcells.evaluate(SHARED / "data/ihc/bcdata_ki67", model="ihc-nuclei").figures[
        "models"
    ]
    assert set(model["classes"]) == {"Negative", "Positive"}
    assert all(figures["ppv"] > 0.8 for figures in model["classes"].values())
