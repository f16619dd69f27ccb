"""The work on one tile, which is the same in a thread here and on a cluster's worker."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qpcells.core.cells import Cells
from qpcells.core.stains import Stains
from qpcells.core.threads import under_way
from qpcells.inference.blocks import pack
from qpcells.inference.growing import Rings, grow
from qpcells.inference.looks import Read
from qpcells.inference.planning import ImagePlan
from qpcells.inference.scanning import Scanner
from qpcells.inference.signals import Channels
from qpcells.inference.tiling import GPU_TILE_PX, Tile, default_tile_px, shared_tile_px
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.slide import Slide

if TYPE_CHECKING:
    from qpcells.inference.detector import Detector
    from qpcells.models.devices import Device


class Analyst:
    """Any number of threads may use one. Its results are `pack`ed."""

    def __init__(self, plan: ImagePlan, slide: Slide, detector: Detector) -> None:
        slide.use_pixel_size(plan.pixel_size)
        self._plan, self._slide, signals = plan, slide, plan.signals
        read: Read = slide.read
        if isinstance(signals, Channels):
            nuclear = NuclearSignal(slide, signals.nuclear, brightness=plan.brightness)
            read = nuclear.shares if detector.takes_floats else nuclear.read
        if plan.translation:
            read = plan.translation.of(slide, plan.image.metadata, detector.device)
        self._stains = signals if isinstance(signals, Stains) else None
        self._scanner = Scanner(
            read,
            slide.scale(plan.model.card.pixel_size_um),
            plan.pixel_size,
            detector,
            plan.model_classes,
            self._stains if plan.expansion_um is None else None,
            slide.read if plan.translation else None,
        )

    def _finished(self, cells: Cells) -> bytes:
        call = self._plan.call
        return pack(call.apply(cells, self._stains) if call and self._stains else cells)

    def find(self, tile: Tile) -> bytes:
        cells = self._scanner.cells_in(tile)
        return self._finished(cells) if self._plan.expansion_um is None else pack(cells)

    def grow(self, own: Cells, around: Rings) -> bytes:
        plan = self._plan
        assert plan.expansion_um is not None
        return self._finished(grow(own, around, self._slide, plan.signals, plan.expansion_um))


class Job(NamedTuple):
    name: str
    step: Callable[..., bytes]
    """A method of `Analyst`."""
    arguments: tuple


class Abilities(NamedTuple):
    """What the tiling has to know of the device."""

    device: str
    on_cpu: bool
    workers: int
    largest_tile_px: int

    @classmethod
    def of(cls, detector: Detector, workers: int) -> Abilities:
        device, on_cpu = detector.device, detector.device.where.type == "cpu"
        usual_px = default_tile_px(workers) if on_cpu else GPU_TILE_PX
        tile_px = min(usual_px, detector.largest_tile_px or usual_px)
        return cls(str(device), on_cpu, workers, tile_px)

    def tile_px(self, area_px: float) -> int:
        """A GPU's graph has one shape. A CPU's cores each want a share of a small area."""
        shared = shared_tile_px(area_px, self.workers)
        return min(shared, self.largest_tile_px) if self.on_cpu else self.largest_tile_px


Results = Iterator[tuple[str, bytes]]
"""Each job's name and result, in any order."""


class Crew(NamedTuple):
    """Stands ready for one image."""

    abilities: Abilities
    start: Callable[[Iterable[Job]], AbstractContextManager[Results]]
    """Hands out the first jobs at once, and the others as results are taken."""


class Pool(Protocol):
    def crew(self, plan: ImagePlan, slide: Slide) -> AbstractContextManager[Crew]:
        """Images that share a model may have jobs under way together."""


class _Team:
    """A detector and its threads, which stay while any image has jobs.

    Each thread compiles kernels for itself, but also holds memory that the writing could use.
    """

    def __init__(self, detector: Detector, workers: int) -> None:
        self.detector, self._count = detector, workers + detector.waiting_threads
        self._running, self._images = ExitStack(), 0

    @contextmanager
    def start(self, analyst: Analyst, jobs: Iterable[Job]) -> Iterator[Results]:
        def work(job: Job) -> tuple[str, bytes]:
            return job.name, job.step(analyst, *job.arguments)

        if not self._images:
            self._running.enter_context(self.detector.running())
            self._threads = self._running.enter_context(ThreadPoolExecutor(self._count))
        self._images += 1
        try:
            with under_way(work, jobs, self._threads, 4 * self._count) as results:
                yield results
        finally:
            self._images -= 1
            if not self._images:
                self._running.close()


class Threads:
    """The pool of this machine."""

    def __init__(self, device: Device, workers: int) -> None:
        self._device, self._workers = device, workers
        self._teams: dict[Path, _Team] = {}

    def __str__(self) -> str:
        return str(self._device)

    @contextmanager
    def crew(self, plan: ImagePlan, slide: Slide) -> Iterator[Crew]:
        from qpcells.inference.detector import make_detector

        if plan.model.path not in self._teams:
            detector = make_detector(plan.model, self._device)
            self._teams[plan.model.path] = _Team(detector, self._workers)
        team = self._teams[plan.model.path]
        analyst = Analyst(plan, slide, team.detector)
        yield Crew(Abilities.of(team.detector, self._workers), partial(team.start, analyst))
