"""Hand tiles to the workers of a Dask cluster. They read the slides; only this process writes."""

import logging
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpcells import __version__
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists
from qpcells.core.memory import reuse_freed_memory
from qpcells.core.threads import usable_cores
from qpcells.inference.analyst import Abilities, Analyst, Crew, Job, Results
from qpcells.inference.planning import ImagePlan
from qpcells.models.store import open_model
from qpcells.slides.opening import open_slide
from qpcells.slides.slide import Slide

if TYPE_CHECKING:
    from qpcells.inference.detector import Detector

SLURM = "slurm"
_IN_FLIGHT = 256
_CONNECT_S = 15
_PAGES = "127.0.0.1:0"
_opening = threading.Lock()
log = logging.getLogger("qpcells")


@dataclass(frozen=True)
class _Order:
    """What a worker needs to open an image for itself."""

    version: str
    run: str
    """Keeps a worker from using a model or slide that an earlier run opened."""
    device: tuple[str, str]
    plan: ImagePlan
    slide: Path


@lru_cache(2)
def _detector(run: str, model: str, device: tuple[str, str]) -> tuple[Detector, ExitStack]:
    from qpcells.inference.detector import make_detector
    from qpcells.models.devices import choose_device

    detector, stack, owner = (
        make_detector(open_model(model), choose_device(*device)),
        ExitStack(),
        ExitStack(),
    )
    stack.enter_context(detector.running())
    weakref.finalize(owner, stack.close)
    return detector, owner


@lru_cache(2)
def _analyst(pickled: bytes) -> tuple[Analyst, Abilities, object]:
    """What leaves these caches is closed once the last task that uses it is done."""
    order: _Order = pickle.loads(pickled)  # noqa: S301 - Dask's workers run their client's code
    if order.version != __version__:
        raise QpcellsError(
            f"A worker has qpcells {__version__}, not {order.version}. Use one environment for all."
        )
    detector, owner = _detector(order.run, str(order.plan.model.path), order.device)
    slide = open_slide(order.plan.image, lambda _: order.slide)
    analyst = Analyst(order.plan, slide, detector)
    weakref.finalize(analyst, slide.close)
    return analyst, Abilities.of(detector, usable_cores()), owner


def _on_worker(pickled: bytes, job: Job | None) -> Any:
    import torch

    with _opening:
        analyst, abilities, _owner = _analyst(pickled)
    torch.set_num_threads(1)  # it is set for each thread, and Dask's are older than the detector
    return job.step(analyst, *job.arguments) if job else abilities


class Cluster:
    """The pool of a scheduler that is running, or of one that we start and Slurm gives workers."""

    def __init__(self, address: str, jobs: int, device: str, precision: str) -> None:
        try:
            import dask_jobqueue  # noqa: F401
        except ImportError:
            raise QpcellsError(
                '--cluster needs Dask. Install it with: pip install "qpcells[cluster]"'
            ) from None
        if not 1 <= jobs <= 1000:
            raise QpcellsError(f"--jobs {jobs} is not between 1 and 1000. Give one for each GPU.")
        self._address, self._jobs, self._device = address.strip(), jobs, (device, precision)
        self._run, self._resources = uuid.uuid4().hex, ExitStack()
        self._client: Any = None
        self._abilities: dict[Path, Abilities] = {}
        reuse_freed_memory()  # every worker waits for the merging and writing here

    def __str__(self) -> str:
        return f"the workers of {self._address}"

    def close(self) -> None:
        self._resources.close()

    def _start_slurm(self) -> Any:
        import dask
        from dask_jobqueue import SLURMCluster

        scheduler, worker = (
            dask.config.get(f"jobqueue.slurm.{name}", None)
            for name in ("scheduler-options", "worker-extra-args")
        )
        # Other nodes need an open port, so only holders of this run's keys get in. Dask's status
        # pages have no TLS, and stay on loopback.
        cluster = self._resources.enter_context(
            SLURMCluster(
                processes=1,
                security=True,
                scheduler_options={
                    "dashboard": False,
                    "dashboard_address": _PAGES,
                    **(scheduler or {}),
                },
                worker_extra_args=[
                    "--no-dashboard",
                    f"--dashboard-address {_PAGES}",
                    *(worker or ()),
                ],
            )
        )
        cluster.scale(jobs=self._jobs)
        return cluster

    def connect(self) -> None:
        import distributed

        slurm = self._address.lower() == SLURM
        try:
            target = self._start_slurm() if slurm else self._address
            self._client = self._resources.enter_context(
                distributed.Client(target, timeout=_CONNECT_S, set_as_default=False)
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            remedy = (
                "Check sbatch, and jobqueue.slurm in ~/.config/dask/jobqueue.yaml."
                if slurm
                else "Check the address, and that its scheduler is running."
            )
            raise QpcellsError(
                f"Cannot use the cluster {self._address}: {str(error).strip().rstrip('.')}. "
                f"{remedy}"
            ) from error
        if not self._client.nthreads():
            log.warning("The cluster has no worker yet, so the run waits for one.")

    def _result(self, future: Any) -> Any:
        import distributed

        try:
            return future.result()
        except distributed.KilledWorker as error:
            raise QpcellsError(
                "Several workers died on one tile. Give them more memory, or pass a smaller "
                "--tile-size, and run this again to go on."
            ) from error
        except (CancelledError, distributed.CancelledError, OSError, ImportError) as error:
            raise QpcellsError(
                f"The cluster failed: {error or 'its scheduler is gone'}. Check it, and run this "
                "again to go on."
            ) from error

    @contextmanager
    def crew(self, plan: ImagePlan, slide: Slide) -> Iterator[Crew]:
        import distributed

        model = plan.model
        if exists(model.path):  # workers may have another working folder
            model = replace(model, path=model.path.absolute())
        light = replace(plan, model=model, areas={}, tissue=None)
        order = pickle.dumps(
            _Order(__version__, self._run, self._device, light, Path(slide.source).absolute())
        )

        def submit(job: Job | None) -> Any:
            try:
                return self._client.submit(_on_worker, order, job, pure=False)
            except distributed.client.ClosedClientError as error:
                raise QpcellsError(
                    "The cluster's scheduler is gone. Start it, and run this again to go on."
                ) from error

        @contextmanager
        def start(jobs: Iterable[Job]) -> Iterator[Results]:
            waiting, names = iter(jobs), {}
            finished = distributed.as_completed(loop=self._client.loop)

            def send(count: int) -> None:
                for job in islice(waiting, count):
                    names[future := submit(job)] = job.name
                    finished.add(future)

            def results() -> Results:
                for future in finished:
                    yield names.pop(future), self._result(future)
                    send(1)

            try:
                send(_IN_FLIGHT)
                yield results()
            finally:
                for future in names:
                    future.release()

        # Asking anew for each image would queue behind the tiles of those before it.
        if model.path not in self._abilities:
            self._abilities[model.path] = self._result(submit(None))
        yield Crew(self._abilities[model.path], start)
