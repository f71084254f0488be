"""Whether all weights are finite: in one pass, and the same on devices that share a step."""

import jax
import jax.numpy as jnp
from jax import lax

from ema_jax._devices.placement import varying_axes
from ema_jax._dtypes import is_averaged, is_narrow


def all_finite(weights: list[jax.Array], step: jax.Array) -> jax.Array:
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
