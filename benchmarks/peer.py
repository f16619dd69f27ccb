"""Print the seconds that a peer's network alone needs for 1 mm². Run by the peer's own Python.

    python benchmarks/peer.py NAME MM2 [cuda]

The weights are random, which does not change the time. A peer gets its cheapest usual pixel size, a
warm-up, its faster tile size and no overlap between tiles. On a CPU it has one thread and fp32, and
CPU time counts. On a GPU it has fp16 and batches that are already there.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

Run = Callable[[], object]


class Peer(NamedTuple):
    build: Callable[[], Any]
    pixel_um: float = 0.5
    sides_px: tuple[int, ...] = (512, 1024)
    kept_px: int = 0
    """The side of its output, if that is smaller than its input's."""


def _stardist() -> Any:
    import tensorflow as tf
    from stardist.models import Config2D, StarDist2D

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    return StarDist2D(Config2D(n_channel_in=3, grid=(2, 2), n_rays=32), basedir=None).keras_model


def _stardist_in_torch() -> Any:
    """The same layers, for a GPU that has no TensorFlow."""
    import torch
    from torch import nn

    def convs(*widths: int) -> nn.Module:
        pairs = ((nn.Conv2d(a, b, 3, padding=1), nn.ReLU(True)) for a, b in pairwise(widths))
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList(
                convs(*w)
                for w in ((3, 32, 32), (32, 32, 32), (32, 64, 64), (64, 128, 128), (128, 256, 128))
            )
            self.up = nn.ModuleList(
                convs(*w) for w in ((256, 128, 64), (128, 64, 32), (64, 32, 32, 128))
            )
            self.head = nn.Conv2d(128, 33, 1)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            skips = [self.down[0](x)]
            for level in self.down[1:]:
                skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for level in self.up:
                x = level(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
            return self.head(x)

    return Network()


def _class(path: str, *arguments: object, **options: object) -> Callable[[], Any]:
    module, _, name = path.rpartition(".")
    return lambda: getattr(import_module(module), name)(*arguments, **options)


def _ours(name: str) -> Callable[[], Any]:
    return lambda: import_module("qpcells.models.store").open_model(name).finder().folded()


PEERS = {
    "stardist": Peer(_stardist),
    "stardist-torch": Peer(_stardist_in_torch),
    "instanseg": Peer(
        _class("instanseg.utils.models.InstanSeg_UNet.InstanSeg_UNet", 3, [[2, 2, 1]])
    ),
    "cellpose3": Peer(
        _class("cellpose.resnet_torch.CPnet", [2, 32, 64, 128, 256], 3, 3), 0.5, (224, 512)
    ),
    "cellpose-sam": Peer(_class("cellpose.vit.CPSAM"), 0.5, (256,)),
    "cellvit-256": Peer(
        _class("cellvit.models.cell_segmentation.cellvit_256.CellViT256", None, 6, 19), 0.25, (256,)
    ),
    "hovernet-fast": Peer(
        _class("tiatoolbox.models.architecture.hovernet.HoVerNet", num_types=6, mode="fast"),
        0.25,
        (256,),
        164,
    ),
    "he-nuclei": Peer(_ours("he-nuclei")),
}


def _runner(network: Any, side: int, cuda: bool) -> tuple[Run, int]:
    """Return what runs one batch, and its size."""
    if hasattr(network, "predict_on_batch"):
        tile = np.random.default_rng(0).random((1, side, side, 3), np.float32)
        return lambda: network.predict_on_batch(tile), 1
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    kind = {"device": "cuda", "dtype": torch.float16} if cuda else {"dtype": torch.float32}
    first = next(m for m in network.modules() if isinstance(m, torch.nn.Conv2d))
    x = torch.rand((4096 // side) ** 2 if cuda else 1, side, side, first.in_channels, **kind)
    # TIAToolbox overrides `to` with one that takes no memory format.
    torch.nn.Module.to(network.eval(), **kind, memory_format=torch.channels_last)
    return lambda: (network(x.permute(0, 3, 1, 2)), cuda and torch.cuda.synchronize()), len(x)


def seconds_per_mm2(peer: Peer, area_mm2: float, cuda: bool) -> float:
    network, clock = peer.build(), time.perf_counter if cuda else time.process_time

    def rate(side: int, mm2: float) -> float:
        run, tiles = _runner(network, side, cuda)
        batch_mm2 = tiles * ((peer.kept_px or side) * peer.pixel_um / 1000) ** 2
        run()
        started, batches = clock(), max(round(mm2 / batch_mm2), 1)
        for _ in range(batches):
            run()
        return (clock() - started) / (batches * batch_mm2)

    sides = peer.sides_px
    return rate(
        min(sides, key=lambda s: rate(s, area_mm2 / 20)) if sides[1:] else sides[0], area_mm2
    )


if __name__ == "__main__":
    print(seconds_per_mm2(PEERS[sys.argv[1]], float(sys.argv[2]), sys.argv[3:] == ["cuda"]))
