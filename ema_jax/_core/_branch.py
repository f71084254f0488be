"""Work that is done only when a flag is set, in place, on every kind of device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ema_jax._base import PyTree

Work = Callable[[PyTree, PyTree], PyTree]


def only_if(flag: jax.Array, work: Work, kept: PyTree, given: PyTree) -> PyTree:
    """`work(kept, given) if flag else kept`. `work` must close over no array."""
    work = jax.jit(work)  # Traced once for both uses.
    # On a GPU, JAX 0.10 copies all that a branch leaves alone. There a loop does the work, and
    # XLA drops the branch, whose flag is then a constant.
    flag, kept = lax.platform_dependent(
        cuda=lambda: (flag & False, _loop(work, flag, kept, given)), default=lambda: (flag, kept)
    )
    return _branch(work, flag, kept, given)


def _branch(work: Work, flag: jax.Array, kept: PyTree, given: PyTree) -> PyTree:
    return lax.cond(flag, work, lambda kept, _: kept, kept, given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(work: Work, flag: jax.Array, kept: PyTree, given: PyTree) -> PyTree:
    return lax.fori_loop(0, flag.astype(jnp.int32), lambda _, kept: work(kept, given), kept)


@_loop.defjvp
def _loop_jvp(work: Work, primals: Any, tangents: Any) -> Any:
    """A loop of unknown length has no reverse derivative. The branch has."""
    return jax.jvp(functools.partial(_branch, work), primals, tangents)


def in_turn(flag: jax.Array, work: Work, kept: list[PyTree], given: list[PyTree]) -> list[PyTree]:
    """`only_if` for each pair. Each starts after the last, so all share one scratch buffer."""

    def and_say_so(kept: PyTree, given: PyTree) -> PyTree:
        return work(kept[0], given), kept[1] | True

    results = []
    for old, inputs in zip(kept, given, strict=True):
        new, flag = _loop(and_say_so, flag, (old, flag & False), inputs)
        results.append(new)
    return results
