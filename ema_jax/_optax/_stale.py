"""Noticing an average that still holds the initial weights, when the run has moved on to others.

A fine-tune may build its optimizer on random weights, and load the real ones afterwards.

Or the average was not restored with its run. Flax's `restore_checkpoint` keeps the target's value
for whatever a checkpoint lacks. See its `orbax_transforms` in
https://github.com/google/flax/blob/main/flax/training/checkpoints.py.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from _ema_jax.chains import (
    ROUNDING,
    allowed_distance,
    fields,
    has_fields,
    is_average,
    stale_warning,
)
from _ema_jax.paths import PyTree
from _ema_jax.text import warn
from ema_jax._base._arguments import ARRAY_TYPES
from ema_jax._base._arrays import has_shards_elsewhere, is_averaged
from ema_jax._base._paths import by_path
from ema_jax._state import ParamsEmaState

# The rate of an average that was given its values on purpose, until its next update. It equals 0,
# and its sign turns this check off. Checkpoints store it.
RATE_WHEN_SET = -0.0

# The distance is estimated from a few of the largest leaves that are quick to fetch.
_SAMPLED_LEAVES = 8
_LARGEST_SAMPLED = 2**22  # Elements.


def warn_if_stale(run: PyTree, state: ParamsEmaState, params: PyTree, step: Any = 0) -> None:
    """Warns if the average is too far from the weights for its age.

    `run` holds the optimizer's state, and `step` is the run's own count. Under jit nothing shows.
    """
    age = _age_to_check(state)
    if age is None:
        return
    run_steps = _optimizer_steps(run, step)
    if run_steps == 0:
        if age == 0:
            _warn_if_weights_were_replaced(state, params)
    elif (allowed := allowed_distance(age, run_steps)) is not None:
        squared_gap, squared_norm = _sampled_distance(state.ema_params, params)
        if squared_gap > allowed**2 * squared_norm:
            warn(stale_warning(age, run_steps))


def warn_if_step_kept_stale(
    run: PyTree, before: ParamsEmaState, after: ParamsEmaState, params: PyTree, step: Any
) -> None:
    """`warn_if_stale`, for a step that took the average from `before` to `after`.

    `run`, `params` and `step` are as they were before the step.
    """
    # A rate of 1 overwrites the average, as with start_step=1. Under optax.MultiSteps, the update
    # that may overwrite it can be still to come.
    is_first_step = _age_to_check(before) == 0 and _optimizer_steps(run, step) == 0
    if is_first_step and (_read_counter(after.ema_step) == 0 or _read_counter(after.ema_rate) == 1):
        return
    warn_if_stale(run, before, params, step)


def _age_to_check(state: ParamsEmaState) -> int | None:
    """The average's count of steps. None if that cannot be read, or it was set on purpose."""
    rate = _read_counter(state.ema_rate)
    if rate is None or np.signbit(rate):  # See RATE_WHEN_SET.
        return None
    return _read_counter(state.ema_step)


def _warn_if_weights_were_replaced(state: ParamsEmaState, params: PyTree) -> None:
    squared_gap, squared_norm = _sampled_distance(state.ema_params, params)
    if squared_gap > ROUNDING**2 * squared_norm:
        warn(
            "The average has taken no step, but differs from the weights. If you loaded them after "
            "making the optimizer's state, the average still holds the initial weights. Restart it "
            "after loading, with ema_jax.set_ema(opt_state, params, step=0), TrainState.set_ema or "
            "ema_jax.nnx.restart(model, optimizer, step=0). Or pass start_step=1 to ema, and read "
            "the average only after the first step. If it is as you mean it, pass "
            "check_order=False."
        )


def _optimizer_steps(run: PyTree, step: Any) -> int:
    """The steps that the run has taken, by the highest of its counters."""
    # Under optax.MultiSteps, `step` and any count outside the wrapper count mini-steps.
    if gradient_steps := _read_counts(run, "gradient_step"):
        return max(gradient_steps)
    return max([_read_counter(step) or 0, *_read_counts(run, "count")])


def _sampled_distance(average: PyTree, params: PyTree) -> tuple[float, float]:
    """The squared norms of `average - params` and of `params`, over some leaves' finite values."""
    live = by_path(params)
    candidates = [
        (leaf, live[path])
        for path, leaf in by_path(average).items()
        if path in live and is_averaged(leaf.dtype) and math.prod(leaf.shape) <= _LARGEST_SAMPLED
    ]
    candidates.sort(key=lambda pair: math.prod(pair[0].shape))
    squared_gap = 0.0
    squared_norm = 0.0
    for pair in candidates[-_SAMPLED_LEAVES:]:
        averaged, weights = map(_read_leaf, pair)
        if averaged is None or weights is None or averaged.shape != weights.shape:
            continue
        finite = np.isfinite(averaged) & np.isfinite(weights)
        # Rounded as the average is, then widened to a type that holds real and complex leaves.
        weights = weights[finite].astype(averaged.dtype).astype(complex)
        averaged = averaged[finite].astype(complex)
        squared_gap += float((abs(averaged - weights) ** 2).sum())
        squared_norm += float((abs(weights) ** 2).sum())
    return squared_gap, squared_norm


def _read_counts(tree: PyTree, field: str) -> list[int]:
    """The integer counters of this name, in any state of the tree other than an average."""

    def stops_search(node: Any) -> bool:
        return is_average(node) or has_fields(node, field)

    nodes = jax.tree.leaves(tree, is_leaf=stops_search)
    counters = [fields(node)[field] for node in nodes if has_fields(node, field)]
    counts = []
    for counter in jax.tree.leaves(counters):
        # A counter is a scalar, or a vector if pmap replicated it.
        if len(getattr(counter, "shape", ())) <= 1:
            count = _read_counter(counter)
            if isinstance(count, int):
                counts.append(count)
    return counts


def _read_counter(counter: Any) -> Any:
    """A counter as a Python number, or None if it cannot be read."""
    array = _read_leaf(counter)
    if array is None or not array.size:
        return None
    return array.flat[0].item()


def _read_leaf(leaf: Any) -> np.ndarray | None:
    """The leaf in NumPy. None if it has no value yet, or reading it would need other processes."""
    if isinstance(leaf, Tracer) or not isinstance(leaf, ARRAY_TYPES) or has_shards_elsewhere(leaf):
        return None
    return np.array(leaf)
