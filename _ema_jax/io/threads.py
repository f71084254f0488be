"""How many things to do at once."""

import contextlib
import functools
import math
import os
import pathlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from _ema_jax.io import bucket

Item = TypeVar("Item")
Value = TypeVar("Value")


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


def each_of(
    function: Callable[[Item], Value], items: Iterable[Item], *, overlap: bool
) -> list[Value]:
    """`function` of each item. With `overlap`, the calls wait for their requests together."""
    items = list(items)
    if not overlap or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(bucket.IN_FLIGHT) as pool:
        return list(pool.map(function, items))
