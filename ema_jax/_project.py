"""Changing the weights after the optimizer's step, where the average can see it."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax.dtypes import result_type

from ema_jax._dtypes import is_averaged
from ema_jax._paths import Path, PyTree
from ema_jax._trees import by_path, map_leaves, pair_up


def project(fn: Callable[[PyTree], PyTree]) -> optax.GradientTransformationExtraArgs:
    """Changes the updates so that the weights become `fn(weights)`. Goes just before `ema`.

    It is for `optax.projections`, clipping and forced normalisation. Done after `apply_updates`,
    those are hidden from the average. A weight that `fn` leaves alone keeps its update exactly, and
    any other lands within one rounding of its target.

    Args:
        fn: From the weights after the optimizer's step to a tree of the same shapes.

    Examples:
        >>> import ema_jax
        >>> clip = project(lambda params: jnp.clip(params, -1, 1))
        >>> tx = optax.chain(optax.sgd(1.0), clip, ema_jax.ema(0.5, dynamic=False))
        >>> params = jnp.zeros(1)
        >>> updates, opt_state = tx.update(jnp.full(1, -8.0), tx.init(params), params)
        >>> print(updates, ema_jax.ema_params(opt_state))
        [1.] [0.5]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function from weights to weights, but is {fn!r}.")

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if params is None:
            raise ValueError("project() needs the weights: call `tx.update(grads, state, params)`.")
        before = by_path(params)
        steps = {path: x for path, x in by_path(updates).items() if is_averaged(result_type(x))}

        def take_step(path: Path, leaf: Any) -> Any:
            return optax.apply_updates(leaf, steps[path]) if path in steps else leaf

        stepped = map_leaves(take_step, params)
        pairs = pair_up(fn(stepped), stepped, "projection")

        def redirect(path: Path, step: Any) -> Any:
            if path not in steps or path not in pairs:
                return step
            target, reached = pairs[path]
            dtype = result_type(step)
            jump = jnp.asarray(target, dtype) - jnp.asarray(before[path], dtype)
            return jnp.where(target == reached, step, jump)

        return map_leaves(redirect, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
