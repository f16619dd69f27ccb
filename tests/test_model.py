import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qpcells import QpcellsError
from qpcells.evaluation.matching import match_points
from qpcells.models.compact import layout
from qpcells.models.compact.decoding import decode
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.compact.targets import compact_losses, make_targets
from qpcells.models.devices import choose_device
from qpcells.models.store import open_model, save_model
from qpcells.training import loop
from qpcells.training.datasets import labelled_images, load_field, validation_patients
from qpcells.training.sampling import Sampler, warp
from qpcells.training.validation import validate

CLASSES, WIDTHS = ["round", "other"], (8, 16, 24, 32)


def test_folding_changes_nothing():
    network, x = open_model("he-nuclei").network().eval(), torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        assert torch.allclose(network.folded()(x), network(x), atol=2e-3)


def test_nothing_beyond_the_margin_reaches_the_cells_that_decoding_looks_at():
    network = CompactNetwork(1, WIDTHS).folded()
    for weights in network.parameters():
        weights.fill_(0.01)  # all positive, so that no path cancels
    core, margin, reach = 32, layout.MARGIN_PX + 32, 5
    x = torch.ones(1, 3, core + 2 * margin, core + 2 * margin, requires_grad=True)
    cells = slice(margin // 4 - reach, (margin + core) // 4 + reach)
    network(x)[..., cells, cells].sum().backward()
    seen = x.grad.sum(dim=(0, 1, 2)).nonzero()[:, 0]
    assert margin - layout.MARGIN_PX <= seen.min() < margin - 80
    assert margin + core + 80 < seen.max() < margin + core + layout.MARGIN_PX


def test_ideal_outputs_decode_to_their_nuclei_even_when_they_touch():
    xy = np.array([[110.3, 120.9], [119.5, 121.2], [150, 150], [140.7, 104.1]], np.float32)
    rays = np.repeat(np.array([[4.5], [4.5], [14], [6]], np.float32), layout.RAYS, axis=1)
    targets = make_targets([xy], [rays], [np.eye(2, dtype=bool)[[0, 1, 0, 1]]], 256)
    grid = torch.zeros(64 * 64, layout.CLASS_LOGITS.start + 2)
    grid[:, layout.CENTRE] = torch.logit(targets.centre.flatten(), eps=1e-6)
    grid[targets.cell_index, 1:] = torch.cat(
        [targets.offset, targets.log_rays, 20.0 * targets.allowed_classes], 1
    )
    output = grid.T.reshape(-1, 64, 64)
    nuclei = decode(output, 0.3)
    outlines = nuclei.outline_px + nuclei.cell_px[:, None] + layout.MARGIN_PX
    match = match_points(xy, outlines.mean(axis=1), 0.05)
    assert match.pairs == match.predictions == 4
    assert nuclei.class_probabilities.argmax(axis=1)[match.prediction_index].tolist() == [
        0,
        1,
        0,
        1,
    ]
    assert np.ptp(outlines[match.prediction_index, :, 0], axis=1) == pytest.approx(
        2 * rays[:, 0], abs=0.05
    )
    losses = compact_losses(output[None], targets, torch.ones(2))
    assert (losses["outline"], losses["class"]) == pytest.approx((0, 0), abs=1e-5)


def test_clicks_and_coarse_labels_teach_only_what_they_know():
    xy, rays = np.array([[16, 16]], np.float32), np.full((1, layout.RAYS), np.nan, np.float32)
    targets = make_targets([xy], [rays], [np.array([[True, True, False]])], 32)
    output = torch.zeros(1, layout.CLASS_LOGITS.start + 3, 8, 8, requires_grad=True)
    sum(compact_losses(output, targets, torch.ones(3)).values()).backward()
    assert not output.grad[:, layout.LOG_RAYS].any()
    first, second, excluded = output.grad[0, layout.CLASS_LOGITS].sum(dim=(1, 2))
    assert first == second < 0 < excluded


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    """A dataset folder of synthetic dark ellipses at 0.25 µm/px."""
    folder, rng = tmp_path_factory.mktemp("dataset"), np.random.default_rng(0)
    (folder / "train").mkdir()
    for name in "abcd":
        instances, rows = np.zeros((400, 400), np.uint16), ["id,x,y,class"]
        for number, (x, y) in enumerate(
            np.mgrid[40:400:53, 40:400:53].reshape(2, -1).T + rng.integers(-9, 9, (49, 2)), 1
        ):
            axes = (11, 11) if number % 2 else (17, 8)
            cv2.ellipse(
                instances, (int(x), int(y)), axes, int(rng.integers(180)), 0, 360, number, -1
            )
            rows.append(f"{number},{x},{y},{'round' if number % 2 else 'other'}")
        cv2.imwrite(
            str(folder / f"train/{name}.jpg"),
            np.where(instances[..., None], (130, 40, 70), (210, 170, 230)).astype(np.uint8),
        )
        cv2.imwrite(str(folder / f"train/{name}.inst.png"), instances)
        (folder / f"train/{name}.csv").write_text("\n".join(rows))
    listed = [f"{name},train,patient-{ord(name) // 2},0.25" for name in "abcd"]
    (folder / "manifest.csv").write_text(
        "\n".join(["id,split,patient_or_slide,um_per_px", *listed, "z,test,z,0.25"])
    )
    meanings = {name: [name] for name in CLASSES}
    return [load_field(image, 0.5, CLASSES, meanings) for image in labelled_images(folder, "train")]


def test_validation_takes_whole_patients(fields):
    assert len(validation_patients([field.source for field in fields], 0.1)) == 1


def test_labels_follow_the_pixels_through_a_warp(fields):
    crop = warp(fields[0], np.array([100, 100]), np.array([[0.9, 0.5], [0.6, -1.0]]), 96)
    y, x = np.indices((96, 96)) + 0.5
    darkness = (170 - crop.rgb[..., 1].astype(float)) / 130
    checked = 0
    for (cx, cy), rays in zip(crop.xy_px, crop.rays_px, strict=True):
        if min(cx, cy) > 15 and max(cx, cy) < 81:
            mass = darkness * (np.hypot(x - cx, y - cy) < rays.max() + 2)
            assert [(mass * x).sum(), (mass * y).sum()] / mass.sum() == pytest.approx(
                [cx, cy], abs=0.2
            )
            assert mass.sum() == pytest.approx(np.pi * (rays**2).mean(), rel=0.08)
            checked += 1
    assert checked >= 3


def trained(fields, steps, checkpoint):
    torch.manual_seed(0)
    network = CompactNetwork(2, WIDTHS)
    loop.fit(
        network,
        Sampler([(1, fields[:3])], 64),
        loop.Schedule(steps, 8, rate=0.04),
        choose_device("cpu", "fp32"),
        checkpoint,
    )
    return network


def test_a_network_learns_and_is_saved(fields, tmp_path):
    network = trained(fields, 220, tmp_path / "checkpoint")
    card = replace(
        open_model("he-nuclei").card,
        classes={name: [1, 2, 3] for name in CLASSES},
        network={"widths": list(WIDTHS)},
    )
    save_model(tmp_path / "m.safetensors", card, network)
    model = open_model(tmp_path / "m.safetensors")
    _, scores = validate(
        model.network(), {"held out": fields[3:]}, CLASSES, 0.5, choose_device("cpu", "fp32")
    )
    assert model.card == card
    assert scores["held out"]["detection F1"] > 0.95
    assert scores["held out"]["PQ"] > 0.6


def test_training_resumes_exactly(fields, tmp_path, monkeypatch):
    straight, batch = trained(fields, 6, tmp_path / "a"), Sampler.batch
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_CHECKPOINT_EVERY_S", 0)
        patch.setattr(
            Sampler,
            "batch",
            lambda self, step, crops: batch(self, step, crops) if step < 3 else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            trained(fields, 6, tmp_path / "b")
    assert torch.load(tmp_path / "b")["step"] == 3
    assert torch.equal(trained(fields, 6, tmp_path / "b").head.weight, straight.head.weight)


def test_the_shipped_card_lists_its_classes_data_and_licence():
    card = open_model("he-nuclei").card
    immune = [
        f"Immune cells: {name}"
        for name in ("Lymphocyte", "Plasma cell", "Neutrophil", "Eosinophil")
    ]
    assert list(card.classes) == ["Epithelial", "Connective", *immune]
    assert (
        {data["dataset"] for data in card.training_data}
        == set(card.validation)
        >= {"lizard", "tnbc"}
    )
    assert "non-commercial" in card.licence


def test_a_model_of_a_later_format_is_refused(tmp_path):
    weights = load_file(open_model("he-nuclei").path)
    save_file(weights, tmp_path / "m", {"qpcells": json.dumps({"format_version": 2})})
    with pytest.raises(QpcellsError, match="newer qpcells"):
        open_model(tmp_path / "m")


@pytest.mark.parametrize(("capability", "limit"), [("AVX2", ""), ("AVX512", "AVX2")])
def test_a_cpu_without_bf16_gets_fp32(capability, limit, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert choose_device("cpu").dtype == torch.float32
