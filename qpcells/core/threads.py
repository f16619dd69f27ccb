"""Work in threads, which run side by side while NumPy, numba or PyTorch has let go of the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain, islice

_MOST_HELPERS = 6  # more would only wait for the GIL


def usable_cores() -> int:
    """Count the cores that this process may use, which on a cluster is fewer than the node has."""
    return os.process_cpu_count() or 1


@contextmanager
def under_way[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], pool: ThreadPoolExecutor, most_ahead: int
) -> Iterator[Iterator[Result]]:
    """Start the first jobs now, and give all results in order. None runs on after the block."""
    waiting, ahead = iter(jobs), deque[Future[Result]]()

    def submit(count: int) -> None:
        ahead.extend(pool.submit(work, job) for job in islice(waiting, count))

    def results() -> Iterator[Result]:
        while ahead:
            submit(1)
            yield ahead[0].result()
            ahead.popleft()

    try:
        submit(most_ahead)
        yield results()
    finally:
        wait([future for future in ahead if not future.cancel()])


def in_order[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None = None
) -> Iterator[Result]:
    """Yield each job's result in order, keeping only a few jobs ahead.

    Without `workers`, jobs are taken to be short and their results large.
    """
    threads, jobs = workers or min(usable_cores(), _MOST_HELPERS), iter(jobs)
    first = list(islice(jobs, 2))
    if not workers and len(first) < 2:  # starting a thread would take longer
        yield from map(work, first)
        return
    with (
        ThreadPoolExecutor(threads) as pool,
        under_way(work, chain(first, jobs), pool, 4 * workers if workers else threads) as results,
    ):
        yield from results
