"""Run a model on tiles, from any number of threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qpcells.core.errors import QpcellsError
from qpcells.core.pixels import Rgb
from qpcells.inference.tiling import REACH_PX
from qpcells.models.devices import Device
from qpcells.models.finding import Nuclei
from qpcells.models.store import MESMER, Model


@contextmanager
def memory_explained(device: Device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise QpcellsError(
            f"{device} ran out of memory. Pass a smaller --tile-size, or --device cpu."
        ) from error


@contextmanager
def one_thread_each() -> Iterator[None]:
    """Keep PyTorch from starting threads of its own beneath ours."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Detector:
    """On a CPU each thread runs the network by itself on one core, which wastes none on waiting."""

    takes_floats = False
    waiting_threads = 0
    """Threads that wait for a GPU use no core, so this many more keep both busy."""

    def __init__(self, model: Model, device: Device, threshold: float | None = None) -> None:
        self.device, self.network = device, device.place(model.finder().folded())
        self.threshold = threshold or model.card.thresholds["detection"]
        self.margin_px, self.largest_tile_px = (
            self.network.margin_px,
            self.network.largest_tile_px,
        )
        self.draws_outlines = self.network.draws_outlines
        self.reach_px = REACH_PX if self.draws_outlines else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Threads started inside this block may call `detect`."""
        with one_thread_each():
            yield

    def detect(self, rgb: Rgb, corner_px: tuple[int, int]) -> Nuclei:
        """Find the nuclei in a tile's core, which starts at `corner_px` and has a margin."""
        with memory_explained(self.device), torch.inference_mode():
            tiles = torch.from_numpy(rgb)[None].to(self.device.where)
            return self.network.find(tiles, self.threshold, corner_px)[0]


def make_detector(model: Model, device: Device) -> Detector:
    """One tile of the larger networks fills a GPU, so only the compact one is batched."""
    if model.card.recipe == MESMER:
        from qpcells.inference.mesmer import MesmerDetector  # it builds on this module

        return MesmerDetector(model, device)
    if device.where.type == "cpu" or model.card.recipe != "compact":
        return Detector(model, device)
    from qpcells.inference.batching import BatchingDetector

    return BatchingDetector(model, *device.each())
