"""Where arrays live: their sharding, and device or host memory."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ema_jax._base._donation import with_safe_donation
from ema_jax._base._paths import Path, PyTree, by_path, name_of


def is_concrete(leaf: Any) -> bool:
    """Whether this is a JAX array whose devices can be seen."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def to_host(leaf: jax.Array) -> jax.Array:
    """Moves a leaf to pinned host memory."""
    if is_on_host(leaf):
        return leaf
    if is_concrete(leaf):
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"))
    return jax.device_put(with_safe_donation(leaf), jax.memory.Space.Host)


@jax.jit  # On JAX 0.12 an eager move of a jit result out of host memory raises.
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


def placed_like(value: Any, like: Any) -> jax.Array:
    """`value` with the dtype, the memory and, wherever it can be seen, the sharding of `like`."""
    dtype = jax.dtypes.result_type(like)
    value = to_device(value)
    if jax.dtypes.result_type(value) != dtype:
        value = value.astype(dtype)
    sharding = None if isinstance(like, Tracer) else getattr(like, "sharding", None)
    if isinstance(value, Tracer) or isinstance(like, Tracer):
        value = sharded_like(value, like)
    elif sharding is not None and not is_concrete(value):
        value = jax.device_put(value, sharding if getattr(like, "committed", True) else None)
    elif sharding is not None and not value.sharding.is_equivalent_to(sharding, value.ndim):
        value = jax.device_put(value, sharding)
    value = jnp.asarray(value)
    return to_host(value) if is_on_host(like) else value


def zeroed(leaf: jax.Array) -> jax.Array:
    """Zeros placed like a floating leaf; a copy of any other."""
    zeros = fresh_copy(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.inexact):
        zeros = jnp.nan_to_num(zeros) * 0  # Under jit, `zeros_like` would lose the sharding.
    return placed_like(zeros, leaf)


def sharded_like(value: Any, like: Any) -> jax.Array:
    """Under jit, gives `value` the Explicit sharding of `like`. The compiler handles Auto axes."""
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes and jax.typeof(value).sharding != sharding:
        return jax.sharding.reshard(value, sharding)
    return value


def scalar_beside(tree: PyTree, value: Any, dtype: Any) -> jax.Array:
    """A scalar on all of the tree's devices. Left on one, it would compile the step twice."""
    for leaf in jax.tree.leaves(tree):
        if is_concrete(leaf) and leaf.committed:
            sharding = leaf.sharding
            if isinstance(sharding, NamedSharding):
                sharding = NamedSharding(sharding.mesh, PartitionSpec())
            return jax.device_put(jnp.asarray(value, dtype), sharding)
    return jnp.asarray(value, dtype)


def wrapped_key(data: Any, like: Any) -> jax.Array:
    """PRNG keys of the kind of `like`, which may be a shape, from their data."""
    kinds = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), like)
    return jax.random.wrap_key_data(data, impl=kinds[0])


def to_numpy(leaf: Any) -> np.ndarray:
    """A whole leaf on this host; a PRNG key as its data. Every process must call it."""
    leaf = to_device(leaf)
    if is_concrete(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if is_concrete(leaf) and not leaf.is_fully_addressable:
        leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))
    return np.asarray(leaf)


def wait_for_processes(name: str) -> None:
    """Returns once every process has got here."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"ema_jax.{name}")


def in_first_process(action: Callable[[], None]) -> None:
    """Acts in one process, while the others wait."""
    try:
        if jax.process_index() == 0:
            action()
    finally:
        wait_for_processes("first")


_traced_weights = contextvars.ContextVar[Mapping[Path, Any]]("traced_weights")


@contextlib.contextmanager
def tracing_weights(params: PyTree) -> Iterator[None]:
    """Lets `shard_over` see the sharding of these weights while they are traced."""
    token = _traced_weights.set(by_path(params))
    try:
        yield
    finally:
        _traced_weights.reset(token)


@dataclasses.dataclass(frozen=True)
class ShardOver:
    """What `shard_over` returns."""

    mesh: Mesh
    axis: str

    def _is_explicit(self) -> bool:
        return self.mesh.axis_types[self.mesh.axis_names.index(self.axis)] == AxisType.Explicit

    def split(self, path: Path, leaf: jax.Array) -> jax.Array:
        """Shards a first average, along the first dimension that divides."""
        real = _traced_weights.get({}).get(path, leaf)
        seen = real.sharding if is_concrete(real) else jax.typeof(leaf).sharding
        spec = list(seen.spec) if isinstance(seen, NamedSharding) else []
        spec += [None] * (leaf.ndim - len(spec))
        axes = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
        if any(self.axis in names for names in axes):
            raise ValueError(
                f"The leaf {name_of(path)!r} is already sharded over {self.axis!r}, and its "
                "average will be too. Drop `sharding=`, which is for replicated weights."
            )
        for dim, names in enumerate(axes):
            if leaf.shape[dim] % math.prod(self.mesh.shape[n] for n in (*names, self.axis)) == 0:
                spec[dim] = (*names, self.axis)  # Last, so each share is within a device's own.
                break
        sharding = NamedSharding(self.mesh, PartitionSpec(*spec))
        if is_concrete(leaf):
            return jax.device_put(leaf, sharding)
        if self._is_explicit():
            return jax.sharding.reshard(leaf, sharding)
        if is_concrete(real):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        if math.prod(self.mesh.shape.values()) > self.mesh.shape[self.axis]:
            raise ValueError(
                "Under jit the weights' sharding over the mesh's other Auto axes cannot be seen, "
                "so shard_over cannot line the average up with it. Call `init` outside jit, or "
                "use a mesh with Explicit axes."
            )
        return jax.lax.with_sharding_constraint(self.fence(leaf), sharding)

    def fence(self, weights: jax.Array) -> jax.Array:
        """Marks weights as whole along the axis, or the average's sharding would spread to them."""
        if self._is_explicit():
            return weights
        whole = PartitionSpec()
        return jax.shard_map(
            lambda x: x, mesh=self.mesh, in_specs=whole, out_specs=whole, axis_names={self.axis}
        )(weights)


def shard_over(mesh: Mesh, axis: str) -> ShardOver:
    """A value for `ema`'s `sharding`: each replica along `axis` keeps its share of the average.

    For weights that are replicated along `axis`. They stay so, and the update needs no
    communication. A leaf with no dimension that divides is kept whole.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a jax.sharding.Mesh, but is {mesh!r}.")
    if axis not in mesh.axis_names:
        raise ValueError(f"The mesh has no axis {axis!r}. Use one of {mesh.axis_names}.")
    return ShardOver(mesh, axis)
