"""The mix of snapshots that is closest to a target average. NumPy float64, with no I/O.

An average's *running sum* `R(i)` is the total weight that it gives to steps 0 to `i`. With `w(i)`
the weights after step `i`,

    average = w(n) - sum over i < n of R(i) * (w(i + 1) - w(i)).

If training is a random walk, those differences are independent. A mix of snapshots whose
coefficients sum to 1 then misses the target by the norm of the difference between their running
sums. The fit minimises that norm.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ema_jax._text import warn
from ema_jax.schedules import Schedule, horizon
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._horizon import CHUNK, run_length, running_sum
from ema_jax.schedules._schedule import Decay

MAX_SNAPSHOTS = 2048
MAX_SCHEDULES = 16
REACH = 0.1  # The error above which a target is out of reach.
FLOAT32_NOISE = 1e-6  # A tracked average's rounding error, relative to the distance trained.

Snapshot = tuple[Schedule, int]  # An average: its schedule, and the steps done.


class Fit(NamedTuple):
    """What `fit` returns.

    Attributes:
        coefficients: One for each snapshot. They sum to 1, and may be negative.
        error: The norm of the running sums' residual over that of the target's running sum. For
            a random walk, that is the expected `|rebuilt - true| / |true - last raw weights|`.
    """

    coefficients: np.ndarray
    error: float


def fit(snapshots: Iterable[tuple[Decay, int]], target: Decay, step: int) -> Fit:
    """How to mix snapshots into the average that `target` would hold after `step` steps.

    Warns if the error is above 0.1. Takes up to 100 million steps, and 2,048 snapshots of up to
    16 schedules.

    Args:
        snapshots: `(schedule, steps done)` for each. Raw weights are `constant(0)`.
        target: A schedule, or a number as `ema` takes it.
        step: The steps done.

    Examples:
        >>> from ema_jax.schedules import constant, uniform
        >>> fit([(constant(0), 1), (constant(0), 2)], uniform(), 2).coefficients.round(6)
        array([0.5, 0.5])
    """
    known = [(resolve(schedule), run_length("steps done", done)) for schedule, done in snapshots]
    wanted = (resolve(target), run_length("step", step))
    result = solve(known, wanted)
    if result.error > REACH:
        warn(out_of_reach(known, wanted, result.error))
    return result


def solve(snapshots: list[Snapshot], target: Snapshot, noise: float = FLOAT32_NOISE) -> Fit:
    """`fit`, with no warning, for snapshots whose relative rounding error is `noise`."""
    _check_limits(snapshots)
    sums = _compressed_sums([*snapshots, target])
    target_norm = float(np.linalg.norm(sums[:, -1]))
    misses = sums[:, :-1] - sums[:, -1:]  # A column for each snapshot.

    distances = np.linalg.norm(misses, axis=0)
    if distances.min() <= 1e-12 * target_norm:  # The target is one of the snapshots.
        coefficients = np.zeros(len(snapshots))
        coefficients[distances.argmin()] = 1
        return Fit(coefficients, 0.0)

    # Each snapshot's rounding counts as a miss of its own. Without that, two nearly equal
    # snapshots would get huge coefficients of opposite signs.
    longest = max(done for _, done in (*snapshots, target))
    coefficients = _shortest_mix(misses, ridge=noise * math.sqrt(longest))
    if target_norm == 0:  # The target is the last raw weights, and no snapshot holds them.
        return Fit(coefficients, math.inf)
    residual = float(np.linalg.norm(misses @ coefficients))
    return Fit(coefficients, residual / target_norm)


def _check_limits(snapshots: list[Snapshot]) -> None:
    if not snapshots:
        raise ValueError("A fit needs at least one snapshot, but got none.")
    schedules = {schedule for schedule, _ in snapshots}
    if len(snapshots) > MAX_SNAPSHOTS or len(schedules) > MAX_SCHEDULES:
        raise ValueError(
            f"A fit takes up to {MAX_SNAPSHOTS:,} snapshots of up to {MAX_SCHEDULES} schedules, "
            f"but got {len(snapshots):,} snapshots of {len(schedules)}. Leave some of them out."
        )


def _shortest_mix(columns: np.ndarray, ridge: float) -> np.ndarray:
    """The `c` with a sum of 1 that minimises `|columns @ c|^2 + |ridge * c|^2`.

    That is `|R @ c|^2`, for the `R` of a QR decomposition. By Lagrange's condition, `c` is then a
    multiple of the solution of `R.T @ R @ c = 1`.
    """
    count = columns.shape[1]
    triangle = _qr_triangle(columns, ridge * np.eye(count))
    halfway = np.linalg.solve(triangle.T, np.ones(count))
    coefficients = np.linalg.solve(triangle, halfway)
    return coefficients / coefficients.sum()


def _compressed_sums(averages: list[Snapshot]) -> np.ndarray:
    """A short matrix whose columns have the inner products of the averages' running sums.

    The running sums themselves would take a row for each step. But in a gap between two snapshot
    steps, each is a multiple of one of a few basis columns: its schedule's running sum, or 1 if
    the average was saved before the gap. So a QR triangle of the basis stands for the whole gap.
    """
    schedules = list(dict.fromkeys(schedule for schedule, _ in averages))
    schedule_column = np.array([schedules.index(schedule) for schedule, _ in averages])
    ones_column = len(schedules)
    done = np.array([steps for _, steps in averages])
    boundaries = sorted({0, *done.tolist()}, reverse=True)

    # Going back in time, `scale` is each average's running sum at the end of the gap.
    scale = np.ones(len(averages))
    blocks = [np.zeros((1, len(averages)))]  # At step 0 there is no gap, so begin with a row.
    for stop, start in itertools.pairwise(boundaries):
        triangle, decay_over_gap = _gap_basis(schedules, start, stop)
        column = np.where(done >= stop, schedule_column, ones_column)
        blocks.append(triangle[:, column] * scale)
        scale *= decay_over_gap[column]
    return np.vstack(blocks)


def _gap_basis(schedules: list[Schedule], start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """The basis of steps `start` to `stop - 1`: each schedule's running sum, and then ones.

    Returns:
        The basis's QR triangle, and its first row, which is the product of the gap's decays.
    """
    width = len(schedules) + 1
    triangle = np.zeros((0, width))
    decay_so_far = np.ones(width)
    for end in range(stop, start, -CHUNK):
        begin = max(end - CHUNK, start)
        sums = [running_sum(schedule, begin, end) for schedule in schedules]
        basis = np.column_stack([*sums, np.ones(end - begin)]) * decay_so_far
        triangle = _qr_triangle(triangle, basis)
        decay_so_far = basis[0]
    return triangle, decay_so_far


def _qr_triangle(*blocks: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition of the blocks, stacked one above the other."""
    matrix = np.vstack(blocks)
    matrix[abs(matrix) < 1e-100] = 0  # Their products would be subnormal, which is very slow.
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def out_of_reach(
    snapshots: list[Snapshot], target: Snapshot, error: float, advice: str | None = None
) -> str:
    """What to say of a target whose error is too large."""
    advice = advice or _advice(snapshots, target)
    return f"{target[0]} is out of the snapshots' reach, with an error of {error:.2g}. {advice}."


def walk_distance(first: Snapshot, second: Snapshot) -> float:
    """The expected distance between two averages, for a random walk whose steps have length 1."""
    sums = _compressed_sums([first, second])
    return float(np.linalg.norm(sums[:, 0] - sums[:, 1]))


def _advice(snapshots: list[Snapshot], target: Snapshot) -> str:
    """What would bring the target within reach."""
    schedule, step = target
    wanted = horizon(schedule, step)
    saved_steps = sorted({done for _, done in snapshots})
    if wanted.initial_share > REACH / 2 and saved_steps[0] > 0:
        return f"It is {wanted.initial_share:.0%} initial weights: save a snapshot at step 0"
    if step not in saved_steps:
        return f"Save a snapshot at step {step:,}"

    shortest_lag = min(horizon(each, done).mean_lag for each, done in snapshots if done == step)
    if wanted.mean_lag < shortest_lag:
        return (
            f"Its mean lag is {wanted.mean_lag:,.0f} steps, and the shortest tracked is "
            f"{shortest_lag:,.0f}: track a shorter average too, or save snapshots more often"
        )
    longest_gap = max(np.diff([0, *saved_steps]))
    return f"Save snapshots more often than every {longest_gap:,} steps, or track a similar average"
