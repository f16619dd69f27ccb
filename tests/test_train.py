import json
import os
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import qpcells
from qpcells import QpcellsError
from qpcells.datasets.opening import read_dataset
from qpcells.models.store import open_model
from qpcells.training import loop, recipes
from qpcells.training.fields import load_field
from qpcells.training.sampling import warp
from qpcells.training.splits import deal_folds, validation_patients
from qpcells.workflows.train import TrainProgress
from tests.support import checksums, write_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data") / "ellipses")


@pytest.fixture
def steps(monkeypatch):
    """Bound training by steps, so that no test depends on the machine's speed."""

    def limit(count, **changes):
        def prepare(*arguments):
            return replace(recipes.prepare(*arguments), most_steps=count, **changes)

        monkeypatch.setattr("qpcells.workflows.train.prepare", prepare)

    monkeypatch.setattr(
        recipes, "_FINE_TUNING", replace(recipes._FINE_TUNING, crops_per_step=2, warm_up_steps=3)
    )
    monkeypatch.setattr(recipes, "PAPER_BATCH", 32)
    return limit


def test_labels_follow_the_pixels_through_a_warp(dataset):
    field = load_field(read_dataset(dataset)[0], 0.4, ["Round", "Long"], {})
    crop = warp(field, np.array([100, 100]), np.array([[0.8, 0.45], [0.5, -0.85]]), 128)
    y, x = np.indices((128, 128)) + 0.5
    darkness = (170 - crop.rgb[..., 1].astype(float)) / 130
    central = np.abs(crop.xy_px - 64).max(axis=1) < 40
    assert central.sum() >= 3
    for (cx, cy), rays in zip(crop.xy_px[central], crop.rays_px[central], strict=True):
        mass = darkness * (np.hypot(x - cx, y - cy) < rays.max() + 3)
        assert [(mass * x).sum(), (mass * y).sum()] / mass.sum() == pytest.approx([cx, cy], abs=0.2)
        assert mass.sum() == pytest.approx(np.pi * (rays**2).mean(), rel=0.08)


def test_fine_tuning_learns_the_users_classes_and_writes_a_card(dataset, steps, tmp_path):
    steps(40)
    result = qpcells.train(dataset, tmp_path / "mine", device="cpu")
    (trained,), (split,) = result.models, result.plan.splits
    card = open_model(tmp_path / "mine.safetensors").card
    assert (len(split.training), len(split.validation), result.plan.test_images) == (5, 1, 1)
    assert set(card.classes) == {"Round", "Long"}
    assert trained.score == max(score for _, score in card.training["scores"])
    assert [data["dataset"] for data in card.training_data][:2] == [
        "ellipses",
        "lizard, through he-nuclei",
    ]
    assert "non-commercial" in card.licence
    assert "P0" not in json.dumps(vars(card))
    assert trained.page.read_text(encoding="utf-8").count("<img") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.html", "mine.safetensors"]
    (scores,) = qpcells.evaluate(dataset, model=trained.path).figures["models"]
    assert min(scores["detection"]["f1"], scores["mean_class_f1"]) > 0.9


