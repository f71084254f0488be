"""Skipping work under jit, without the copies that a plain `lax.cond` makes on some backends."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ema_jax._paths import PyTree

Work = Callable[[PyTree, PyTree], PyTree]  # (state, inputs) -> the next state


def run_if(flag: jax.Array, work: Work, state: PyTree, inputs: PyTree) -> PyTree:
    """`work(state, inputs) if flag else state`. `work` must close over no array."""
    work = jax.jit(work)  # Traced once for both uses.

    # On a GPU, JAX 0.10 copies every array that a `lax.cond` leaves alone:
    # https://github.com/jax-ml/jax/issues/39449. There a loop of zero or one turns does the work,
    # and the flag becomes a constant False, so that XLA drops the branch.
    def on_gpu() -> tuple[jax.Array, PyTree]:
        return flag & False, _loop(work, flag, state, inputs)

    still_due, result = lax.platform_dependent(
        cuda=on_gpu, rocm=on_gpu, default=lambda: (flag, state)
    )
    return _branch(work, still_due, result, inputs)


def _branch(work: Work, flag: jax.Array, state: PyTree, inputs: PyTree) -> PyTree:
    return lax.cond(flag, work, lambda state, _: state, state, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(work: Work, flag: jax.Array, state: PyTree, inputs: PyTree) -> PyTree:
    return lax.fori_loop(0, flag.astype(jnp.int32), lambda _, state: work(state, inputs), state)


@_loop.defjvp
def _loop_jvp(work: Work, primals: Any, tangents: Any) -> Any:
    """A loop of unknown length has no reverse derivative, so differentiate the branch instead."""
    return jax.jvp(functools.partial(_branch, work), primals, tangents)


@custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """`flag` itself or, under vmap, one flag for the whole batch: whether any member's is set.

    With a flag for each member, vmap turns a `lax.cond` into a select, which cannot take arrays in
    host memory. See `_cond_batching_rule` in
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/lax/control_flow/conditionals.py.
    """
    return flag


@any_in_batch.def_vmap
def _any_in_batch_rule(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any()), False  # The call reduces over any outer vmap too.


def run_in_turn(
    flag: jax.Array, work: Work, states: list[PyTree], inputs: list[PyTree]
) -> list[PyTree]:
    """`run_if` for each state and its inputs, one after another, so all share a scratch buffer.

    XLA orders operations only by their data. So each loop reports whether it ran, and that report
    is the next loop's flag.
    """

    def work_and_report(carry: PyTree, given: PyTree) -> PyTree:
        state, has_run = carry
        return work(state, given), has_run | True

    results = []
    for state, given in zip(states, inputs, strict=True):
        result, flag = _loop(work_and_report, flag, (state, flag & False), given)
        results.append(result)
    return results
