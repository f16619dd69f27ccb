import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpcells.models.points import NETWORKS, base, lsm, yollo
from qpcells.models.points.fcn import Fcn


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_networks_have_the_sizes_that_were_built_to_the_papers():
    networks = {name: kind() for name, kind in NETWORKS.items()}
    assert {name: size(network) for name, network in networks.items()} == {
        "unet": 7_760_163,
        "fcn": 6_947_459,
        "yollo": 5_996_515,
        "lsm": 3_882_694,
    }
    assert size(networks["unet"].down) == 4_712_224
    assert size(networks["fcn"].layers[:9]) == 3_963_072


@pytest.mark.parametrize(("pixel_um", "body", "membrane"), [(0.49, 69, 40), (0.24, 317, 124)])
def test_a_point_becomes_a_body_and_a_membrane(pixel_um, body, membrane):
    classes = base.pixel_classes(np.array([[20.5, 20.5]]), np.arange(41) + 0.5, pixel_um)
    assert np.bincount(classes.ravel())[1:].tolist() == [body, membrane]


def test_a_membrane_parts_bodies_that_would_meet():
    classes = base.pixel_classes(np.array([[17.5, 20.5], [23.5, 20.5]]), np.arange(41) + 0.5, 0.49)
    assert classes[20, 19:22].tolist() == [base.BODY, base.MEMBRANE, base.BODY]


def test_a_plateau_gives_one_peak_and_a_lower_neighbour_none():
    heights = np.zeros((40, 40), np.float32)
    heights[10:12, 10:12], heights[10, 15], heights[30, 30], heights[30, 5] = 0.9, 0.8, 0.6, 0.2
    xy, scores = base.peaks(heights, 0.49, 0.5)
    assert xy.tolist() == [[11, 11], [30.5, 30.5]]
    assert scores == pytest.approx([0.9, 0.6])


def test_dense_inference_equals_the_patch_network_on_every_window():
    torch.manual_seed(0)
    network, x = Fcn().folded(), torch.randn(1, 3, 290, 290)
    dense = network(x, dense=True)
    assert dense.shape == (1, 3, 7, 7)
    for a, b in ((0, 0), (1, 3), (6, 5)):
        patch = network(x[..., a : a + 284, b : b + 284])
        assert torch.allclose(dense[..., a, b], patch[..., 0, 0], atol=1e-4)
    assert torch.allclose(dense[..., ::4, ::4], network(x), atol=1e-4)


def test_yollo_puts_a_point_in_its_cell_and_keeps_the_more_central_of_two():
    points = np.array([[100, 61], [96.5, 56.5]], np.float32)
    grid, _ = yollo.Yollo().targets(points, np.ones((256, 256), bool))
    assert grid[:, 7, 12].tolist() == [0.5, 0.625]
    assert np.isfinite(grid).sum() == 2


@pytest.mark.parametrize(("apart", "kept"), [(9, [True, False]), (10, [True, True])])
def test_yollo_suppresses_the_weaker_of_two_close_boxes(apart, kept):
    xy = np.array([[[4.0, 4.0], [4.0 + apart, 4.0]]])
    assert yollo.suppress(xy, np.array([[0.9, 0.8]]), 0.2)[0].tolist() == kept


def test_yollos_loss_spares_an_empty_cell_whose_box_is_correct():
    network = yollo.Yollo()
    true, known = (
        torch.from_numpy(t)[None]
        for t in network.targets(np.array([[7.0, 4.0]]), np.ones((16, 16), bool))
    )
    output = torch.zeros(1, 3, 2, 2)
    own = 5 * (0.875 - 0.5) ** 2 + 0.25
    assert network.loss(output, true, known).item() == pytest.approx(own + 3 * 0.25)
    output[0, 0, 0, 1] = -3  # the box to the right moves to 1.4 px from the point
    assert network.loss(output, true, known).item() == pytest.approx(own + 2 * 0.25)


def test_the_constrained_layer_draws_the_papers_peak():
    drawn = lsm.constrained(torch.tensor([[[13.0, 13.0, 1.0], [0.0, 0.0, 0.0]]]))[0]
    assert drawn[13, [13, 14, 15, 17, 18]].tolist() == pytest.approx([1, 2 / 3, 1 / 3, 1 / 9, 0])
    assert torch.count_nonzero(drawn) == 49


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), unique=True, max_size=12))
def test_ideal_patterns_decode_to_their_points(cells):
    xy = np.array(cells, float).reshape(-1, 2) * 11 + 12.5
    classes = torch.from_numpy(base.pixel_classes(xy, np.arange(80) + 0.5, 0.49))
    found, _ = base.body_peaks(
        20 * torch.nn.functional.one_hot(classes, 3).permute(2, 0, 1), 0.49, 0.5
    )
    assert sorted(found.tolist()) == sorted(xy.tolist())


@pytest.mark.parametrize("recipe", NETWORKS)
def test_tiles_do_not_change_the_points(recipe):
    torch.manual_seed(1)
    network = (Fcn(dense=False) if recipe == "fcn" else NETWORKS[recipe]()).folded()
    if recipe == "yollo":
        network.head.bias[2] = 0
    margin = network.margin_px
    rgb = torch.randint(0, 256, (1, 32 + 2 * margin, 128 + 2 * margin, 3), dtype=torch.uint8)

    def places(left, width):
        (found,) = network.find(rgb[:, :, left : left + width + 2 * margin], 0.01, (left, 0))
        return (found.outline_px.mean(axis=1) + found.cell_px + (left, 0)).round(2).tolist()

    whole = places(0, 128)
    assert whole
    assert np.allclose(sorted(places(0, 64) + places(64, 64)), sorted(whole), atol=0.02)


def test_a_small_crop_trains_the_fcn_as_its_patches_would_at_first():
    torch.manual_seed(0)
    network, x = Fcn().folded(), torch.randn(1, 3, 292, 292)
    small = x[..., 92:-92, 92:-92]
    assert torch.allclose(network(small), network(x), atol=1e-4)
    point = np.array([[149.0, 139.0]], np.float32)
    (whole,) = network.targets(point, np.ones((292, 292), bool))
    (near,) = network.targets(point - 92, np.ones((108, 108), bool))
    assert np.array_equal(whole, near)
    assert len(np.unique(whole)) > 1