def test_the_compact_network_learns_from_scratch(dataset, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(
        recipes, "_FROM_SCRATCH", replace(recipes._FROM_SCRATCH, crops_per_step=2, warm_up_steps=10)
    )
    steps(120)
    (trained,) = qpcells.train(dataset, tmp_path / "m", start="scratch").models
    assert trained.card.validation["validation"]["detection F1"] > 0.9
    assert [data["dataset"] for data in trained.card.training_data] == ["ellipses"]


def test_the_resnet_learns_and_only_classifies(dataset, steps, study, tmp_path):
    steps(40)
    (trained,) = qpcells.train(
        dataset, tmp_path / "m", recipe="resnet18-batchnorm", start="scratch"
    ).models
    (scores,) = qpcells.evaluate(dataset, model=trained.path).figures["models"]
    assert (scores["detection"], scores["mean_class_f1"] > 0.8) == (None, True)
    with pytest.raises(QpcellsError, match="only classifies"):
        study.infer(model=trained.path)
    study.infer()
    qpcells.classify(study.path, model=trained.path, backend="builtin")
    assert set(study.index().class_counts()) <= {"Round", "Long"}


def test_an_interrupted_training_resumes_exactly(dataset, steps, tmp_path, monkeypatch):
    class Interrupting(TrainProgress):
        def advanced(self, share, history):
            if history.step == 3:
                raise KeyboardInterrupt

    steps(6)
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    straight = qpcells.train(dataset, tmp_path / "a").models[0]
    with pytest.raises(KeyboardInterrupt):
        qpcells.train(dataset, tmp_path / "b", progress=Interrupting())
    assert torch.load(tmp_path / "b.checkpoint")["history"]["step"] == 3
    with pytest.raises(QpcellsError, match="other data or settings"):
        qpcells.train(dataset, tmp_path / "b", type="ihc")
    resumed = qpcells.train(dataset, tmp_path / "b").models[0]
    assert torch.equal(*(open_model(t.path).network().head.weight for t in (straight, resumed)))


def test_a_model_that_is_worse_than_its_start_says_so(
    dataset, steps, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(recipes, "_FINE_TUNING", replace(recipes._FINE_TUNING, rate=3.0))
    steps(2)
    (trained,) = qpcells.train(dataset, tmp_path / "m").models
    assert trained.score < trained.start_score
    assert "worse on validation than he-nuclei" in caplog.text
    assert "worse on validation" in trained.page.read_text(encoding="utf-8")


def test_lone_clicks_change_classes_but_not_detection(study, steps, tmp_path, caplog):
    study.infer()
    before = study.cells()
    for name, kind in (("Gland", "Epithelial"), ("Blood", "Immune cells: Lymphocyte")):
        study.click(before.index.xy_px[before.index.classes_among([kind]) == 0], name)
    steps(30)
    (trained,) = qpcells.train(study.path, tmp_path / "m").models
    assert "one patient" in caplog.text
    assert "only classes are learned" in caplog.text
    study.infer(model=trained.path)
    assert np.abs(study.cells().outlines.vertices - before.outlines.vertices).max() < 0.02
    assert set(study.index().class_counts()) == {"Gland", "Blood"}


def test_folds_keep_patients_apart_and_are_reused(dataset, steps, tmp_path):
    steps(2)
    result = qpcells.train(dataset, tmp_path / "m", folds=3, stratify="Site")
    groups = json.loads((tmp_path / "m.folds.json").read_bytes())["groups"]
    for number, split in enumerate(result.plan.splits):
        sides = [
            sorted(s.image.patient for s in side)
            for side in (split.test, split.validation, split.training)
        ]
        assert sides == [groups[(number + ahead) % 3] for ahead in range(3)]
        assert {s.image.metadata["site"] for s in split.test} == {"A", "B"}
    assert [t.path.name for t in result.models] == [f"m.fold{n}.safetensors" for n in (1, 2, 3)]
    assert all(t.test["nuclei"] == 50 for t in result.models)
    (tmp_path / "m.folds.json").write_text(
        json.dumps({"format_version": 1, "groups": groups[::-1]})
    )
    again = qpcells.train(
        dataset, tmp_path / "other", folds=3, folds_file=tmp_path / "m.folds.json", dry_run=True
    )
    assert sorted(s.image.patient for s in again.plan.splits[0].test) == groups[2]


def test_folds_cover_every_stratum_or_name_the_one_that_cannot():
    strata = {
        f"P{n}": {("site", "AB"[n % 2]), ("state", "ill" if n < 7 else "well")} for n in range(20)
    }
    for group in deal_folds(strata, 5, strict=True):
        assert len(set().union(*(strata[patient] for patient in group))) == len(group) == 4
    strata["P0"].add(("site", "rare"))
    with pytest.raises(QpcellsError, match="site 'rare', of whom there are 1"):
        deal_folds(strata, 5, strict=True)


def test_validation_leaves_a_rare_class_to_training():
    labels = {f"P{n}": Counter(common=50, **({"rare": 9} if n == 3 else {})) for n in range(5)}
    assert len(chosen := validation_patients(labels)) == 1
    assert "P3" not in chosen


def test_what_is_wrong_with_the_data_is_said_before_training(tmp_path, caplog):
    def names(number, classes):
        return ["Rare" if number == 0 else "Tiny", *classes[1:]]

    first, second = write_dataset(tmp_path / "a", names=names), write_dataset(tmp_path / "b")
    manifest = second / "manifest.csv"
    manifest.write_text(manifest.read_text().replace(",0.5,", ",0.25,"))
    assert not qpcells.train([first, second], tmp_path / "m", dry_run=True).models
    for warning in (
        "'Rare' has 1 labels, all on the training side",
        "'Tiny' has only 4",
        "range from 0.25 to 0.5",
    ):
        assert warning in caplog.text
    manifest.write_text(manifest.read_text().replace("site", "stain").replace(",A\n", ",IHC\n"))
    with pytest.raises(QpcellsError, match="stains are mixed: H&E in a and IHC in b"):
        qpcells.train([first, second], tmp_path / "m")
    assert not list(tmp_path.glob("m*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 7}, "7 folds need 7 patients"),
        ({"folds": 3, "stratify": "organ"}, "No image has the metadata 'organ'"),
        ({"recipe": "segnet"}, "no recipe 'segnet'"),
        ({"recipe": "resnet18", "start": "he-nuclei"}, "is a compact model"),
        ({"start": __file__}, "not a usable qpcells model"),
        ({"minutes": 0}, "not above zero"),
    ],
)
def test_bad_requests(dataset, tmp_path, options, message):
    with pytest.raises(QpcellsError, match=message):
        qpcells.train(dataset, tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())


def test_a_project_with_no_labels(study, tmp_path):
    study.infer()
    before = checksums(study.folder)
    with pytest.raises(QpcellsError, match="has no labels"):
        qpcells.train(study.path, tmp_path / "m")
    assert checksums(study.folder) == before


def test_two_processes_train_one_model_through_torchrun(dataset, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = tmp_path / "train.py"
    script.write_text(
        """
import sys, os, qpcells, qpcells.workflows.train as workflow
from dataclasses import replace
fit = workflow.fit
def short(task, budget, *rest):
    history = fit(task, replace(budget, steps=3, validations=1), *rest)
    print("TRAINED", history.step, task.network.head.weight.sum().item(), task.batch((int(os.environ["RANK"]), 0))[0].sum().item())
    return history
workflow.fit = short
qpcells.train(sys.argv[1], sys.argv[2], device="cpu")"""
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*launch, script, dataset, tmp_path / "m"],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | loopback,
    )
    assert done.returncode == 0, done.stderr
    first, second = (part.split()[:3] for part in done.stdout.split("TRAINED")[1:])
    assert first[:2] == second[:2] == ["3", first[1]]
    assert first[2] != second[2]
    assert open_model(tmp_path / "m.safetensors").card.training["steps"] == 3


def test_the_large_model_is_fine_tuned_at_its_own_scale(steps, tmp_path):
    steps(2)
    source = write_dataset(tmp_path / "set", 2)
    (trained,) = qpcells.train(
        source, tmp_path / "mine", start="he-nuclei-large", device="cpu"
    ).models
    assert trained.card.pixel_size_um == pytest.approx(1 / 3)
    assert trained.card.validation["validation"]["detection F1"] > 0.8
