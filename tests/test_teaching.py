import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import qpcells
from qpcells import PartlyFailedError, QpcellsError
from qpcells.analysis.registration import LEAST_AGREEMENT, register
from qpcells.core.cells import Cells
from qpcells.core.images import PixelSize
from qpcells.core.objects import Plane
from qpcells.evaluation.matching import match_masks, match_points
from qpcells.inference.looks import Rendered
from qpcells.markers.rules import read_rules
from qpcells.models.cyclegan import Generator, discriminator
from qpcells.models.hovernet.network import HoverNet
from qpcells.models.hovernet.targets import distance_maps, hovernet_losses
from qpcells.models.hovernet.watershed import separate
from qpcells.models.resnet import PatchResNet
from qpcells.models.store import open_model, save_model
from qpcells.slides import writing
from qpcells.slides.opening import open_slide
from qpcells.slides.slide import Scale
from qpcells.stains import macenko
from qpcells.stains.blending import Blend, tile_weights
from qpcells.training import cyclegan_task, recipes
from tests.multiplex import render_multiplex, write_multiplex
from tests.support import Study, checksums, discs, ellipses, needs_qupath, write_dataset
from tests.test_cli import run

PLANES, CENTRES, KINDS = render_multiplex(420, 300)


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture
def gated(tmp_path):
    study = Study(
        qpcells.new(tmp_path / "fluo", write_multiplex(tmp_path / "core.ome.tif", PLANES)).path
    )
    study.infer()
    qpcells.gate(study.path, backend="builtin")
    return study


def test_stain_keeps_nuclei_cells_classes_and_metadata(gated, tmp_path):
    (table := tmp_path / "sheet.csv").write_text("image,patient\ncore,P7\n")
    qpcells.metadata(gated.path, table)
    before = checksums(gated.folder)
    assert "from DAPI as haematoxylin and PanCK as eosin" in run(
        "stain", gated.path, "--out", tmp_path / "virtual"
    )
    virtual = Study(tmp_path / "virtual/project.qpproj")
    (image,), theirs, ours = virtual.project.images, gated.cells(), virtual.cells()
    assert (image.name, image.metadata["patient"], image.description.pixel_size) == (
        "core.ome.tif",
        "P7",
        (0.5, 0.5),
    )
    assert np.array_equal(ours.index.ids, theirs.index.ids)
    assert np.array_equal(ours.nuclei.vertices, theirs.nuclei.vertices)
    assert ours.index.class_counts() == theirs.index.class_counts()
    assert [a.id for a in virtual.annotations()] == [a.id for a in gated.annotations()]
    assert checksums(gated.folder) == before
    assert qpcells.export(virtual.path, tmp_path / "set").labels == theirs.index.class_counts()

    after = checksums(virtual.folder)
    assert qpcells.stain(gated.path, virtual.path).images[0].cells is None
    with pytest.raises(PartlyFailedError, match="has it already"):
        qpcells.stain(gated.path, virtual.path, eosin="CD3")
    assert checksums(virtual.folder) == after
    virtual.infer(fresh=True)
    assert match_points(CENTRES, virtual.index().xy_px, 4).pairs > 0.9 * max(
        len(CENTRES), len(virtual.index())
    )


@needs_qupath
def test_qupath_loads_a_stained_project(gated, tmp_path):
    virtual = Study(qpcells.stain(gated.path, tmp_path / "virtual").project)
    printed = virtual.in_qupath(
        'println "RESULT ${getCellObjects().count { it.pathClass }} ${getCurrentImageData().imageType.name()}"'
    )
    assert f"RESULT {len(CENTRES)} BRIGHTFIELD_H_E" in printed


def test_stain_refuses_brightfield_and_its_own_project(study, tmp_path):
    with pytest.raises(PartlyFailedError, match="not fluorescence"):
        qpcells.stain(study.path, tmp_path / "out")
    with pytest.raises(QpcellsError, match="own folder"):
        qpcells.stain(study.path, study.folder)


def test_rendering_has_no_seams(gated):
    with open_slide(gated.project.images[0], gated.project.finder().find) as slide:
        read, where = Rendered(slide).read, (Scale((1.0, 1.0), 0), Plane())
        whole, halves = (
            read(*where, 0, 0, 420, 300),
            [read(*where, x, 0, 210, 300) for x in (0, 210)],
        )
    assert np.abs(whole.astype(int) - np.hstack(halves)).max() <= 1


