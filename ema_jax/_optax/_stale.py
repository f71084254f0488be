"""Noticing an average that still holds the initial weights, when the run has moved on to others.

A fine-tune may build its optimizer on random weights, and load the real ones afterwards.

Or the average was not restored with its run. Flax's `restore_checkpoint` keeps the target's value
for whatever a checkpoint lacks. See its `orbax_transforms` in
https://github.com/google/flax/blob/main/flax/training/checkpoints.py.
"""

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
from _ema_jax.dtypes import dtype_of
from _ema_jax.mix.leaves import Indexed, Leaf, relative_distance
from _ema_jax.mix.slices import Slice, index_of
from _ema_jax.paths import PyTree
from _ema_jax.text import warn
from ema_jax._base._arguments import ARRAY_TYPES
from ema_jax._base._arrays import has_shards_elsewhere, is_averaged
from ema_jax._base._paths import by_path
from ema_jax._state import ParamsEmaState

# The rate of an average that was given its values on purpose, until its next update. It equals 0,
# and its sign turns this check off. Checkpoints store it.
RATE_WHEN_SET = -0.0


def warn_if_stale(run: PyTree, state: ParamsEmaState, params: PyTree, step: Any = 0) -> None:
    """Warns if the average is too far from the weights for its age.

    `run` holds the optimizer's state, and `step` is the run's own count. Under jit nothing shows.
    """
    age = _age_to_check(state)
    if age is None:
        return
    run_steps = _optimizer_steps(run, step)
    allowed = allowed_distance(age, run_steps)
    if allowed is not None and _distance(state.ema_params, params) > allowed:
        warn(stale_warning(age, run_steps))
    elif age == run_steps == 0 and _distance(state.ema_params, params) > ROUNDING:
        warn(
            "The average has taken no step, but differs from the weights. If you loaded them after "
            "making the optimizer's state, the average still holds the initial weights. Restart it "
            "after loading, with ema_jax.set_ema(opt_state, params, step=0), TrainState.set_ema or "
            "ema_jax.nnx.restart(model, optimizer, step=0). Or pass start_step=1 to ema, and read "
            "the average only after the first step. If it is as you mean it, pass "
            "check_order=False."
        )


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


def _optimizer_steps(run: PyTree, step: Any) -> int:
    """The steps that the run has taken, by the highest of its counters."""
    # Under optax.MultiSteps, `step` and any count outside the wrapper count mini-steps.
    if gradient_steps := _read_counts(run, "gradient_step"):
        return max(gradient_steps)
    return max([_read_counter(step) or 0, *_read_counts(run, "count")])


def _distance(average: PyTree, params: PyTree) -> float:
    """`relative_distance`, which fetches only the leaves that it samples."""

    def as_leaf(array: Any, dtype: Any) -> Leaf:
        def read(part: Slice) -> np.ndarray:  # The weights are rounded as their average is.
            return np.array(array)[index_of(part)].astype(dtype)

        return Indexed(np.shape(array), dtype_of(dtype), read)

    live = by_path(params)
    pairs = []
    for path, leaf in by_path(average).items():
        weights: Any = live.get(path)
        is_readable = _is_readable(leaf) and _is_readable(weights)
        if is_readable and is_averaged(leaf.dtype) and leaf.shape == np.shape(weights):
            pairs.append((as_leaf(leaf, leaf.dtype), as_leaf(weights, leaf.dtype)))
    return relative_distance(pairs)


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
    if not _is_readable(counter) or not np.size(counter):
        return None
    return np.array(counter).flat[0].item()


def _is_readable(leaf: Any) -> bool:
    """False if it has no value yet, or reading it would need other processes."""
    is_array = isinstance(leaf, ARRAY_TYPES) and not isinstance(leaf, Tracer)
    return is_array and not has_shards_elsewhere(leaf)
