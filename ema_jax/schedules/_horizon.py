"""How much each past step counts in an average. Host-side, in float64.

Call the initial weights step 0, and the weights after `i` updates step `i`. After `n` updates an
average gives steps 0 to `i` a total weight of `decay(i) * ... * decay(n - 1)`: its running sum.
"""

import math
from typing import NamedTuple

import numpy as np

from ema_jax._arguments import integer
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._schedule import Decay, Schedule, float64_rates

MAX_STEPS = 100_000_000
CHUNK = 1 << 15  # Steps at a time: bounds the memory, and stays in the cache.


class Horizon(NamedTuple):
    """How far back an average looks.

    Attributes:
        half_life: The fewest latest steps that hold half of the average. Infinite where the
            initial weights hold more than half.
        mean_lag: The mean age of what it holds, in steps. The latest weights have age 0.
        initial_share: The share of the initial weights that is still in it.
    """

    half_life: float
    mean_lag: float
    initial_share: float


def run_length(name: str, steps: int) -> int:
    """A number of steps that the host can go through one by one."""
    if integer(name, steps, 0) > MAX_STEPS:
        raise ValueError(f"`{name}` is {steps:,}, past the limit of {MAX_STEPS:,} steps.")
    return int(steps)


def running_sum(schedule: Schedule, start: int, stop: int) -> np.ndarray:
    """The running sum at steps `start` to `stop - 1`, of the average after `stop` updates."""
    return np.cumprod(1 - float64_rates(schedule, start, stop)[::-1])[::-1]


def horizon(decay: Decay, steps: int) -> Horizon:
    """The horizon after `steps` steps. `decay` is a schedule, or a number as `ema` takes it.

    Examples:
        >>> from ema_jax.schedules import constant
        >>> print(f"{horizon(constant(0.99999), 25_000).initial_share:.1%}")
        77.9%
    """
    schedule = resolve(decay)
    steps = run_length("steps", steps)
    older_share = 1.0  # The share of the steps that the loop, which goes backwards, has yet to see.
    mean_lag = 0.0
    steps_above_half = 0
    for stop in range(steps, 0, -CHUNK):
        sums = older_share * running_sum(schedule, max(stop - CHUNK, 0), stop)
        older_share = float(sums[0])
        mean_lag += float(sums.sum())
        steps_above_half += int((sums > 0.5 + 1e-9).sum())  # The margin keeps an exact half exact.
    half_life = steps_above_half + 1 if steps_above_half < steps else math.inf
    return Horizon(half_life, mean_lag, older_share)


def step_weights(decay: Decay, steps: int) -> np.ndarray:
    """The weight of each step after `steps` steps: `steps + 1` numbers that sum to 1.

    The first is that of the initial weights.

    Examples:
        >>> from ema_jax.schedules import constant
        >>> step_weights(constant(0.5), 3)
        array([0.125, 0.125, 0.25 , 0.5  ])
    """
    rates = float64_rates(resolve(decay), 0, run_length("steps", steps))
    share_on_entry = np.append(1.0, rates)
    decay_since = np.cumprod(np.append(1.0, 1 - rates[::-1]))[::-1]
    return share_on_entry * decay_since
