"""Updating a leaf that lives in host memory, with little of it on the device at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap

from ema_jax._devices.leaf import Blend, Leaf, Pace, Stored
from ema_jax._devices.placement import is_on_host, to_device, to_host, varying_axes
from ema_jax._dtypes import is_averaged
from ema_jax._paths import PyTree, name_of
from ema_jax._trees import by_path

SLICE = 2**20  # The elements that a device fetches at once: 4 MiB of float32.
_MOST_SLICES_AT_ONCE = 16  # Bounds a slice of a replicated leaf, which every device fetches whole.
_TILE_ROWS = 16  # A TPU stores a matrix in tiles of this many rows...
_TILE_COLUMNS = 128  # ...and this many columns.


class _Slicing(NamedTuple):
    """Slices that are `thickness` thick along `axis`, of the leaf reshaped to `shape`."""

    shape: tuple[int, ...]
    axis: int
    thickness: int


def offloaded(tree: PyTree) -> PyTree:
    """Moves a tree to pinned host memory, but for the leaves that are not worth a transfer."""
    return jax.tree.map(lambda leaf: to_host(leaf) if _is_offloaded(leaf) else leaf, tree)


def _is_offloaded(leaf: Any) -> bool:
    return is_averaged(leaf.dtype) and leaf.ndim > 0


def check_is_on_host(state: Any) -> None:
    """`jax.eval_shape` drops the kind of memory, so shardings derived from it undo `offload`."""
    trees = {"ema_params": state.ema_params, "ema_residual": state.ema_residual}
    for path, leaf in by_path(trees).items():
        if not isinstance(leaf, jax.Array) or not _is_offloaded(leaf):
            continue
        # Under jit, a leaf on no mesh may be a restored NumPy array. That is harmless: its first
        # step returns it to the host.
        may_be_numpy = isinstance(leaf, Tracer) and jax.typeof(leaf).sharding.mesh.empty
        if not is_on_host(leaf) and not may_be_numpy:
            raise ValueError(
                f"This average has offload=True, but its leaf {name_of(path)!r} arrived in device "
                "memory. If the step's `out_shardings` come from jax.eval_shape, it stays there: "
                "give the average's shardings `.with_memory_kind('pinned_host')`, as the manual's "
                "page 'Memory, sharding and precision' shows. If the state was just restored, "
                "place it with `opt_state = ema_jax.migrate(opt_state, tx, params)`."
            )


def blend_offloaded(blend: Blend, leaves: list[Leaf], pace: Pace) -> dict[int, Stored]:
    """`blend` for each leaf that is on the host, by the leaf's index."""
    results: dict[int, Stored] = {}
    last_in_queue: dict[frozenset[str], int] = {}
    for index, leaf in enumerate(leaves):
        if not is_on_host(leaf.average):
            continue
        # Fetch a leaf only once the last is back, so the device holds one at a time. Inside
        # shard_map a barrier makes all its operands vary along the same axes, which would make a
        # replicated leaf count as sharded. So each set of axes has a queue of its own.
        stored = leaf.stored
        queue = varying_axes(leaf.average)
        if (last := last_in_queue.get(queue)) is not None:
            stored, results[last] = lax.optimization_barrier((stored, results[last]))
        results[index] = _blend_on_host(blend, stored, leaf.weights, pace, leaf.seed)
        last_in_queue[queue] = index
    return results


def _blend_on_host(
    blend: Blend, stored: Stored, weights: jax.Array, pace: Pace, seed: Any
) -> Stored:
    arguments = (stored, weights, pace, seed)
    devices = jax.typeof(weights).sharding.mesh.size or 1
    whole = functools.partial(_blend_whole, blend)
    if slicing := _plan_slices(weights.shape, devices, whole_tiles=True):
        return _sliced_blend(blend, slicing)(*arguments)
    if slicing := _plan_slices(weights.shape, devices, whole_tiles=False):
        return lax.platform_dependent(*arguments, tpu=whole, default=_sliced_blend(blend, slicing))
    return whole(*arguments)


def _blend_whole(blend: Blend, stored: Stored, weights: jax.Array, pace: Pace, seed: Any) -> Stored:
    average, residual = jax.tree.map(to_device, stored)
    return jax.tree.map(to_host, blend(average, residual, weights, pace, seed))


