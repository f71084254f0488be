"""Splitting the average of replicated weights among the replicas."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ema_jax._devices.placement import is_concrete
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._trees import by_path, is_placeholder, map_leaves

_traced_weights = contextvars.ContextVar[Mapping[Path, Any]]("traced_weights")


@contextlib.contextmanager
def tracing_weights(params: PyTree) -> Iterator[None]:
    """Lets `shard_over` see the sharding of these weights while they are traced.

    A tracer shows how it is sharded over a mesh's Explicit axes, but not over its Auto axes.
    """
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

    def split(self, average: PyTree) -> PyTree:
        """Shards a first average as its weights are, and along `axis` too."""
        return map_leaves(self._split_leaf, average)

    def _split_leaf(self, path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf):
            return leaf
        weights = _traced_weights.get({}).get(path, leaf)  # See `tracing_weights`.
        current = weights.sharding if is_concrete(weights) else jax.typeof(leaf).sharding
        sharding = self._with_axis(path, leaf.shape, current)
        if is_concrete(leaf):
            return jax.device_put(leaf, sharding)
        if self._is_explicit():
            return jax.sharding.reshard(leaf, sharding)
        if is_concrete(weights):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        if math.prod(self.mesh.shape.values()) > self.mesh.shape[self.axis]:
            raise ValueError(
                "Under jit the weights' sharding over the mesh's other Auto axes cannot be seen, "
                "so shard_over cannot line the average up with it. Call `init` outside jit, or "
                "use a mesh with Explicit axes."
            )
        return jax.lax.with_sharding_constraint(self.keep_replicated(leaf), sharding)

    def keep_replicated(self, weights: jax.Array) -> jax.Array:
        """Marks weights as whole along `axis`, and leaves their other axes to the compiler.

        Over an Auto axis, the compiler would spread the average's sharding back to the weights.
        """
        if self._is_explicit():
            return weights
        whole = PartitionSpec()
        identity = jax.shard_map(
            lambda x: x, mesh=self.mesh, in_specs=whole, out_specs=whole, axis_names={self.axis}
        )
        return identity(weights)

    def _with_axis(self, path: Path, shape: tuple[int, ...], current: Any) -> NamedSharding:
        """The `current` sharding, with `axis` added to the first dimension that it divides."""
        spec: list[Any] = [None] * len(shape)
        if isinstance(current, NamedSharding):
            spec[: len(current.spec)] = current.spec
        axes_by_dimension = [_axis_names(entry) for entry in spec]
        if any(self.axis in axes for axes in axes_by_dimension):
            raise ValueError(
                f"The leaf {name_of(path)!r} is already sharded over {self.axis!r}, and its "
                "average will be too. Drop `sharding=`, which is for replicated weights."
            )
        for dimension, axes in enumerate(axes_by_dimension):
            # Our axis goes last, so that a device's share lies within its shard of the weights.
            extended = (*axes, self.axis)
            shards = math.prod(self.mesh.shape[name] for name in extended)
            if shape[dimension] % shards == 0:
                spec[dimension] = extended
                break
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def _is_explicit(self) -> bool:
        index = self.mesh.axis_names.index(self.axis)
        return self.mesh.axis_types[index] == AxisType.Explicit


def _axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in an entry of a PartitionSpec, which is None, one name, or several."""
    if isinstance(entry, str):
        return (entry,)
    return tuple(entry or ())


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
