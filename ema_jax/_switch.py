"""An average that the weights are set to, now and then."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ema_jax._arguments import integer
from ema_jax._devices.branching import any_in_batch
from ema_jax._devices.placement import placed_like
from ema_jax._dtypes import is_averaged
from ema_jax._ema import Averaging, ema, make_averaging
from ema_jax._paths import Path, PyTree
from ema_jax._state import SwitchEmaState
from ema_jax._trees import is_placeholder, map_leaves, pair_up
from ema_jax.schedules._schedule import Decay


def switch_ema(period: int, decay: Decay = 0.999, **options: Any) -> Averaging:
    """`ema`, but every `period` steps the weights become the average. This changes training.

    The switch is made through the updates, so the weights land within one rounding of the average.

    Args:
        period: The steps between switches. A switch follows that step's update of the average.
        decay: As for `ema`.
        **options: The other arguments of `ema`.
    """
    period = integer("period", period, 1)
    inner: Any = ema(decay, **options)
    schedule = inner.schedule
    # An average beside its weights is best read on every step, in the optimizer's own kernel: a
    # branch would need the updates written out. One that must be fetched is worth the branch.
    must_be_fetched = options.get("offload") or options.get("sharding")
    if not must_be_fetched:
        options = options | {"start_step": 0, "every": 1}  # The schedule already has both.
        inner = ema(dataclasses.replace(schedule, _skips=False), **options)

    def init(params: PyTree) -> SwitchEmaState:
        return SwitchEmaState(inner.init(params))

    def update(
        updates: PyTree, state: SwitchEmaState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SwitchEmaState]:
        _, new = inner.update(updates, getattr(state, "ema_switch", state), params)
        is_due = new.ema_step % period == 0

        def switched() -> PyTree:
            return _switch_updates(new.ema_params, params, is_due, updates)

        if must_be_fetched:
            new_updates = jax.lax.cond(any_in_batch(is_due), switched, lambda: updates)
        else:
            new_updates = switched()
        return new_updates, SwitchEmaState(new)

    return make_averaging(init, update, schedule)


def _switch_updates(average: PyTree, params: PyTree, is_due: jax.Array, updates: PyTree) -> PyTree:
    """The updates that take `params` to `average` if the switch is due, and else `updates`."""
    pairs = pair_up(average, params)

    def choose(path: Path, update: Any) -> Any:
        if is_placeholder(update) or path not in pairs or not is_averaged(update.dtype):
            return update
        averaged, weights = pairs[path]
        jump = placed_like(averaged, weights) - weights
        return jnp.where(is_due, placed_like(jump, update), update)

    return map_leaves(choose, updates)
