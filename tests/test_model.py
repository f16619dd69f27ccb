import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qpcells import QpcellsError
from qpcells.evaluation.matching import match_points
from qpcells.models.compact import bands, layout
from qpcells.models.compact.decoding import decode
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.compact.targets import compact_losses, make_targets, taught_losses
from qpcells.models.devices import choose_device
from qpcells.models.finding import find_nuclei
from qpcells.models.resnet import PatchResNet, cut_patches
from qpcells.models.store import open_model

WIDTHS = (8, 16, 24, 32)


def test_folding_changes_nothing():
    network, x = open_model("he-nuclei").network().eval(), torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        assert torch.allclose(network.folded()(x), network(x), atol=2e-3)


@pytest.mark.parametrize("depth", [2, 5])
def test_nothing_beyond_the_margin_reaches_the_cells_that_decoding_looks_at(depth):
    network = CompactNetwork(1, WIDTHS, depth).folded()
    for weights in network.parameters():
        weights.fill_(0.01)  # all positive, so that no path cancels
    core, margin, reach = 32, network.margin_px + 32, 5
    x = torch.ones(1, 3, core + 2 * margin, core + 2 * margin, requires_grad=True)
    cells = slice(margin // 4 - reach, (margin + core) // 4 + reach)
    network(x)[..., cells, cells].sum().backward()
    seen = x.grad.sum(dim=(0, 1, 2)).nonzero()[:, 0]
    assert margin - network.margin_px <= seen.min() < margin - network.margin_px + 16
    assert network.margin_px - 16 < seen.max() - margin - core < network.margin_px


@pytest.mark.parametrize("shape", [(1, 16, 16), (2, 80, 208), (1, 336, 48)])
@pytest.mark.parametrize("name", ["he-nuclei", "he-nuclei-large"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 0.5)])
def test_bands_and_trimming_give_what_the_whole_network_gives(
    shape, name, precision, tolerance, monkeypatch
):
    monkeypatch.setattr(bands, "_BAND_CELLS", 1)
    network = choose_device("cpu", precision).place(open_model(name).network().folded())
    network.options["turned"] = False
    sides = [side + 2 * network.margin_px for side in shape[1:]]
    rgb = torch.randint(256, (shape[0], *sides, 3), generator=torch.manual_seed(0)).byte()
    inset = (network.margin_px - layout.OUTPUT_MARGIN_PX) // layout.STRIDE_PX
    whole = network(network.normalised(rgb))[..., inset:-inset, inset:-inset]
    assert (network.on_tiles(rgb) - whole).abs().max() < tolerance
    with torch.inference_mode():
        assert (network.on_tiles(rgb) - whole).abs().max() < tolerance


PLACES = np.array([[110.3, 120.9], [119.5, 121.2], [150, 150], [140.7, 104.1]], np.float32)


RAYS = np.array([[4.5], [4.5], [14], [6]]).repeat(layout.RAYS, axis=1)


def ideal_output(zoom=1, shift=0, size=1, classes=(0, 1, 0, 1)):
    side = int(64 * zoom)
    targets = make_targets(
        [(PLACES + shift) * zoom],
        [RAYS * zoom * size],
        [np.eye(2, dtype=bool)[list(classes)]],
        np.ones((1, side, side), np.float32),
    )
    grid = torch.zeros(side * side, layout.CLASS_LOGITS.start + 2)
    grid[:, layout.CENTRE] = torch.logit(targets.centre.flatten(), eps=1e-6)
    own = torch.cat([targets.log_rays, 20.0 * targets.allowed_classes], 1)[targets.owner]
    grid[targets.cell_index, 1:] = torch.cat([targets.offset, own], 1)
    return grid.T.reshape(1, -1, side, side), targets


@pytest.mark.parametrize(
    ("term", "fault"),
    [
        ("centre", {"shift": 0.7}),
        ("centre", {"shift": -0.7}),
        ("offset", {"shift": 0.3}),
        ("offset", {"shift": -0.3}),
        ("outline", {"size": 1.05}),
        ("outline", {"size": 0.95}),
        ("class", {"classes": (0, 0, 0, 1)}),
    ],
)
def test_a_finer_teacher_asks_for_the_same_nuclei(term, fault):
    teacher = ideal_output(1.5)[0]
    right, wrong = (taught_losses(ideal_output(**f)[0], teacher) for f in ({}, fault))
    assert right[f"taught {term}"] < wrong[f"taught {term}"]


