"""Work in threads, which run side by side while NumPy, numba or PyTorch has let go of the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from itertools import chain, islice
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_HELPERS = 6  # more would only wait for the GIL


def usable_cores() -> int:
    """Count the cores that this process may use, which on a cluster is fewer than the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int | None = None,
    pool: ThreadPoolExecutor | None = None,
) -> Iterator[Result]:
    """Yield each job's result in order, keeping only a few jobs ahead.

    Without `workers`, jobs are taken to be short and their results large.
    """
    threads, jobs = workers or min(usable_cores(), _MOST_HELPERS), iter(jobs)
    first = list(islice(jobs, 2))
    if not workers and len(first) < 2:  # starting a thread would take longer
        yield from map(work, first)
        return
    with nullcontext(pool) if pool else ThreadPoolExecutor(threads) as running:
        ahead: deque[Future[Result]] = deque()
        try:
            for job in chain(first, jobs):
                ahead.append(running.submit(work, job))
                if len(ahead) > (4 * workers if workers else threads):
                    yield ahead[0].result()
                    ahead.popleft()
            while ahead:
                yield ahead[0].result()
                ahead.popleft()
        finally:
            wait([future for future in ahead if not future.cancel()])
