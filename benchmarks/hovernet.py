"""Compare our HoVer-Net with TIAToolbox's: outputs under random weights, then speed and nuclei.

pip install --no-deps --target PEER tiatoolbox==2.1.3
python -m benchmarks.hovernet PEER NARROW_MODEL

A trained narrow model is spread over a full-size network, whose other channels are zero. That
costs what any full-size weights cost, and finds real nuclei.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import cv2
import numpy as np
import torch

import qpcells
from benchmarks.fluorescence import cells_of
from benchmarks.support import DATA
from qpcells.core.raster import label_centres
from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import f1_score
from qpcells.models.finding import normalise
from qpcells.models.hovernet.network import FULL_WIDTH, INPUT_PX, NARROW_WIDTH, HoverNet
from qpcells.models.hovernet.watershed import separate
from qpcells.models.store import open_model, save_model

_UNUSED = (
    "dask dask.array pandas tqdm tqdm.auto tiatoolbox tiatoolbox.models.models_abc "
    "tiatoolbox.utils.misc"
)
_SIDE_PX, _OUT_PX, _INSET_PX = 1148, 164, 46


def peer(folder: Path) -> type:
    """Load its network's module without the two hundred packages that the rest of it needs."""
    sys.modules.update({name: MagicMock() for name in _UNUSED.split()})
    sys.modules["tiatoolbox.models.models_abc"].ModelABC = torch.nn.Module
    for name in ("utils", "hovernet"):
        full = f"tiatoolbox.models.architecture.{name}"
        spec = importlib.util.spec_from_file_location(
            full, folder / (full.replace(".", "/") + ".py")
        )
        sys.modules[full] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    for name in _UNUSED.split():
        del sys.modules[name]
    return module.HoVerNet


def twin(theirs: type, ours: HoverNet, types: int) -> torch.nn.Module:
    network = theirs(num_types=types or None, mode=ours.mode)
    network.load_state_dict({**ours.state_dict(), "upsample2x.unpool_mat": torch.ones(2, 2)})
    return network.eval()


def outputs(theirs: type) -> None:
    for mode, types in (("original", 0), ("fast", 6)):
        torch.manual_seed(0)
        ours, rgb = (
            HoverNet(mode, types),
            torch.randint(0, 256, (1, INPUT_PX[mode], INPUT_PX[mode], 3)),
        )
        for norm in (m for m in ours.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.momentum = 1
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0, 0.2)
        ours(normalise(rgb))
        expected = twin(theirs, ours, types)(rgb.permute(0, 3, 1, 2).float())
        expected = torch.cat([expected[name] for name in ("np", "hv", "tp") if name in expected], 1)
        apart = (ours.folded()(normalise(rgb)) - expected).abs().max()
        print(f"{mode}: outputs of SD {expected.std():.2f} differ by at most {apart:.1e}")


def widened(narrow: HoverNet, options: dict) -> HoverNet:
    full, step = HoverNet(**options), FULL_WIDTH // NARROW_WIDTH
    for name, tensor in full.state_dict().items():
        small = narrow.state_dict()[name]
        tensor.fill_(name.endswith("running_var"))
        tensor[
            tuple(
                slice(None, None, 1 if a == b else step)
                for a, b in zip(tensor.shape, small.shape, strict=True)
            )
        ] = small
    return full


def their_maps(network: torch.nn.Module, rgb: np.ndarray) -> np.ndarray:
    """Run its patches of 256 pixels in fp32, and enlarge the maps to 0.25 µm."""
    padded = torch.from_numpy(np.pad(rgb, ((_INSET_PX,) * 2,) * 2 + ((0, 0),), constant_values=255))
    maps = np.zeros((*rgb.shape[:2], 3), np.float32)
    for y, x in np.ndindex(_SIDE_PX // _OUT_PX, _SIDE_PX // _OUT_PX):
        y, x = y * _OUT_PX, x * _OUT_PX
        output = network(padded[None, y : y + 256, x : x + 256].permute(0, 3, 1, 2).float())
        both = torch.cat([output["np"].softmax(1)[:, 1:], output["hv"]], 1)
        maps[y : y + _OUT_PX, x : x + _OUT_PX] = both[0].permute(1, 2, 0)
    return cv2.resize(maps, None, fx=2, fy=2)


def their_nuclei(theirs: type, maps: np.ndarray) -> np.ndarray:
    return label_centres(theirs._proc_np_hv(maps[..., :1], maps[..., 1:]))[1] / 2


def picture() -> np.ndarray:
    tiles = [cv2.imread(str(p)) for p in sorted((DATA / "mxif/hemit_colon/test").glob("*.he.jpg"))]
    return np.vstack([np.hstack(tiles[n : n + 5]) for n in range(0, 25, 5)])[:_SIDE_PX, :_SIDE_PX]


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    match = match_points(first, second, 2)
    return f1_score(match.pairs, match.labels, match.predictions)


def watersheds(theirs: type, narrow: Path) -> None:
    """Compare the two on the same maps, and the peer with itself when its patches are shifted."""
    network, rgb, shift = open_model(narrow).network().eval(), picture()[..., ::-1], _OUT_PX // 2

    def as_theirs(x: torch.Tensor) -> dict:
        output = network(normalise(x.permute(0, 2, 3, 1)))
        return {"np": output[:, :2], "hv": output[:, 2:4]}

    maps, shifted = (their_maps(as_theirs, np.roll(rgb, (n, n), (0, 1))) for n in (0, shift))
    expected, moved = their_nuclei(theirs, maps), their_nuclei(theirs, shifted) - shift
    ours = label_centres(separate(*np.moveaxis(maps, 2, 0).copy()))[1] / 2
    inner = [xy[(xy < _SIDE_PX - shift - 10).all(1) & (xy > 10).all(1)] for xy in (expected, moved)]
    print(
        f"F1 within 1 µm: the two watersheds {agreement(expected, ours):.4f}, TIAToolbox and "
        f"itself shifted {agreement(*inner):.4f}"
    )


def speed(theirs: type, narrow: Path, folder: Path) -> None:
    model = open_model(narrow)
    options = model.card.network | {"width": FULL_WIDTH}
    full = widened(model.network(), options)
    save_model(path := folder / "full.safetensors", replace(model.card, network=options), full)
    bgr = picture()
    cv2.imwrite(str(folder / "a.png"), bgr)
    area, network = (
        (_SIDE_PX / 2000) ** 2,
        twin(theirs, open_model(path).network(), options["types"]),
    )
    started = time.process_time()
    expected = their_nuclei(theirs, their_maps(network, bgr[..., ::-1]))
    peer_s = time.process_time() - started
    print(f"TIAToolbox: {len(expected):,} nuclei, {peer_s / area:.1f} CPU-s/mm²")
    for precision in ("bf16", "fp32"):
        project = qpcells.new(
            folder / precision, folder / "a.png", type="he", pixel_size_um=0.5
        ).path
        started = time.process_time()
        qpcells.infer(project, model=path, precision=precision, backend="builtin")
        own_s, found = time.process_time() - started, cells_of(project).index.xy_px
        same = agreement(expected, found)
        print(
            f"qpcells, {precision}: {len(found):,} nuclei, F1 {same:.4f} within 1 µm, "
            f"{own_s / area:.1f} CPU-s/mm², {peer_s / own_s:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("model", type=Path)
    options = parser.parse_args()
    theirs = peer(options.peer)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        outputs(theirs)
        watersheds(theirs, options.model)
        speed(theirs, options.model, Path(folder))


if __name__ == "__main__":
    main()
