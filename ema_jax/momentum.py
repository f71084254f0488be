"""Momentum SGD whose velocity includes the learning rate: `v = momentum * v - lr * g; w += v`.

`optax.sgd` keeps a sum of gradients and scales it afterwards. The two agree until the learning
rate changes, or velocities are moved between runs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jax.typing import ArrayLike

from ema_jax._arguments import fraction, positive
from ema_jax._devices.placement import scalar_beside
from ema_jax._paths import PyTree
from ema_jax._restart import restart_from
from ema_jax._trees import join_parts

__all__ = ["decay_learning_rate", "set_velocities", "sgd", "velocities"]


class _MomentumState(NamedTuple):
    """The state of `sgd`. Its name and its fields are a stored format."""

    learning_rate: jax.Array  # As data, a change of it compiles nothing.
    velocities: PyTree


def sgd(learning_rate: float, momentum: float) -> optax.GradientTransformationExtraArgs:
    """Momentum SGD with a learning rate that `decay_learning_rate` can lower.

    Examples:
        >>> tx, params = sgd(0.5, 0.9), jnp.zeros(1)
        >>> _, opt_state = tx.update(jnp.ones(1), tx.init(params))
        >>> velocities(decay_learning_rate(opt_state, 0.5))
        Array([-0.25], dtype=float32)
    """
    if callable(learning_rate):
        raise TypeError(
            "`learning_rate` must be a number: a schedule would undo decay_learning_rate. "
            "For a schedule, use optax.sgd."
        )
    first_rate = positive("learning_rate", learning_rate, or_zero=True)
    trace: Any = optax.trace(fraction("momentum", momentum))

    def init(params: PyTree) -> Any:
        return _MomentumState(scalar_beside(params, first_rate, float), trace.init(params).trace)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        steps = _scale(updates, -state.learning_rate)
        steps, traced = trace.update(steps, optax.TraceState(state.velocities))
        return steps, state._replace(velocities=traced.trace)

    return optax.GradientTransformationExtraArgs(init, update)


def decay_learning_rate(opt_state: PyTree, factor: ArrayLike) -> PyTree:
    """Multiplies the learning rate and the velocities by `factor`, which may be traced."""
    if not isinstance(factor, Tracer):
        factor = positive("factor", factor, or_zero=True)
    return _map_states(opt_state, lambda state: _scale(state, factor))


def velocities(opt_state: PyTree) -> PyTree:
    """The velocities, shaped like the weights."""
    clash = ValueError("The optimizer state holds several momentum.sgd states. Pass one of them.")
    return join_parts([state.velocities for state in _find_states(opt_state)], clash)


def set_velocities(opt_state: PyTree, velocities: PyTree) -> PyTree:
    """The optimizer state with a copy of `velocities`. The learning rate stays as it is."""

    def replaced(state: _MomentumState) -> _MomentumState:
        copy = restart_from(state.velocities, velocities, "momentum state")
        return state._replace(velocities=copy)

    return _map_states(opt_state, replaced)


def _scale(tree: PyTree, factor: Any) -> PyTree:
    if jnp.ndim(factor):
        raise ValueError(
            f"Expected a scalar learning rate or factor, but got shape {jnp.shape(factor)}. "
            "A replicated state must be updated inside pmap."
        )
    return jax.tree.map(lambda leaf: leaf * jnp.asarray(factor, jnp.result_type(leaf)), tree)


def _is_momentum_state(node: Any) -> bool:
    return isinstance(node, _MomentumState)


def _find_states(opt_state: PyTree) -> list[_MomentumState]:
    nodes = jax.tree.leaves(opt_state, is_leaf=_is_momentum_state)
    states = [node for node in nodes if _is_momentum_state(node)]
    if not states:
        raise ValueError(
            "The optimizer state holds no velocities. Use ema_jax.momentum.sgd in place of "
            "optax.sgd, and pass the state from `tx.init`."
        )
    return states


def _map_states(opt_state: PyTree, change: Callable[[_MomentumState], _MomentumState]) -> PyTree:
    _find_states(opt_state)  # Raises if there is none.

    def visit(node: Any) -> Any:
        return change(node) if _is_momentum_state(node) else node

    return jax.tree.map(visit, opt_state, is_leaf=_is_momentum_state)
