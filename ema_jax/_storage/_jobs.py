"""Running jobs on threads, within a budget of memory."""

import collections
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

_BUDGET = 160 << 20  # Bytes, beside the most `chunks` that one job has.
_THREADS = min((os.cpu_count() or 1) + 1, 8)
_WORTH_THREADS = 1 << 22, 64  # Elements, or arrays.


class Job(NamedTuple):
    run: Callable[[], None]
    memory: int  # At its peak, in bytes. A job that is over the budget runs alone.
    chunks: int  # The bytes of one stored chunk of each input.
    elements: int


def run_jobs(jobs: Iterable[Job], sizes: list[int]) -> None:
    """Runs jobs that cover arrays of these sizes, with a progress bar on a terminal."""
    if sum(sizes) < _WORTH_THREADS[0] and len(sizes) < _WORTH_THREADS[1]:
        for job in jobs:
            job.run()
        return
    running: collections.deque[tuple[Job, Future[None]]] = collections.deque()
    bar = tqdm(None, "Reading", sum(sizes), leave=False, disable=None, unit="", unit_scale=True)

    def finish_oldest() -> None:
        job, future = running.popleft()
        future.result()
        bar.update(job.elements)

    # Once it has freed a block this large, glibc keeps smaller ones. Otherwise it would return
    # each piece's memory to the system and fault it in again, which doubles the time.
    np.empty(8 << 20, np.uint8)
    budget = _BUDGET
    with bar, ThreadPoolExecutor(_THREADS) as pool:
        for job in jobs:
            budget = max(budget, _BUDGET + job.chunks)
            while running and (
                len(running) >= 4 * _THREADS
                or job.memory + sum(each.memory for each, _ in running) > budget
            ):
                finish_oldest()
            running.append((job, pool.submit(job.run)))
        while running:
            finish_oldest()