@functools.cache
def _sliced_blend(blend: Blend, slicing: _Slicing) -> Any:
    """`_blend_slices`, which under vmap and jvp gives way to `_blend_whole`.

    JAX batches a dynamic slice as a gather or a scatter, and may differentiate it with zeros in
    device memory. Neither works on an array in host memory. See
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/lax/slicing.py.
    """
    whole = functools.partial(_blend_whole, blend)
    batchable = custom_vmap(functools.partial(_blend_slices, blend, slicing))

    @batchable.def_vmap
    def batch_rule(size: int, batched: Any, *arguments: Any) -> Any:
        axes = tuple(jax.tree.map(lambda flag: 0 if flag else None, batched))
        results = jax.vmap(whole, axes)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    function = jax.custom_jvp(lambda *arguments: batchable(*arguments))
    function.defjvp(functools.partial(jax.jvp, whole))
    return jax.jit(function)  # Traced once for each shape.


def _plan_slices(shape: tuple[int, ...], devices: int, whole_tiles: bool) -> _Slicing | None:
    """How to slice a leaf without a collective, whichever way it is sharded. None: fetch it whole.

    Under jit an Auto sharding cannot be seen. So an axis is split into as many shards as it might
    have, and a slice takes the same rows from each.
    """
    size = math.prod(shape)
    target_size = SLICE * min(devices, _MOST_SLICES_AT_ONCE)
    if size <= target_size:
        return None
    shard_lengths = [length // math.gcd(length, devices) for length in shape]

    # A slice's thickness along each axis would be a multiple of that axis's unit.
    units = [1] * len(shape)
    if whole_tiles:  # A TPU moves whole rows of whole tiles. Its compiler aborts on anything else.
        if len(shape) < 2 or shard_lengths[-2] % _TILE_ROWS or shard_lengths[-1] % _TILE_COLUMNS:
            return None
        units[-2] = _TILE_ROWS
        units[-1] = shard_lengths[-1]

    # Take the first axis whose slices can be as small as the target, or else come closest to it.
    slice_sizes = [
        max(size * unit // length, target_size)
        for unit, length in zip(units, shard_lengths, strict=True)
    ]
    axis = slice_sizes.index(min(slice_sizes))
    shard_length = shard_lengths[axis]
    units_per_slice = max(target_size * shard_length // size // units[axis], 1)
    thickness = units_per_slice * units[axis]

    shards = shape[axis] // shard_length
    if shards == 1:
        return _Slicing(shape, axis, thickness)
    by_shard = (*shape[:axis], shards, shard_length, *shape[axis + 1 :])
    return _Slicing(by_shard, axis + 1, thickness)


def _blend_slices(
    blend: Blend, slicing: _Slicing, stored: Stored, weights: jax.Array, pace: Pace, seed: Any
) -> Stored:
    shape, axis, thickness = slicing
    leaf_shape = weights.shape
    stored, weights = jax.tree.map(lambda x: x.reshape(shape), (stored, weights))
    stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)

    def blend_slice(stored: Stored, start: Any, size: int) -> Stored:
        def fetch(array: jax.Array) -> jax.Array:
            return to_device(lax.dynamic_slice_in_dim(array, start, size, axis))

        def put_back(array: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(array, to_host(new), start, axis)

        # Offset by the slice's first index, each element is rounded as it is in the whole leaf.
        slice_seed = None
        if seed is not None:
            slice_seed = seed + start.astype(np.uint32) * stride
        average, residual = jax.tree.map(fetch, stored)
        new = blend(average, residual, fetch(weights), pace, slice_seed, leaf_shape=shape)
        return jax.tree.map(put_back, stored, new)

    def scan_step(stored: Stored, start: Any) -> tuple[Stored, None]:
        return blend_slice(stored, start, thickness), None

    full_slices, remainder = divmod(shape[axis], thickness)
    starts = np.arange(full_slices, dtype=np.uint32) * np.uint32(thickness)
    stored, _ = lax.scan(scan_step, stored, starts)
    if remainder:
        stored = blend_slice(stored, np.uint32(full_slices * thickness), remainder)
    return jax.tree.map(lambda x: x.reshape(leaf_shape), stored)
