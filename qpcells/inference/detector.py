"""Run a model on tiles, from any number of threads."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from qpcells.core.errors import QpcellsError
from qpcells.core.pixels import Rgb
from qpcells.inference.tiling import REACH_PX
from qpcells.models.devices import Device
from qpcells.models.finding import Nuclei, normalise
from qpcells.models.store import MESMER, Model

GPU_BATCH = 8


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

    def __init__(self, model: Model, device: Device, threshold: float | None = None) -> None:
        self.device, self._network = device, device.place(model.finder().folded())
        self._threshold = threshold or model.card.thresholds["detection"]
        self.margin_px, self.largest_tile_px = (
            self._network.margin_px,
            self._network.largest_tile_px,
        )
        self.draws_outlines = self._network.draws_outlines
        self.reach_px = REACH_PX if self.draws_outlines else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Threads started inside this block may call `detect`."""
        with one_thread_each():
            yield

    def detect(self, rgb: Rgb, corner_px: tuple[int, int]) -> Nuclei:
        """Find the nuclei in a tile's core, which starts at `corner_px` and has a margin."""
        return self._run(torch.from_numpy(rgb)[None], corner_px)[0]

    def _run(self, rgb: torch.Tensor, corner_px: tuple[int, int] = (0, 0)) -> list[Nuclei]:
        try:
            with torch.inference_mode():
                on_device = rgb.to(self.device.where, non_blocking=rgb.is_pinned())
                x = normalise(on_device, self.device.dtype)
                return self._network.find(x, self._threshold, corner_px)
        except torch.OutOfMemoryError as error:
            raise QpcellsError(
                f"{self.device} ran out of memory. Pass a smaller --tile-size, or --device cpu."
            ) from error


class BatchingDetector(Detector):
    """For a GPU: one thread feeds it the tiles that the others have ready, all of one size."""

    @contextmanager
    def running(self) -> Iterator[None]:
        self._waiting: queue.SimpleQueue[tuple[Rgb, Future[Nuclei]] | None] = queue.SimpleQueue()
        self._staging: torch.Tensor | None = None
        feeder = threading.Thread(target=self._feed, daemon=True)
        with super().running():
            feeder.start()
            try:
                yield
            finally:
                self._waiting.put(None)
                feeder.join()

    def detect(self, rgb: Rgb, corner_px: tuple[int, int]) -> Nuclei:
        answer: Future[Nuclei] = Future()
        self._waiting.put((rgb, answer))
        return answer.result()

    def _feed(self) -> None:
        while (first := self._waiting.get()) is not None:
            batch = [first]
            while len(batch) < GPU_BATCH and not self._waiting.empty():
                if (request := self._waiting.get()) is None:
                    self._waiting.put(None)
                    break
                batch.append(request)
            try:
                found = self._run(self._staged([rgb for rgb, _ in batch]))
            except Exception as error:  # handed to the threads that wait for these tiles
                for _, answer in batch:
                    answer.set_exception(error)
            else:
                for (_, answer), nuclei in zip(batch, found, strict=True):
                    answer.set_result(nuclei)

    def _staged(self, tiles: list[Rgb]) -> torch.Tensor:
        """Gather tiles in one reused buffer, which is pinned so that CUDA can copy it directly."""
        if self._staging is None or self._staging.shape[1:] != tiles[0].shape:
            pinned = self.device.where.type == "cuda"
            self._staging = torch.empty(
                (GPU_BATCH, *tiles[0].shape), dtype=torch.uint8, pin_memory=pinned
            )
        for slot, rgb in zip(self._staging, tiles, strict=False):
            slot.copy_(torch.from_numpy(rgb))
        return self._staging[: len(tiles)]


def make_detector(model: Model, device: Device) -> Detector:
    """One tile of the larger networks fills a GPU, so only the compact one is batched."""
    if model.card.recipe == MESMER:
        from qpcells.inference.mesmer import MesmerDetector  # it builds on this module

        return MesmerDetector(model, device)
    batched = device.where.type != "cpu" and model.card.recipe == "compact"
    return (BatchingDetector if batched else Detector)(model, device)
