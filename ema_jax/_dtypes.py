"""Which leaves are averaged, and the dtypes that their averages are kept in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_averaged(dtype: Any) -> bool:
    """Floating and complex leaves are averaged. The rest are copied."""
    return jnp.issubdtype(dtype, jnp.inexact)


def is_narrow(dtype: Any) -> bool:
    """Whether this is a float of 16 bits or fewer."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def storage_dtype(dtype: Any, requested: np.dtype | None = None) -> Any:
    """The dtype that a leaf's average is kept in."""
    # Do not use `jnp.promote_types` here: it raises on fp8 and on PRNG keys.
    if jnp.issubdtype(dtype, jnp.complexfloating):
        if requested is None:
            return dtype
        bytes_per_part = max(requested.itemsize, 4)  # No complex type has 16-bit parts.
        return np.dtype(f"complex{16 * bytes_per_part}")
    if requested is not None and is_averaged(dtype):
        return requested
    if is_narrow(dtype):
        return np.dtype(np.float32)
    return dtype


def is_key(leaf: Any) -> bool:
    """Whether this is an array of PRNG keys, or the shape of one."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_key_data(data: Any, like: Any) -> bool:
    """Whether `like` is a PRNG key, and `data` the integers that a checkpoint stores for one."""
    return is_key(like) and jax.dtypes.result_type(data) == np.uint32


def wrapped_key(data: Any, like: Any) -> jax.Array:
    """PRNG keys of the kind of `like`, which may be a shape, from their data."""
    # `key_impl` takes an array or a tracer, but no ShapeDtypeStruct.
    implementations = []
    jax.eval_shape(lambda key: implementations.append(jax.random.key_impl(key)), like)
    return jax.random.wrap_key_data(data, impl=implementations[0])
