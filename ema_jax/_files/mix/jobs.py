"""Cutting a leaf into jobs, and running them within a budget of memory."""

import contextlib
import ctypes
import functools
import math
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from ema_jax._files.mix.leaves import ArrayType, Leaf
from ema_jax._files.mix.slices import Shape, fitted
from ema_jax._files.storage import bucket
from ema_jax._text import Progress

BUDGET = 192 << 20  # Bytes, beside the most `chunk_bytes` that one job has.
_WORTH_THREADS = 1 << 23  # Bytes.
PIECE = 1 << 20  # Elements. Fewer, and the threads spend their time waiting for Python's lock.
_FLOAT64_BYTES = 8
_MOST_INPUTS_AT_ONCE = 8
_COPIES_ON_ARRIVAL = 2  # What is read exists twice for a moment: as it came, and as an array.


class Cutting(NamedTuple):
    """A cell is the part of the leaf that one job reads. It is handed on in pieces.

    Attributes:
        cell: Its shape.
        piece: The shape of its pieces.
        holds_inputs: Whether the job holds every input's cell, and sums a piece at a time.
            Otherwise it sums the whole cell in one pass, and drops each input as it goes.
        inputs_at_once: How many inputs the job reads together.
        memory: The job's peak, in bytes.
        chunk_bytes: The sum, over the inputs, of the size of one stored chunk.
    """

    cell: Shape
    piece: Shape
    holds_inputs: bool
    inputs_at_once: int
    memory: int
    chunk_bytes: int


def cut(
    result: ArrayType,
    inputs: Sequence[Leaf],
    row_count: int,
    block: Shape | None,
    is_remote: bool,
    must_hold_inputs: bool = False,
) -> Cutting:
    """Cuts a leaf along the inputs' chunks, and along `block`, the shape of the output's.

    If the inputs are chunked alike, each chunk is decoded once. Otherwise a larger chunk is decoded
    again for each cell that it covers, which bounds the memory.
    """
    chunk_sizes = [math.prod(x.chunk) * x.dtype.itemsize for x in inputs if x.chunk is not None]
    largest_chunk = max(chunk_sizes, default=0)
    input_itemsize = max(leaf.dtype.itemsize for leaf in inputs)
    sum_itemsize = row_count * (_FLOAT64_BYTES + result.dtype.itemsize)

    inputs_at_once = 1
    piece_size = PIECE
    if is_remote:
        inputs_at_once = _inputs_at_once(len(inputs), largest_chunk)
        arriving = inputs_at_once * _COPIES_ON_ARRIVAL * input_itemsize
        # This job's share of the requests in flight is its share of the budget.
        job_bytes = BUDGET * inputs_at_once // bucket.IN_FLIGHT
        piece_size = min(job_bytes // (sum_itemsize + arriving), PIECE)

    cell = fitted(result.shape, piece_size, _unit(result.shape, inputs, block))
    piece = fitted(cell, piece_size, block)

    # A compressed chunk can only be decoded whole, so a cell may be much larger than a piece.
    # Choose the way that needs less memory.
    cell_bytes = math.prod(cell) * input_itemsize
    in_transit = inputs_at_once * max(cell_bytes, largest_chunk)
    bytes_if_held = len(inputs) * cell_bytes + in_transit + sum_itemsize * math.prod(piece)
    bytes_in_one_pass = inputs_at_once * cell_bytes + in_transit + sum_itemsize * math.prod(cell)
    holds_inputs = must_hold_inputs or bytes_if_held < bytes_in_one_pass
    return Cutting(
        cell,
        piece,
        holds_inputs=holds_inputs,
        inputs_at_once=inputs_at_once,
        memory=bytes_if_held if holds_inputs else bytes_in_one_pass,
        chunk_bytes=sum(chunk_sizes),
    )


def _inputs_at_once(inputs: int, chunk_bytes: int) -> int:
    fitting = BUDGET // max(_COPIES_ON_ARRIVAL * chunk_bytes, 1)
    return max(min(inputs, _MOST_INPUTS_AT_ONCE, fitting), 1)


def _unit(shape: Shape, inputs: Sequence[Leaf], block: Shape | None) -> Shape | None:
    """The smallest cell: whole blocks of the output, as large as a chunk that all inputs share."""
    chunks = [leaf.chunk for leaf in inputs if leaf.chunk is not None]
    if not chunks:
        return block
    unit = []
    for axis, size in enumerate(shape):
        # A chunk that spans the axis puts no limit on where to cut it.
        side = math.gcd(*(chunk[axis] for chunk in chunks if chunk[axis] < size)) or size
        if block is not None:
            side = math.lcm(side, block[axis])
        unit.append(max(min(side, size), 1))
    return tuple(unit)


class Job(NamedTuple):
    run: Callable[[], None]
    memory: int  # At its peak, in bytes. A job that is over the budget runs alone.
    chunk_bytes: int  # One stored chunk of each input.
    output_bytes: int


@functools.cache
def usable_cores() -> int:
    """The cores that this process may use, which under Slurm or Docker are not the machine's."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # There is no quota, or it is "max".
        quota, period = map(int, pathlib.Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def run_jobs(
    jobs: Iterable[Job], output_bytes: int, progress: Progress, *, is_remote: bool
) -> None:
    """Runs jobs on threads, as many at once as the budget has room for.

    Jobs that use a bucket mostly wait, so the budget limits their number, and not the cores.
    """
    if output_bytes < _WORTH_THREADS and not is_remote:
        for job in jobs:
            job.run()
            progress.done += job.output_bytes
        return
    threads = usable_cores() + 1
    if is_remote:
        threads = max(threads, bucket.IN_FLIGHT)
    running: dict[Future[None], Job] = {}

    def finish_some() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            future.result()
            progress.done += running.pop(future).output_bytes

    def has_room(job: Job, budget: int) -> bool:
        in_use = sum(each.memory for each in running.values())
        return len(running) < 2 * threads and in_use + job.memory <= budget

    # Once it has freed a block this large, glibc keeps smaller ones. Otherwise it would return
    # each piece's memory to the system and fault it in again, which doubles the time. See
    # M_MMAP_THRESHOLD in https://man7.org/linux/man-pages/man3/mallopt.3.html
    np.empty(30 << 20, np.uint8)
    budget = BUDGET
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            budget = max(budget, BUDGET + job.chunk_bytes)
            while running and not has_room(job, budget):
                finish_some()
            running[pool.submit(job.run)] = job
        while running:
            finish_some()


def keep_freed_memory() -> None:
    """Has glibc reuse blocks of over 32 MB too, such as Orbax's chunks, until the process ends.

    It would map each one anew, and the page faults take as long as all else. See M_MMAP_MAX,
    M_ARENA_MAX and M_TRIM_THRESHOLD in https://man7.org/linux/man-pages/man3/mallopt.3.html
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in ((-4, 0), (-8, 1), (-1, 1 << 30)):
            mallopt(option, value)
