"""One step of a whole average: the kernel on every leaf, in place, or on none if it is not due."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from _ema_jax.paths import Path, PyTree, name_of
from ema_jax._base._arrays import (
    is_averaged,
    is_narrow,
    is_on_host,
    sharded_like,
    to_device,
    varying_axes,
)
from ema_jax._base._paths import pair_up
from ema_jax._base._shard_over import ShardOver
from ema_jax._core._kernel import blend, leaf_seed
from ema_jax._core._offload import Stored, blend_on_host

_LARGE = 2**15  # The elements from which a leaf is worth a loop of its own on a CPU.

Work = Callable[[PyTree, PyTree], PyTree]  # (state, inputs) -> the next state


def step_tree(
    average: PyTree,
    residual: PyTree,
    params: PyTree,
    rate: jax.Array,
    step: jax.Array,
    *,
    may_skip: bool = False,
    skip_nonfinite: bool = False,
    sharding: ShardOver | None = None,
) -> tuple[PyTree, PyTree, jax.Array]:
    """The next average and residual, and the rate used: 0 if non-finite weights were skipped."""
    if jnp.ndim(step):
        raise ValueError(
            f"The step must be a scalar, but has shape {jnp.shape(step)}. "
            "A replicated state must be updated inside pmap."
        )
    weights = []
    for path, (average_leaf, weights_leaf) in pair_up(average, params).items():
        _check_kind(path, average_leaf, weights_leaf)
        weights.append(lax.stop_gradient(to_device(weights_leaf)))
    if sharding is not None:
        weights = [sharding.keep_replicated(leaf) for leaf in weights]

    averages, structure = jax.tree.flatten(average)
    residuals = [None] * len(averages)
    if residual is not None:
        residuals = structure.flatten_up_to(residual)
    stored = list(zip(averages, residuals, strict=True))

    def update(state: Any, inputs: Any) -> Any:
        stored, rate = state
        weights, step = inputs
        if skip_nonfinite:
            rate = jnp.where(_all_finite(weights, step), rate, 0)
        return _blend_leaves(stored, weights, rate, step), rate

    if may_skip:
        is_due = rate != 0
        if any(map(is_on_host, averages)):
            # Under vmap, a member that is not due has rate 0, and so stays as it is.
            is_due = any_in_batch(is_due)
        stored, rate = run_if(is_due, update, (stored, rate), (weights, step))
    else:
        stored, rate = update((stored, rate), (weights, step))

    average = structure.unflatten(new for new, _ in stored)
    if residual is not None:
        residual = structure.unflatten(lost for _, lost in stored)
    return average, residual, rate


def _check_kind(path: Path, average: jax.Array, weights: jax.Array) -> None:
    """Floats may differ from their average in width. What is copied must have the same dtype."""

    def kind(leaf: jax.Array) -> str:
        if not is_averaged(leaf.dtype):
            return str(leaf.dtype)
        return "complex" if jnp.iscomplexobj(leaf) else "real"

    if kind(average) != kind(weights):
        raise ValueError(
            f"The leaf {name_of(path)!r} is {weights.dtype}, but its average is {average.dtype}. "
            "Make the average from these weights, with ema_init or the optimizer's init."
        )


def _all_finite(weights: list[jax.Array], step: jax.Array) -> jax.Array:
    total = jnp.float32(0)
    for leaf in weights:
        if is_narrow(leaf.dtype):  # XLA might keep it in float32, and so hide an overflow.
            leaf = jnp.where(jnp.isfinite(leaf), jnp.float32(0), jnp.nan)
        if is_averaged(leaf.dtype):
            # `leaf - leaf` is 0 or NaN. A CPU sums floats in one quick pass, flags in two slow.
            total += abs((leaf - leaf).sum()).astype(jnp.float32)
    # Inside shard_map a device sees only its shards. Devices that share a step must skip together.
    if sharded_axes := varying_axes(total) - varying_axes(step):
        total = lax.psum(total, tuple(sorted(sharded_axes)))
    return jnp.isfinite(total)


def _blend_leaves(
    stored: list[Stored], weights: list[jax.Array], rate: jax.Array, step: jax.Array
) -> list[Stored]:
    """Sends each leaf one of three ways: offloaded, large and compensated, or plain."""
    weights = [
        sharded_like(leaf, average) for leaf, (average, _) in zip(weights, stored, strict=True)
    ]
    results = list(stored)
    compensated = []
    last_offloaded: dict[frozenset[str], int] = {}
    for index, (average, residual) in enumerate(stored):
        seed = leaf_seed(step, index) if is_narrow(average.dtype) else None
        if is_on_host(average):
            # Fetch a leaf only once the last is back, so the device holds one at a time. Inside
            # shard_map a barrier makes all its operands vary along the same axes, which would make
            # a replicated leaf count as sharded. So each set of axes has a queue of its own.
            queue = varying_axes(average)
            if (last := last_offloaded.get(queue)) is not None:
                pair = (results[index], results[last])
                results[index], results[last] = lax.optimization_barrier(pair)
            results[index] = blend_on_host(results[index], weights[index], rate, seed)
            last_offloaded[queue] = index
        elif residual is not None and seed is None and average.size >= _LARGE:
            compensated.append(index)
        else:
            results[index] = blend(average, residual, weights[index], rate, seed)

    if compensated:
        blended = _blend_compensated(
            [stored[index] for index in compensated],
            [weights[index] for index in compensated],
            rate,
        )
        for index, result in zip(compensated, blended, strict=True):
            results[index] = result
    return results


def _blend_compensated(
    stored: list[Stored], weights: list[jax.Array], rate: jax.Array
) -> list[Stored]:
    """Updates averages and residuals in place, though each new value needs both old ones."""

    def blend_leaf(leaf: Stored, inputs: Any) -> Stored:
        average, residual = leaf
        target, rate = inputs
        return blend(average, residual, target, rate, None)

    def blend_all(targets: list[jax.Array]) -> list[Stored]:
        pairs = zip(stored, targets, strict=True)
        return [blend_leaf(leaf, (target, rate)) for leaf, target in pairs]

    def on_cpu() -> list[Stored]:
        # XLA makes a loop for each result, with a scratch buffer between the two. Taking the
        # leaves in turn lets them share one buffer, which can stay in the cache.
        return run_in_turn(rate != 0, blend_leaf, stored, [(target, rate) for target in weights])

    def on_tpu() -> list[Stored]:
        # XLA would fuse this into the optimizer's kernel, which has room for one more result, not
        # two. The barrier keeps both out of it.
        return blend_all([lax.optimization_barrier(target) for target in weights])

    return lax.platform_dependent(cpu=on_cpu, tpu=on_tpu, default=lambda: blend_all(weights))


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
