"""Averages of a model's other variables, such as BatchNorm's, which follow the weights' rate."""

from typing import Any

import jax
import jax.numpy as jnp

from _ema_jax.paths import Path, PyTree, name_of, unwrapped_path
from ema_jax._base import MAX_STEP, by_path, fresh_copy, is_placeholder, map_leaves, placed_like
from ema_jax._core import step_tree
from ema_jax._state import ParamsEmaState


@jax.jit
def follow(average: PyTree, live: PyTree, step_before: jax.Array, after: ParamsEmaState) -> PyTree:
    """Advances `average` as the weights' average just advanced."""
    # MultiSteps and apply_if_finite hold the whole state still, its last rate too.
    # A counter at its maximum also stays as it is, but its average goes on.
    was_held = (after.ema_step == step_before) & (step_before < MAX_STEP)
    average, _, _ = step_tree(
        average,
        None,
        live,
        jnp.where(was_held, 0, after.ema_rate),
        step_before,
        may_skip=True,
        skip_nonfinite=after.ema_skipped is not None,
    )
    return average


def continued(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh` averages, with a copy of the values of `old` wherever it has the leaf."""
    values = by_path(old)
    values = {unwrapped_path(path): leaf for path, leaf in values.items()} | values

    def choose(path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf) or path not in values:
            return leaf
        if jnp.shape(values[path]) != leaf.shape:
            raise ValueError(
                f"The leaf {name_of(path)!r} has shape {jnp.shape(values[path])} in the old "
                f"average and {leaf.shape} in the model. Pass an average of the same model."
            )
        return placed_like(fresh_copy(values[path]), leaf)

    return map_leaves(choose, fresh)
