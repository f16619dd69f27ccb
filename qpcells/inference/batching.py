"""Feed GPUs with batches of tiles for the compact network."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from qpcells.core.pixels import Rgb
from qpcells.inference.detector import Detector, memory_explained
from qpcells.models.compact.decoding import decode
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.devices import Device
from qpcells.models.finding import Nuclei
from qpcells.models.store import Model

BATCH = 8

_Request = tuple[Tensor, Future[Nuclei]]
_capturing = threading.Lock()  # a process can record only one CUDA graph at a time


def _as_graph(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record a function's kernels, so that one call launches them all."""
    graph = torch.cuda.CUDAGraph()
    run()  # cuDNN must choose its kernels first
    with (
        _capturing,
        torch.cuda.graph(
            graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
        ),
    ):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class _Feeder:
    """Gives one GPU the tiles that are ready, as many at once as its memory allows."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self._most, self._pixels = detector, BATCH, torch.empty(0)
        self._forward: Callable[[], Tensor] | None = None
        where = detector.device.where
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        if self._stream:  # the weights may still be on their way
            self._stream.wait_stream(torch.cuda.current_stream(where))

    def feed(self, waiting: queue.SimpleQueue[_Request | None]) -> None:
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
                with (
                    memory_explained(self._detector.device),
                    torch.inference_mode(),
                    torch.cuda.stream(self._stream) if self._stream else nullcontext(),
                ):
                    found = self._find([rgb for rgb, _ in batch])
            except Exception as error:  # handed to the threads that wait for these tiles
                shrink = self._most > 1 and isinstance(error.__cause__, torch.OutOfMemoryError)
                self._most, self._forward = self._most // 2 if shrink else self._most, None
                for rgb, answer in batch:
                    if shrink:
                        waiting.put((rgb, answer))
                    else:
                        answer.set_exception(error)
            else:
                for (_, answer), nuclei in zip(batch, found, strict=True):
                    answer.set_result(nuclei)

    def _find(self, tiles: Sequence[Tensor]) -> list[Nuclei]:
        """A short batch runs at full size too, since a graph has one shape."""
        network, device = self._detector.network, self._detector.device
        assert isinstance(network, CompactNetwork)
        if not self._forward or self._pixels.shape[1:] != tiles[0].shape:
            shape = (self._most, *tiles[0].shape)
            self._pixels = pixels = torch.zeros(shape, dtype=torch.uint8, device=device.where)
            self._forward = lambda: network.on_tiles(pixels)
            if self._stream:
                self._forward = _as_graph(self._forward)
        for slot, rgb in zip(self._pixels, tiles, strict=False):
            slot.copy_(rgb, non_blocking=bool(self._stream))
        return decode(self._forward()[: len(tiles)], self._detector.threshold)


class BatchingDetector(Detector):
    """Each GPU has a thread, which takes tiles from the queue that they share."""

    def __init__(self, model: Model, device: Device, *others: Device) -> None:
        super().__init__(model, device)
        self._feeders = [_Feeder(d) for d in (self, *(Detector(model, other) for other in others))]
        self.waiting_threads = BATCH * len(self._feeders)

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
        tile, answer = torch.from_numpy(rgb), Future[Nuclei]()
        # Each reader pins its own tile while the GPU works, and the GPU then fetches it directly.
        self._waiting.put((tile.pin_memory() if self.device.where.type == "cuda" else tile, answer))
        return answer.result()
