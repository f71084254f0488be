"""Where an array lies: its sharding, and whether it is in device or host memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from ema_jax._devices.donation import with_safe_donation
from ema_jax._dtypes import is_averaged, is_key
from ema_jax._paths import PyTree


def is_concrete(leaf: Any) -> bool:
    """Whether this is a JAX array whose devices can be seen."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def is_on_host(leaf: Any) -> bool:
    """Whether this is a JAX array, traced or not, in pinned host memory."""
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def has_shards_elsewhere(leaf: Any) -> bool:
    """Whether this process would need the others to read the whole leaf."""
    if not isinstance(leaf, jax.Array):
        return False
    return not (leaf.is_fully_addressable or leaf.is_fully_replicated)


def is_readable(leaf: Any) -> bool:
    """Whether it has values, which this process can read alone."""
    return not isinstance(leaf, Tracer | jax.ShapeDtypeStruct) and not has_shards_elsewhere(leaf)


def to_host(leaf: jax.Array) -> jax.Array:
    """Moves a leaf to pinned host memory."""
    if is_on_host(leaf):
        return leaf
    if is_concrete(leaf):
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"))
    return jax.device_put(with_safe_donation(leaf), jax.memory.Space.Host)


# Compiled, because JAX 0.12 raises when a jit's result is moved out of host memory eagerly.
@jax.jit
def _fetch(leaf: jax.Array) -> jax.Array:
    return with_safe_donation(jax.device_put(leaf, jax.memory.Space.Device))


def to_device(leaf: Any) -> Any:
    """Moves a leaf out of pinned host memory, if it is there."""
    return _fetch(leaf) if is_on_host(leaf) else leaf


def fresh_copy(leaf: Any, dtype: Any = None) -> jax.Array:
    """A copy on the same devices that shares no buffer, so both can be donated."""
    leaf = jnp.asarray(to_device(leaf))
    # Naming the dtype drops a weak type, which would make the second step compile again.
    return jnp.array(leaf, dtype or leaf.dtype, copy=True)


def without_gradient(leaf: Any) -> Any:
    """Stops the gradient of a traced leaf. Any other leaf, array or not, is returned as it is."""
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, Tracer) else leaf


def placed_like(value: Any, like: Any) -> jax.Array:
    """`value` with the dtype, the memory and, wherever it can be seen, the sharding of `like`."""
    dtype = jax.dtypes.result_type(like)
    value = to_device(value)
    if jax.dtypes.result_type(value) != dtype:
        value = value.astype(dtype)
    value = jnp.asarray(_with_sharding_of(value, like))
    if is_on_host(like):
        value = to_host(value)
    return value


def copy_like(value: Any, like: Any) -> jax.Array:
    """`placed_like`, but the result never shares a buffer with `value`, so both can be donated."""
    return placed_like(fresh_copy(value), like)


def _with_sharding_of(value: Any, like: Any) -> Any:
    if isinstance(value, Tracer) or isinstance(like, Tracer):
        return sharded_like(value, like)
    sharding = getattr(like, "sharding", None)
    if sharding is None:
        return value
    if is_concrete(value):
        is_in_place = value.sharding.is_equivalent_to(sharding, value.ndim)
        return value if is_in_place else jax.device_put(value, sharding)
    # Naming a sharding commits the result to its devices. Beside an uncommitted array, do not.
    if not getattr(like, "committed", True):
        return jax.device_put(value)
    return jax.device_put(value, sharding)


def zero_floats(leaf: jax.Array) -> jax.Array:
    """Zeros placed like a floating leaf; a copy of any other."""
    zeros = fresh_copy(leaf)
    if is_averaged(leaf.dtype):
        zeros = jnp.nan_to_num(zeros) * 0  # Under jit, `zeros_like` would lose the sharding.
    return placed_like(zeros, leaf)


def sharded_like(value: Any, like: Any) -> jax.Array:
    """Under jit, gives `value` the Explicit sharding of `like`. The compiler handles Auto axes."""
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes and jax.typeof(value).sharding != sharding:
        return jax.sharding.reshard(value, sharding)
    return value


def varying_axes(leaf: jax.Array) -> frozenset[str]:
    """Inside `shard_map`, the mesh axes along which this value may differ between devices."""
    leaf_type: Any = jax.typeof(leaf)
    if hasattr(leaf_type, "manual_axis_type"):
        return leaf_type.manual_axis_type.varying
    return leaf_type.vma  # Its name in JAX 0.7.


def scalar_beside(tree: PyTree, value: Any, dtype: Any) -> jax.Array:
    """A scalar that is replicated on all of the tree's devices."""
    # A step returns it replicated. Had it begun on one device, the step would compile twice.
    for leaf in jax.tree.leaves(tree):
        if is_concrete(leaf) and leaf.committed:
            sharding = leaf.sharding
            if isinstance(sharding, NamedSharding):
                sharding = NamedSharding(sharding.mesh, PartitionSpec())
            return jax.device_put(jnp.asarray(value, dtype), sharding)
    return jnp.asarray(value, dtype)


def to_numpy(leaf: Any) -> np.ndarray:
    """A whole leaf on this host; a PRNG key as its data. Every process must call it."""
    leaf = to_device(leaf)
    if is_concrete(leaf) and is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if is_concrete(leaf) and not leaf.is_fully_addressable:
        leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))
    return np.asarray(leaf)


def wait_for_processes(name: str) -> None:
    """Returns once every process has got here."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"ema_jax.{name}")


def is_committed(array: Any) -> bool:
    return is_concrete(array) and array.committed
