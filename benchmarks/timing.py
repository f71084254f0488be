"""Timing contenders in turn, so that a noisy machine slows all of them alike."""

import dataclasses
import importlib.metadata
import os
import pathlib
import platform
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

CALLS = 8  # In a row, so that a stride of 8 does its share of the work.


@dataclasses.dataclass
class Contender:
    run: Callable[[], Any]  # Makes CALLS updates, and waits for them.
    peak_bytes: float
    compile_seconds: float | None = None


def compiled(function: Callable[..., Any], holder: list[Any], *arguments: Any) -> Contender:
    """Times `holder[0] = function(holder[0], *arguments)`, jitted and donating.

    Contenders that share a holder work in the same buffers, so page placement favours none.
    """
    start = time.perf_counter()
    executable = jax.jit(function, donate_argnums=0).lower(holder[0], *arguments).compile()
    seconds, memory = time.perf_counter() - start, executable.memory_analysis()

    def run() -> None:
        for _ in range(CALLS):
            holder[0] = executable(holder[0], *arguments)
        jax.block_until_ready(holder[0])

    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Contender(run, peak - memory.alias_size_in_bytes, seconds)


def in_turn(contenders: dict[str, Contender], budget: float) -> dict[str, np.ndarray]:
    """Seconds a call, in each of as many rounds as fit in `budget` seconds, from 3 to 51.

    The order is shuffled, and a first round is dropped.
    """
    rng, seconds = np.random.default_rng(0), {name: [] for name in contenders}
    end = time.perf_counter() + budget
    for done in range(52):
        if done > 3 and time.perf_counter() > end:
            break
        for name in rng.permutation(list(contenders)):
            start = time.perf_counter()
            contenders[name].run()
            seconds[name].append((time.perf_counter() - start) / CALLS)
    return {name: np.array(times[1:]) for name, times in seconds.items()}


def ratio(times: np.ndarray, baseline: np.ndarray) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    return "{:.3f} ({:.2f} to {:.2f})".format(*np.percentile(times / baseline, [50, 25, 75]))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_machine() -> None:
    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    names = [name for name in ("jax", "flax", "optax", "torch", "timm") if name in installed]
    print(f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores;", end=" ")
    print(
        f"JAX device: {jax.devices()[0].device_kind}; Python {platform.python_version()},", end=" "
    )
    print(", ".join(f"{name} {installed[name]}" for name in names), end="\n\n")