def test_a_pyramid_is_written_block_by_block(tmp_path):
    y, x = np.mgrid[:1030, :4700]
    rgb = np.dstack([x % 251, y % 241, (x // 4 + y // 4) % 256]).astype(np.uint8)
    pictures = (rgb[t : t + h, left : left + w] for left, t, w, h in writing.blocks(4700, 1030))
    with (tmp_path / "scratch").open("w+b") as scratch:
        writing.write_ome_tiff(
            tmp_path / "a.ome.tif", pictures, 4700, 1030, PixelSize(0.3, 0.4), "<b> µ", scratch
        )
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        levels = [level.asarray() for level in tiff.series[0].levels]
    assert [level.shape[:2] for level in levels] == [(1030, 4700), (257, 1175), (64, 293)]
    assert np.array_equal(levels[0], rgb)
    assert np.array_equal(levels[1][..., 2], rgb[:1028:4, ::4, 2])


def test_blending_has_the_worked_weights_and_returns_an_identitys_input():
    weights = tile_weights(1024)
    assert [weights[0, 0], weights[512, 512], weights[256, 512]] == [0.5, 1, 0.75]
    rgb = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    blend = Blend(lambda x, y, w, h: rgb[y : y + h, x : x + w], 200, 150, tile_px=64)
    assert np.array_equal(blend.read(13, 5, 187, 140), rgb[5:145, 13:])


def test_eight_grids_hide_the_edges_of_tiles_that_disagree():
    def flat(x, y, w, h):
        return np.full((h, w, 3), np.random.default_rng([x, y]).integers(100, 200), np.uint8)

    blended = Blend(flat, 400, 400, tile_px=64).read(64, 64, 300, 300).astype(int)
    assert np.abs(np.diff(blended, axis=1)).max() <= 10


def test_macenko_evens_out_two_stainings(section):
    darker = (255 * (section[0] / 255) ** (1.5, 1.3, 1.6)).astype(np.uint8)
    first, second = (
        macenko.apply(rgb, macenko.fit(rgb)).astype(int) for rgb in (section[0], darker)
    )
    assert np.abs(first - second).mean() < np.abs(section[0].astype(int) - darker).mean() / 3
    glass = np.full((20, 20, 3), 239, np.uint8)
    assert np.abs(macenko.apply(glass, macenko.fit(glass)).astype(int) - glass).max() <= 1


def test_the_cyclegan_has_the_stated_sizes():
    networks = (
        Generator(3, norm="instance"),
        Generator(3),
        Generator(27, norm="instance"),
        discriminator(3, norm="instance"),
    )
    assert list(map(size, networks)) == [11_378_179, 11_383_427, 11_453_443, 2_764_737]
    assert {"model.1.weight", "model.18.conv_block.5.weight", "model.26.bias"} < set(
        networks[1].state_dict()
    )


def test_a_cyclegan_learns_virtual_he_that_keeps_its_nuclei(gated, study, steps, tmp_path):
    steps(120)
    (trained,) = qpcells.train(
        gated.path,
        tmp_path / "look",
        recipe="cyclegan",
        like=study.path,
        channels=["dapi", "Pan-CK"],
        device="cpu",
    ).translations
    assert trained.card.channels == ["DAPI", "PanCK"]
    assert trained.card.validation["validation"]["nuclei darker than their surroundings"] > 0.9
    assert (
        trained.page.read_text(encoding="utf-8").count("<img")
        == 2 + len(list(tmp_path.glob("look.step*")))
        == 4
    )
    qpcells.stain(gated.path, tmp_path / "virtual", model=trained.path, device="cpu")
    grey = tifffile.imread(tmp_path / "virtual/slides/core.ome.tif").mean(axis=2)
    assert grey[tuple(CENTRES.astype(int).T[::-1])].mean() < grey.mean() - 30


def test_an_inverted_mapping_is_refused(gated, study, steps, tmp_path, monkeypatch):
    steps(2)
    monkeypatch.setattr(
        cyclegan_task, "generate", lambda _, pixels, __: pixels[..., [0, 0, 0]].copy()
    )
    with pytest.raises(QpcellsError, match="inverted"):
        qpcells.train(
            gated.path, tmp_path / "look", recipe="cyclegan", like=study.path, device="cpu"
        )
    assert not (tmp_path / "look.safetensors").exists()


def test_each_site_gets_a_translation_that_infer_and_evaluate_choose(study, steps, tmp_path):
    steps(60)
    sites = write_dataset(tmp_path / "sites", 4, 2)
    trained = qpcells.train(
        sites, tmp_path / "to-mine", recipe="cyclegan", like=study.path, per="Site", device="cpu"
    ).translations
    assert [model.path.name for model in trained] == [
        "to-mine.A.safetensors",
        "to-mine.B.safetensors",
    ]
    figures = qpcells.evaluate(sites, model="he-nuclei", translate=tmp_path / "to-mine").figures
    assert (figures["translation"], list(figures["models"][0]["strata"]["site"]["values"])) == (
        "to-mine",
        ["A", "B"],
    )
    with pytest.raises(PartlyFailedError, match="has models only for: a, b"):
        study.infer(translate=tmp_path / "to-mine")
    (table := tmp_path / "sheet.csv").write_text("image,Site\ncolon,b\n")
    qpcells.metadata(study.path, table)
    assert "through to-mine.B" in run(
        "infer", study.path, "--translate", tmp_path / "to-mine", "--backend", "builtin"
    )


def test_measurements_stay_on_the_original_pixels(study):
    study.infer()
    plain = study.cells()
    study.infer(translate="Macenko")
    translated = study.cells()
    assert not np.array_equal(
        translated.measurements["Detection score"][:50], plain.measurements["Detection score"][:50]
    )
    qpcells.measure(study.path, backend="builtin")
    assert study.cells().measurements["Eosin: Mean"] == pytest.approx(
        translated.measurements["Eosin: Mean"], abs=0.01
    )


@pytest.mark.parametrize(
    ("mode", "types", "parameters", "entries"),
    [
        ("original", 0, 45_028_676, 632),
        ("original", 2, 54_744_262, 798),
        ("original", 5, 54_744_457, 798),
        ("fast", 0, 33_625_412, 632),
        ("fast", 6, 37_639_626, 798),
    ],
)
def test_hovernet_has_the_authors_sizes(mode, types, parameters, entries):
    with torch.device("meta"):
        network = HoverNet(mode, types)
    # Their files also hold a constant for upsampling.
    assert (size(network), len(network.state_dict()) + 1) == (parameters, entries)


@pytest.mark.parametrize(
    ("mode", "side", "output"), [("original", 270, 80), ("original", 286, 96), ("fast", 256, 164)]
)
def test_hovernets_output_size_and_folding(mode, side, output):
    torch.manual_seed(0)
    network, x = HoverNet(mode, 3, width=8), torch.randn(1, 3, side, side)
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    with torch.no_grad():
        network(x)
        plain = network.eval()(x)
    assert plain.shape == (1, 7, output, output)
    assert torch.allclose(network.folded()(x), plain, atol=0.02)


def test_distance_maps_span_each_nucleus():
    instances = np.zeros((9, 12), np.int32)
    instances[2:7, 2:7], instances[0, 10:] = 1, 2
    across, down = distance_maps(instances, 0.5)
    assert across[4, 2:7].tolist() == down[2:7, 4].tolist() == [-1, -0.5, 0, 0.5, 1]
    assert not across[instances != 1].any()


def test_ideal_maps_cost_nothing_and_part_touching_nuclei():
    y, x = np.mgrid[:96, :96]
    instances = ((np.hypot(x - 34, y - 48) < 15) | (np.hypot(x - 60, y - 48) < 15)) * (
        1 + (x > 47)
    ).astype(np.int32)
    maps = distance_maps(instances, 0.25)
    found = separate((instances > 0).astype(np.float32), *maps)
    assert match_masks(instances, found).quality.tolist() == pytest.approx([1, 1], abs=0.1)

    types, maps = torch.from_numpy(instances).long()[None], torch.from_numpy(maps)[None]
    logits = [30.0 * torch.nn.functional.one_hot(t).movedim(-1, 1) for t in (types.sign(), types)]
    output, known = (
        torch.cat([logits[0], maps, logits[1]], dim=1),
        torch.ones_like(types, dtype=bool),
    )
    assert sum(hovernet_losses(output, types, maps, known).values()) < 1e-4
    wrong = hovernet_losses(output, (3 - types) % 3, -maps, known)
    assert [name for name, loss in wrong.items() if loss > 0.1] == ["distance", "slope", "type"]
    assert hovernet_losses(output, -types.sign(), maps, known)["type"] < 1e-4
    assert sum(hovernet_losses(output, 0 * types, -maps, ~known).values()) == 0


def test_the_narrow_hovernet_learns_and_runs_through_infer(steps, tmp_path):
    steps(70)
    trained = qpcells.train(
        write_dataset(tmp_path / "set"), tmp_path / "m", recipe="hovernet-narrow", device="cpu"
    ).models[0]
    rgb, instances, _ = ellipses(99)
    Image.fromarray(rgb).save(tmp_path / "a.png")
    study = Study(
        qpcells.new(tmp_path / "study", tmp_path / "a.png", type="he", pixel_size_um=0.5).path
    )
    found = sum(study.infer(model=trained.path, min_ppv=0).images[0].counts.values())
    assert trained.card.validation["validation"]["detection F1"] > 0.7
    assert abs(found - int(instances.max())) <= 8
    assert set(trained.card.ppv) == {"Round", "Long"}


def authors_file(path, network):
    weights = {**network.state_dict(), "upsample2x.unpool_mat": torch.ones(2, 2)}
    torch.save(
        {"desc": {f"module.{k}": v for k, v in weights.items() if "num_batches" not in k}}, path
    )
    return path


@pytest.mark.parametrize(
    ("name", "mode", "types", "classes", "pixel_um"),
    [
        (
            "hovernet_fast_pannuke_type.tar",
            "fast",
            6,
            ["Neoplastic", "Inflammatory", "Connective", "Dead", "Epithelial"],
            0.25,
        ),
        ("mine.tar", "fast", 3, ["Type 1", "Type 2"], 0.25),
        ("kumar.tar", "original", 0, ["Nucleus"], 0.25),
        ("fold_0.tar", "original", 2, ["Nucleus"], 0.5),
    ],
)
def test_hovernet_checkpoints_are_read_from_their_shapes(
    name, mode, types, classes, pixel_um, tmp_path
):
    network = HoverNet(mode, types, width=8)
    model = open_model(authors_file(tmp_path / name, network))
    assert (model.card.network["mode"], list(model.card.classes), model.card.pixel_size_um) == (
        mode,
        classes,
        pixel_um,
    )
    assert torch.equal(model.network().conv_bot.weight, network.conv_bot.weight)
    converted = qpcells.convert(
        model.path, tmp_path / "m", pixel_size_um=0.5, classes=[f"My {c}" for c in classes]
    )
    assert (converted.network().enlarge, next(iter(converted.card.classes))) == (
        2,
        f"My {classes[0]}",
    )


def test_training_from_an_encoder_has_two_stages(tmp_path):
    encoder = {
        k: v
        for k, v in HoverNet("fast", 0, width=8).state_dict().items()
        if (k[0] == "d" and k[1].isdigit()) or k.startswith("conv0")
    }
    torch.save({"desc": encoder}, tmp_path / "encoder.tar")
    plan = qpcells.train(
        write_dataset(tmp_path / "set"),
        tmp_path / "m",
        recipe="hovernet-fast",
        start=tmp_path / "encoder.tar",
        dry_run=True,
    ).plan
    with (tmp_path / "scratch").open("w+b") as scratch:
        task = recipes.prepare(plan.setup, plan.splits[0], None, scratch).task
    assert torch.equal(task.network.d3.shortcut.weight, encoder["d3.shortcut.weight"])
    optimisers, seen = task.optimisers(torch.float32), []
    for progress in (0.1, 0.3, 0.6, 0.9):
        optimisers[0].state["mark"] = {}
        task.set_rates(optimisers, 0, progress)
        seen.append(
            (
                round(optimisers[0].param_groups[0]["lr"], 7),
                task.network.d2.shortcut.weight.requires_grad,
                bool(optimisers[0].state),
            )
        )
    assert seen == [
        (1e-4, False, True),
        (1e-5, False, True),
        (1e-4, True, False),
        (1e-5, True, True),
    ]


def test_the_checkpoints_of_remedios_et_al_classify_and_translate(study, tmp_path):
    weights = {k: v for k, v in PatchResNet(14).state_dict().items() if k != "log_prior"}
    assert (len(weights), sum(w.numel() for w in weights.values())) == (22, 11_174_094)
    weights["fc.bias"][3] = 100
    torch.save(weights, tmp_path / "fold_0_weights.pth")
    assert set(open_model(tmp_path / "fold_0_weights.pth").card.classes) == {
        rule.name for rule in read_rules("intestine")[0].classes
    }
    study.add(discs([[300, 300]]))
    result = qpcells.classify(study.path, model=tmp_path / "fold_0_weights.pth", backend="builtin")
    assert result.images[0].counts == {"Immune cells: Lymphocyte: Helper T": 1}

    weights = Generator(3, width=4, blocks=2).state_dict()
    torch.save(
        {**weights, "model_encoder_only.1.weight": weights["model.1.weight"]},
        tmp_path / "25_net_G_A.pth",
    )
    (image,) = qpcells.stain(study.path, tmp_path / "out", model=tmp_path / "25_net_G_A.pth").images
    assert tifffile.imread(image.file).shape == (560, 720, 3)


def test_a_checkpoint_that_is_not_plain_weights_is_refused_and_not_run(tmp_path):
    class Runs:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "code.pth").write_bytes(pickle.dumps(Runs()))
    torch.save({"desc": {"backbone.conv1.weight": torch.ones(1)}}, tmp_path / "conic.tar")
    for name, message in (
        ("code.pth", "more than plain weights"),
        ("conic.tar", "the CoNIC baseline"),
    ):
        with pytest.raises(QpcellsError, match=message):
            open_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_class_that_was_not_learned_is_reported_as_its_parent(study, tmp_path, caplog):
    model = open_model("he-nuclei")
    weak = {
        "Immune cells: Lymphocyte": 0.29,
        "Immune cells: Plasma cell": 0.1,
        "Connective": 0.2,
        "Epithelial": 0.3,
    }
    save_model(tmp_path / "weak.safetensors", replace(model.card, ppv=weak), model.network())
    full = study.infer(model=tmp_path / "weak", min_ppv=0).images[0].counts
    assert not caplog.text
    counts = study.infer(model=tmp_path / "weak").images[0].counts
    assert counts["Immune cells"] == full["Immune cells: Lymphocyte"] + full.get(
        "Immune cells: Plasma cell", 0
    )
    assert (counts[""], counts["Epithelial"]) == (full["Connective"], full["Epithelial"])
    assert (
        "Lymphocyte has a PPV of only 0.29 in validation, so it is reported as Immune cells"
        in caplog.text
    )
    assert (
        "Connective"
        not in qpcells.classify(study.path, model=tmp_path / "weak", backend="builtin")
        .images[0]
        .counts
    )


def tissue(rng, side_um):
    """Return nuclei that are crowded in places, and never closer than a nucleus is wide."""
    grid = np.mgrid[0:side_um:9, 0:side_um:9].reshape(2, -1).T
    waves = sum(
        np.sin(grid @ rng.normal(0, 1 / scale, 2) + rng.uniform(0, 7))
        for scale in (20, 40, 40, 90, 200)
    )
    kept = rng.random(len(grid)) < 0.45 + 0.15 * waves
    return grid[kept] + rng.uniform(-4, 4, (kept.sum(), 2))


def distorted(xy, degrees, mirrored, warp_um):
    turn = np.radians(degrees)
    bent = xy + warp_um * np.sin(xy[:, ::-1] / 150)
    return (bent * (-1 if mirrored else 1, 1)) @ [
        [np.cos(turn), np.sin(turn)],
        [-np.sin(turn), np.cos(turn)],
    ] + (900, 750)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.integers(-180, 180), st.booleans())
def test_registration_recovers_a_turn_a_shift_and_a_warp(seed, degrees, mirrored):
    rng = np.random.default_rng(seed)
    moving = tissue(rng, 700)
    true = distorted(moving, degrees, mirrored, 8)
    seen = true[(rng.random(len(true)) < 0.85) & (moving[:, 0] > 60)]
    found = register(moving, seen + rng.normal(0, 0.6, seen.shape))
    assert found.mirrored == mirrored
    assert np.median(np.hypot(*(found.moved - true).T)) < 1
    assert found.agreement > 0.6


@pytest.mark.parametrize("side_um", [130, 600])
def test_a_neighbouring_section_does_not_line_up(side_um):
    rng = np.random.default_rng(0)
    moving = tissue(rng, side_um)
    assert register(moving, moving + rng.normal(0, 5, moving.shape)).agreement < LEAST_AGREEMENT / 2


def test_transfer_carries_each_class_to_its_nucleus(gated, tmp_path, backend):
    (image,) = qpcells.stain(gated.path, tmp_path / "virtual").images
    Image.fromarray(np.rot90(tifffile.imread(image.file))).resize((600, 840)).save(
        tmp_path / "core_HE.png"
    )
    restained = Study(
        qpcells.new(tmp_path / "he", tmp_path / "core_HE.png", type="he", pixel_size_um=0.25).path
    )
    with pytest.raises(PartlyFailedError, match="Run `qpcells infer`"):
        qpcells.transfer(gated.path, restained.path)
    restained.infer()
    (done,) = qpcells.transfer(gated.path, restained.path, backend=backend).images
    assert (round(done.degrees / 10), done.mirrored, done.unconfirmed) == (-9, False, True)
    assert done.median_um < 1
    ours, theirs = restained.index(), gated.index()
    match = match_points(
        theirs.xy_px, np.column_stack([420 - ours.xy_px[:, 1] / 2, ours.xy_px[:, 0] / 2]), 4
    )
    right = (
        ours.classes_among(theirs.class_names)[match.prediction_index]
        == theirs.class_index[match.label_index]
    )
    assert right.sum() == done.matched > 0.9 * len(CENTRES)
    assert qpcells.export(restained.path, tmp_path / "set").labels.total() == len(ours)


def test_transfer_refuses_another_section(gated, tmp_path):
    Image.new("RGB", (420, 300), "pink").save(tmp_path / "core.png")
    other = Study(qpcells.new(tmp_path / "he", tmp_path / "core.png", pixel_size_um=0.5).path)
    other.add(discs(tissue(np.random.default_rng(0), 150) * 2))
    before = checksums(other.folder)
    with pytest.raises(PartlyFailedError, match="do not line up"):
        qpcells.transfer(gated.path, other.path)
    assert checksums(other.folder) == before


def test_the_whole_chain_runs_on_14_classes_and_resumes(steps, tmp_path, monkeypatch):
    rules, _ = read_rules("intestine")
    positives = [
        *("Muc2", "CgA", "PanCK", "SMA", "Vimentin", "Sox9 PanCK"),
        *(
            f"Vimentin CD45 {m}"
            for m in ("Lysozyme", "CD4", "CD8", "CD3d", "CD11b", "CD68", "CD20", "")
        ),
    ]
    channels, slides = ["DAPI", *rules.markers], []
    for patient in range(3):
        planes, _, _ = render_multiplex(190, 190, patient, channels, positives)
        slides.append(write_multiplex(tmp_path / f"P{patient}.ome.tif", planes, channels))
    project = qpcells.new(tmp_path / "fluo", slides).path
    (table := tmp_path / "cuts.csv").write_text(
        "marker,threshold\n" + "".join(f"{m},500\n" for m in rules.markers)
    )
    real = write_dataset(
        tmp_path / "real",
        1,
        2,
        lambda _, names: ["lymphocyte" if n == "Round" else "epithelial" for n in names],
    )
    options = {
        "rules": "intestine",
        "thresholds": table,
        "real": real,
        "folds": 3,
        "fold": 2,
        "narrow": True,
        "device": "cpu",
    }
    steps(2)
    done = []

    def interrupted(name):
        if name.startswith("Train classifier"):
            raise KeyboardInterrupt
        done.append(name)

    with pytest.raises(KeyboardInterrupt):
        qpcells.teach(project, tmp_path / "out", announce=interrupted, **options)
    result = qpcells.teach(project, tmp_path / "out", announce=done.append, **options)
    assert len(done) == len(set(done)) == 11
    virtual = Study(tmp_path / "out/virtual/project.qpproj")
    assert len(Cells.join([virtual.cells(n) for n in range(3)]).index.class_counts()) == 14
    without, with_goblets, _ = (open_model(path).card.training["labels"] for path in result.models)
    assert set(with_goblets) - set(without) == {"Goblet"}
    assert result.scores["virtual-true-centres-fold2"]["split"] == "held-out"
    (model,) = result.scores["real-true-centres-fold2"]["models"]
    assert model["bounds"]["Immune cells: Lymphocyte: Helper T"]["parent"] == "lymphocyte"
    assert set(model["strata"]["site"]["values"]) == {"A", "B"}
    assert len(json.loads((tmp_path / "out/folds.json").read_text())["groups"]) == 3

    table.write_text(table.read_text().replace("500", "600"))
    with pytest.raises(QpcellsError, match="begun with other thresholds"):
        qpcells.teach(project, tmp_path / "out", **options)
