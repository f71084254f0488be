"""What the kernel hands to the code that must run it in a special way."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

Stored: TypeAlias = tuple[jax.Array, jax.Array | None]  # A leaf's average and its residual.
Blend: TypeAlias = Callable[..., Stored]  # A function with the arguments of `_kernel.blend`.


class Pace(NamedTuple):
    """The arguments of `_kernel.blend` that all leaves share."""

    rate: jax.Array
    dither: jax.Array | None = None


class Leaf(NamedTuple):
    """The arguments of `_kernel.blend` that are one leaf's own."""

    average: jax.Array
    residual: jax.Array | None
    weights: jax.Array
    seed: jax.Array | None

    @property
    def stored(self) -> Stored:
        return self.average, self.residual
