"""Updating a leaf that lives in host memory, with little of it on the device at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from ema_jax._base import to_device, to_host
from ema_jax._core._kernel import blend

SLICE = 2**20  # The elements that a device fetches at once: 4 MiB of float32.
_ROWS, _COLUMNS = 16, 128  # The tile in which a TPU stores a matrix.


class _Cut(NamedTuple):
    """Slices that are `thickness` thick along `axis`, of the leaf reshaped to `shape`."""

    shape: tuple[int, ...]
    axis: int
    thickness: int


def blend_on_host(kept: Any, weights: jax.Array, rate: jax.Array, seed: Any) -> Any:
    """`blend`, for an average and a residual that are `kept` on the host."""
    devices = jax.typeof(weights).sharding.mesh.size or 1
    tiled, free = (_cut(weights.shape, devices, tiled) for tiled in (True, False))
    arguments = kept, weights, rate, seed
    if tiled:
        return _sliced(tiled)(*arguments)
    if free:
        return lax.platform_dependent(*arguments, tpu=_whole, default=_sliced(free))
    return _whole(*arguments)


def _whole(kept: Any, weights: jax.Array, rate: jax.Array, seed: Any) -> Any:
    return jax.tree.map(to_host, blend(*jax.tree.map(to_device, kept), weights, rate, seed))


@functools.cache
def _sliced(cut: _Cut) -> Any:
    """JAX can neither batch nor differentiate a slice of host memory: those take whole leaves."""
    batchable = custom_vmap(functools.partial(_blend_slices, cut))

    @batchable.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        axes = tuple(jax.tree.map(lambda flag: 0 if flag else None, batched))
        results = jax.vmap(_whole, axes)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    function = jax.custom_jvp(lambda *arguments: batchable(*arguments))
    function.defjvp(functools.partial(jax.jvp, _whole))
    return jax.jit(function)  # Traced once for each shape.


def _cut(shape: tuple[int, ...], devices: int, tiled: bool) -> _Cut | None:
    """How to slice a leaf without a collective, whichever way it is sharded. None: fetch it whole.

    Under jit an Auto sharding cannot be seen. So an axis is split into as many parts as it might
    have shards, and a slice takes from each part alike.
    """
    size, limit = math.prod(shape), SLICE * min(devices, 16)
    parts = [length // math.gcd(length, devices) for length in shape]
    if size <= limit:
        return None
    units = [1] * len(shape)
    if tiled:  # A TPU moves whole rows of whole tiles. Its compiler aborts on anything else.
        if len(shape) < 2 or parts[-2] % _ROWS or parts[-1] % _COLUMNS:
            return None
        units[-2:] = _ROWS, parts[-1]
    thinnest = [max(size * unit // part, limit) for unit, part in zip(units, parts, strict=True)]
    axis = thinnest.index(min(thinnest))
    part, unit = parts[axis], units[axis]
    split = (part,) if part == shape[axis] else (shape[axis] // part, part)
    thickness = max(limit * part // size // unit, 1) * unit
    return _Cut((*shape[:axis], *split, *shape[axis + 1 :]), axis + len(split) - 1, thickness)


def _blend_slices(cut: _Cut, kept: Any, weights: jax.Array, rate: jax.Array, seed: Any) -> Any:
    (shape, axis, thickness), leaf_shape = cut, weights.shape
    kept, weights = jax.tree.map(lambda x: x.reshape(shape), (kept, weights))
    stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)

    def blend_slice(kept: Any, start: Any, size: int) -> Any:
        def fetch(x: jax.Array) -> jax.Array:
            return to_device(lax.dynamic_slice_in_dim(x, start, size, axis))

        def put_back(x: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(x, to_host(new), start, axis)

        moved = None if seed is None else seed + start.astype(np.uint32) * stride
        new = blend(*jax.tree.map(fetch, kept), fetch(weights), rate, moved, within=shape)
        return jax.tree.map(put_back, kept, new)

    count, rest = divmod(shape[axis], thickness)
    starts = np.arange(count, dtype=np.uint32) * np.uint32(thickness)
    kept, _ = lax.scan(
        lambda kept, start: (blend_slice(kept, start, thickness), None), kept, starts
    )
    if rest:
        kept = blend_slice(kept, np.uint32(count * thickness), rest)
    return jax.tree.map(lambda x: x.reshape(leaf_shape), kept)