def test_ideal_outputs_decode_to_their_nuclei_even_when_they_touch():
    output, targets = ideal_output()
    xy, nuclei = PLACES, decode(output, 0.3)[0]
    outlines = nuclei.outline_px + nuclei.cell_px[:, None] + layout.OUTPUT_MARGIN_PX
    match = match_points(xy, outlines.mean(axis=1), 0.05)
    assert match.pairs == match.predictions == 4
    assert nuclei.class_probabilities.argmax(axis=1)[match.prediction_index].tolist() == [
        0,
        1,
        0,
        1,
    ]
    assert np.ptp(outlines[match.prediction_index, :, 0], axis=1) == pytest.approx(
        2 * RAYS[:, 0], abs=0.05
    )
    losses = compact_losses(output, targets, torch.ones(2))
    assert (losses["outline"], losses["class"]) == pytest.approx((0, 0), abs=1e-5)


def test_clicks_and_coarse_labels_teach_only_what_they_know():
    xy, rays = np.array([[16, 16]], np.float32), np.full((1, layout.RAYS), np.nan, np.float32)
    targets = make_targets(
        [xy], [rays], [np.array([[True, True, False]])], np.ones((1, 8, 8), np.float32)
    )
    output = torch.zeros(1, layout.CLASS_LOGITS.start + 3, 8, 8, requires_grad=True)
    sum(compact_losses(output, targets, torch.ones(3)).values()).backward()
    assert not output.grad[:, layout.LOG_RAYS].any()
    first, second, excluded = output.grad[0, layout.CLASS_LOGITS].sum(dim=(1, 2))
    assert first == second < 0 < excluded


def test_lone_labels_teach_only_their_class():
    xy, rays = np.array([[16, 16]], np.float32), np.full((1, layout.RAYS), 5, np.float32)
    targets = make_targets(
        [xy], [rays], [np.array([[True, False]])], np.zeros((1, 8, 8), np.float32)
    )
    output = torch.zeros(1, layout.CLASS_LOGITS.start + 2, 8, 8, requires_grad=True)
    sum(compact_losses(output, targets, torch.ones(2)).values()).backward()
    assert output.grad.abs().sum(dim=(0, 2, 3)).nonzero()[:, 0].tolist() == [35, 36]


def test_the_resnet_has_the_papers_shape_and_norm():
    network = PatchResNet(14)
    assert (len(list(network.parameters())), sum(p.numel() for p in network.parameters())) == (
        22,
        11_174_094,
    )
    assert network(torch.rand(2, 41, 41, 3)).shape == (2, 14)
    x = torch.randn(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.allclose(network.bn1(x), torch.nn.functional.instance_norm(x))
    assert torch.autograd.gradcheck(network.bn1, x)


def test_a_patch_is_centred_on_its_point():
    rgb = np.zeros((50, 60, 3), np.uint8)
    rgb[7, 33] = 9
    (patch,) = cut_patches(rgb, np.array([[33.6, 7.2]]))
    assert (patch[20, 20, 0], patch[12, 0, 0], patch[13, 0, 0]) == (9, 255, 0)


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
    save_file(weights, tmp_path / "m", {"qpcells": json.dumps({"format_version": 99})})
    with pytest.raises(QpcellsError, match="newer qpcells"):
        open_model(tmp_path / "m")


@pytest.mark.parametrize(("capability", "limit"), [("AVX2", ""), ("AVX512", "AVX2")])
def test_a_cpu_without_bf16_gets_fp32(capability, limit, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert choose_device("cpu").dtype == torch.float32


def test_a_model_of_the_first_format_still_opens(tmp_path):
    model = open_model("ihc-nuclei")
    card = {**asdict(model.card), "format_version": 1}
    del card["finds"]
    save_file(load_file(model.path), tmp_path / "m", {"qpcells": json.dumps(card)})
    assert open_model(tmp_path / "m").card == model.card


def test_new_classes_blend_the_old_and_leave_the_nuclei():
    network, x = CompactNetwork(2, WIDTHS).eval(), torch.randn(1, 3, 32, 32)
    old, new = (
        network(x),
        network.with_classes(torch.tensor([[0, 1], [0.5, 0.5], [1, 0]])).eval()(x),
    )
    *nuclei, first, second = old.unbind(1)
    assert torch.allclose(
        new, torch.stack([*nuclei, second, (first + second) / 2, first], 1), atol=1e-6
    )


def test_a_turned_network_finds_the_same_nuclei_upside_down(section):
    device = choose_device("cpu", "fp32")
    network = device.place(open_model("he-nuclei-large").finder().folded())
    rgb = section[0][96:256, 96:288]
    upright, turned = (find_nuclei(network, view, 0.35, device) for view in (rgb, rgb[::-1, ::-1]))
    back = (192, 160) - np.roll(turned.outline_px, layout.RAYS // 2, axis=1)[::-1]
    assert len(back) > 5
    assert upright.outline_px == pytest.approx(back, abs=0.02)
