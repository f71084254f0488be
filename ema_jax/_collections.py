"""The averages of a model's other collections, such as BatchNorm's statistics.

They are kept outside the optimizer's state, and follow the rate that it last used.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ema_jax._arguments import MAX_STEP
from ema_jax._chains import holds, is_average
from ema_jax._devices.placement import copy_like
from ema_jax._kernel import step_tree
from ema_jax._paths import Path, PyTree, name_of, unwrapped_path
from ema_jax._restart import restart_from
from ema_jax._start import is_unstarted
from ema_jax._state import ParamsEmaState
from ema_jax._trees import by_path, is_placeholder, map_leaves, unwrapped


@jax.jit
def follow(
    average: PyTree,
    first: PyTree,
    live: PyTree,
    starts: Any,
    before: jax.Array,
    after: ParamsEmaState,
) -> PyTree:
    """Updates the average of some collections, at the rate that the weights' average just used.

    Args:
        average: Their average so far.
        first: What it starts from.
        live: Their values after this step.
        starts: Whether it starts now, from `starts_now`.
        before: The count of the weights' average before its update.
        after: Its state afterwards. Only the counters are read, so leave its `ema_params` out.
    """
    average = restart_from(average, first, chosen=(), unstarted=starts)
    # MultiSteps and apply_if_finite hold the whole state still, its last rate too.
    # A counter at its maximum also stays as it is, but its average goes on.
    was_held = (after.ema_step == before) & (before < MAX_STEP)
    average, _, _ = step_tree(
        average,
        None,
        live,
        jnp.where(was_held, 0, after.ema_rate),
        before,
        may_skip=True,
        skip_nonfinite=after.ema_skipped is not None,
    )
    return average


def starts_now(opt_state: PyTree, state: ParamsEmaState) -> Any:
    """Whether this call begins the average's first update, which under MultiSteps takes several."""
    flag = is_unstarted(state)
    for node in jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState)):
        if isinstance(node, optax.MultiStepsState) and holds(node, is_average):
            flag &= unwrapped(node.mini_step) == 0
    return flag


def copy_old_values(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh` averages, with a copy of the values of `old` wherever it has the leaf."""
    values = by_path(old)
    # Restored without a target, a leaf in one of Flax's wrappers has gained the key 'value'.
    values = {unwrapped_path(path): leaf for path, leaf in values.items()} | values

    def choose(path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf) or path not in values:
            return leaf
        if jnp.shape(values[path]) != leaf.shape:
            raise ValueError(
                f"The leaf {name_of(path)!r} has shape {jnp.shape(values[path])} in the old "
                f"average and {leaf.shape} in the model. Pass an average of the same model."
            )
        return copy_like(values[path], leaf)

    return map_leaves(choose, fresh)
