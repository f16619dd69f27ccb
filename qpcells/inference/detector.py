"""Run a model on tiles, from any number of threads."""

import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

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
    waiting_threads = 0
    """Threads that wait for a GPU use no core, so this many more keep both busy."""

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
        return self.run(torch.from_numpy(rgb)[None], corner_px)[0]

    def run(self, rgb: torch.Tensor, corner_px: tuple[int, int] = (0, 0)) -> list[Nuclei]:
        try:
            with torch.inference_mode():
                on_device = rgb.to(self.device.where, non_blocking=rgb.is_pinned())
                x = normalise(on_device, self.device.dtype)
                return self._network.find(x, self._threshold, corner_px)
        except torch.OutOfMemoryError as error:
            raise QpcellsError(
                f"{self.device} ran out of memory. Pass a smaller --tile-size, or --device cpu."
            ) from error


_Request = tuple[Rgb, Future[Nuclei]]


class _Feeder:
    """Gives one GPU the tiles that are ready, as many at once as its memory allows."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self._most = detector, GPU_BATCH
        self._staging: torch.Tensor | None = None

    def feed(self, waiting: "queue.SimpleQueue[_Request | None]") -> None:
        while (first := waiting.get()) is not None:
            batch = [first]
            with suppress(queue.Empty):
                while len(batch) < self._most:
                    request = waiting.get_nowait()
                    if request is None or request[0].shape != first[0].shape:
                        waiting.put(request)
                        break
                    batch.append(request)
            try:
                found = self._detector.run(self._staged([rgb for rgb, _ in batch]))
            except Exception as error:  # handed to the threads that wait for these tiles
                shrink = len(batch) > 1 and isinstance(error.__cause__, torch.OutOfMemoryError)
                self._most = len(batch) // 2 if shrink else self._most
                for rgb, answer in batch:
                    if shrink:
                        waiting.put((rgb, answer))
                    else:
                        answer.set_exception(error)
            else:
                for (_, answer), nuclei in zip(batch, found, strict=True):
                    answer.set_result(nuclei)

    def _staged(self, tiles: list[Rgb]) -> torch.Tensor:
        """Gather tiles in one reused buffer, which is pinned so that CUDA can copy it directly."""
        if self._staging is None or self._staging.shape[1:] != tiles[0].shape:
            pinned = self._detector.device.where.type == "cuda"
            self._staging = torch.empty(
                (GPU_BATCH, *tiles[0].shape), dtype=torch.uint8, pin_memory=pinned
            )
        for slot, rgb in zip(self._staging, tiles, strict=False):
            slot.copy_(torch.from_numpy(rgb))
        return self._staging[: len(tiles)]


class BatchingDetector(Detector):
    """For GPUs: each has a thread, which takes tiles from the queue that they share."""

    def __init__(self, model: Model, device: Device, others: Sequence[Device] = ()) -> None:
        super().__init__(model, device)
        self._feeders = [_Feeder(d) for d in (self, *(Detector(model, other) for other in others))]
        self.waiting_threads = GPU_BATCH * len(self._feeders)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._waiting: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        threads = [
            threading.Thread(target=feeder.feed, args=[self._waiting], daemon=True)
            for feeder in self._feeders
        ]
        with super().running():
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                for _ in threads:
                    self._waiting.put(None)
                for thread in threads:
                    thread.join()

    def detect(self, rgb: Rgb, corner_px: tuple[int, int]) -> Nuclei:
        answer: Future[Nuclei] = Future()
        self._waiting.put((rgb, answer))
        return answer.result()


def make_detector(model: Model, device: Device) -> Detector:
    """One tile of the larger networks fills a GPU, so only the compact one is batched."""
    if model.card.recipe == MESMER:
        from qpcells.inference.mesmer import MesmerDetector  # it builds on this module

        return MesmerDetector(model, device)
    if device.where.type == "cpu" or model.card.recipe != "compact":
        return Detector(model, device)
    first, *others = device.each()
    return BatchingDetector(model, first, others)
