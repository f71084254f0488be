"""Noticing an average that was not restored with the rest of its run.

Flax's `restore_checkpoint` keeps the target's value for whatever a checkpoint lacks. So a run saved
without an average comes back with that of the initial weights.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from ema_jax._base import ARRAY_TYPES, PyTree, by_path, is_averaged, warn
from ema_jax._state import ParamsEmaState, fields, has_fields, is_average

_SAMPLED_LEAVES, _LARGEST_SAMPLED = 8, 1 << 22


def warn_if_stale(run: PyTree, state: ParamsEmaState, params: PyTree, step: Any = 0) -> None:
    """Warns if the average is much younger than the run, and too far from the weights for that.

    `run` holds the optimizer's state, and `step` is the run's own count. Under jit nothing shows.
    """
    age, rate = _value(state.ema_step), _value(state.ema_rate)
    if age is None or rate is None or np.signbit(rate):  # set_ema leaves a rate of -0.0.
        return
    # Under MultiSteps the other counts may be of mini-steps.
    steps = max(_counts(run, "gradient_step") or [_value(step) or 0, *_counts(run, "count")])
    if 2 * age >= steps:
        return
    live = by_path(params)
    pairs = [(leaf, live[path]) for path, leaf in by_path(state.ema_params).items() if path in live]
    small = [
        pair
        for pair in pairs
        if is_averaged(pair[0].dtype) and math.prod(pair[0].shape) <= _LARGEST_SAMPLED
    ]
    apart = size = 0.0
    for pair in sorted(small, key=lambda pair: math.prod(pair[0].shape))[-_SAMPLED_LEAVES:]:
        average, weights = map(_on_host, pair)
        if average is not None and weights is not None and average.shape == weights.shape:
            finite = np.isfinite(average) & np.isfinite(weights)
            average, weights = average[finite], weights[finite].astype(average.dtype)
            apart += float((abs(average.astype(complex) - weights.astype(complex)) ** 2).sum())
            size += float((abs(weights.astype(complex)) ** 2).sum())
    # One that began at the weights is at first equal to them, and then no further than they moved.
    allowed = max(0.5, 2 * age / steps) if age else 0
    if apart > allowed**2 * size:
        warn(
            f"The run is at step {steps}, but its average is at step {age} and far from the "
            "weights. If you restored a checkpoint that had no average, it still holds the initial "
            "weights. Restore into the old optimizer and call ema_jax.migrate, or restart the "
            "average with set_ema. If it is as you mean it, pass check_order=False."
        )


def _counts(tree: PyTree, field: str) -> list[int]:
    def is_counted(node: Any) -> bool:
        return is_average(node) or has_fields(node, field)

    states = (x for x in jax.tree.leaves(tree, is_leaf=is_counted) if has_fields(x, field))
    counters = jax.tree.leaves([fields(state)[field] for state in states])
    values = (_value(x) for x in counters if len(getattr(x, "shape", ())) <= 1)
    return [value for value in values if isinstance(value, int)]


def _value(counter: Any) -> Any:
    array = _on_host(counter)
    return None if array is None or not array.size else array.flat[0].item()


def _on_host(leaf: Any) -> np.ndarray | None:
    """None for what has no value yet, or would need other processes."""
    if hasattr(leaf, "read"):
        return leaf.read()
    if isinstance(leaf, Tracer) or not isinstance(leaf, ARRAY_TYPES):
        return None
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return None
    return np.array(leaf)
