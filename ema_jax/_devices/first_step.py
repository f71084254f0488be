"""Reading the old weights on a run's first step, at no cost to the other steps.

XLA orders operations only by their data. It cannot tell that a branch has read the old weights
before they are overwritten, and so would copy them on every step. So the branch returns a flag, and
the updates are *held*: they keep their values, but depend on that flag.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer

from ema_jax._devices.branching import Work, any_in_batch, run_if
from ema_jax._dtypes import is_averaged
from ema_jax._paths import PyTree

FIRST_STEP = "ema_first_step"  # Names that branch in a profile.

# Only the first of several averages holds the updates. A second hold would make the first average's
# new weights another expression than the caller's, which is twice as slow on a CPU. A chain passes
# nothing but the updates on, so they are known by their identity. This changes no value.
_held: weakref.WeakValueDictionary[int, Tracer] = weakref.WeakValueDictionary()


def run_once(
    flag: jax.Array, work: Work, state: PyTree, inputs: PyTree
) -> tuple[PyTree, jax.Array]:
    """`run_if`. It also returns True, which is known only once the branch has ended."""

    def work_and_report(carry: PyTree, given: PyTree) -> PyTree:
        state, has_ended = carry
        return work(state, given), has_ended | True

    with jax.named_scope(FIRST_STEP):
        return run_if(flag, work_and_report, (state, ~flag), inputs)


def held(updates: PyTree, has_ended: jax.Array) -> PyTree:
    """`updates`, which depend on a flag from `run_once` if they are traced."""
    traced = [leaf for leaf in jax.tree.leaves(updates) if isinstance(leaf, Tracer)]
    if not traced or any(id(leaf) in _held for leaf in traced):
        return updates
    has_ended = any_in_batch(has_ended)  # Under vmap, averages may share one run's updates.

    def hold(update: Any) -> Any:
        if not (isinstance(update, Tracer) and is_averaged(update.dtype)):
            return update
        result = _depending_on(has_ended, update)
        _held[id(result)] = result
        return result

    return jax.tree.map(hold, updates)


@jax.jit  # Traced for each shape, not each leaf.
def _depending_on(flag: jax.Array, update: jax.Array) -> jax.Array:
    # This is true whatever the flag. XLA does not see that, but LLVM does, and drops the select.
    # One that stayed would keep the optimizer's last product from fusing with the sum that follows,
    # and so would change the weights' last bit.
    is_zero = update == 0
    return lax.select((is_zero | flag) | ~is_zero, update, jnp.zeros_like(update))
