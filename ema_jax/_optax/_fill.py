"""Giving a new average's state its values: an old average's, the user's own, or the weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import result_type
from jax.typing import ArrayLike

from _ema_jax.paths import Path, PyTree, name_of, prefixes, some_names, unwrapped_path
from ema_jax._base import (
    array_leaf,
    by_path,
    fresh_copy,
    is_averaged,
    is_placeholder,
    map_leaves,
    placed_like,
    refuse_replicated,
    step_count,
    to_device,
    wrapped_key,
)
from ema_jax._optax._match import Average
from ema_jax._optax._stale import RATE_WHEN_SET
from ema_jax._state import ParamsEmaState

_OLD = "the old average"
_GIVEN = "`average`"


def from_old_average(fresh: ParamsEmaState, old: Average, params: PyTree) -> ParamsEmaState:
    """`fresh` with the values and counters of `old`. A leaf that `old` lacks starts anew."""
    weights = by_path(params)
    values = _by_weights_path(old.leaves(), weights, _OLD)
    residuals = _by_weights_path(old.leaves("ema_residual"), weights, _OLD)

    def average(path: Path, like: Any) -> Any:
        if is_placeholder(like):
            return like
        if path not in values:
            return placed_like(fresh_copy(weights[path]), like)
        value = _checked(path, values[path], like, _OLD)
        is_wider = is_averaged(like.dtype) and like.dtype.itemsize > value.dtype.itemsize
        if is_wider and path in residuals:  # The new dtype can hold what the old one lost.
            lost = to_device(placed_like(residuals[path], like))
            value = to_device(placed_like(value, like)) + lost
        return placed_like(value, like)

    def residual(path: Path, zeros: Any) -> Any:
        if is_placeholder(zeros) or path not in residuals or residuals[path].dtype != zeros.dtype:
            return zeros
        return placed_like(residuals[path], zeros)

    def counter(field: str) -> Any:
        like = getattr(fresh, field)
        value = old.counter(field)
        if like is None or value is None:
            return like
        refuse_replicated(value)
        return placed_like(fresh_copy(value), like)  # The parts must not share a buffer.

    return ParamsEmaState(
        ema_step=counter("ema_step"),
        ema_rate=counter("ema_rate"),
        ema_params=map_leaves(average, fresh.ema_params),
        ema_residual=map_leaves(residual, fresh.ema_residual),
        ema_skipped=counter("ema_skipped"),
    )


def from_weights(fresh: ParamsEmaState, params: PyTree, step: ArrayLike) -> ParamsEmaState:
    """`fresh` with a copy of the weights, and its schedule at `step`."""
    return _started(fresh, by_path(params), step)


def from_given_average(
    fresh: ParamsEmaState, average: PyTree, params: PyTree, step: ArrayLike
) -> ParamsEmaState:
    """`fresh` with a copy of an average that other code kept, and its schedule at `step`."""
    weights = by_path(params)
    given = by_path(average, placeholders=True)
    left_out = {unwrapped_path(path) for path, leaf in given.items() if is_placeholder(leaf)}
    values = _by_weights_path(by_path(average), weights, _GIVEN)
    for path, like in by_path(fresh.ema_params).items():
        if path in values:
            values[path] = _checked(path, array_leaf(path, values[path]), like, _GIVEN)
            _check_kind(path, values[path], like)
        elif left_out.intersection(prefixes(path)):
            values[path] = weights[path]
        else:
            raise ValueError(
                f"`params` have the leaf {name_of(path)!r}, but `average` does not. Put None in "
                "its place to start it from the weights, or leave it out with ema(mask=...)."
            )
    rate = placed_like(np.float32(RATE_WHEN_SET), fresh.ema_rate)
    return _started(fresh, values, step)._replace(ema_rate=rate)


def _started(fresh: ParamsEmaState, values: dict[Path, Any], step: ArrayLike) -> ParamsEmaState:
    def copy(path: Path, like: Any) -> Any:
        if is_placeholder(like):
            return like
        value = values[path]
        if isinstance(value, jax.Array):  # It may be the weights' own, which a step donates too.
            return placed_like(fresh_copy(value), like)
        # A NumPy array goes straight to its shards. It is copied, since a CPU may share its memory.
        return placed_like(np.array(value), like)

    return fresh._replace(
        ema_step=placed_like(np.int32(step_count(step)), fresh.ema_step),
        ema_params=map_leaves(copy, fresh.ema_params),
    )


def _by_weights_path(
    leaves: dict[Path, Any], weights: dict[Path, Any], noun: str
) -> dict[Path, Any]:
    """`leaves`, without the key that a Flax wrapper gains if it is restored without a target."""
    renamed = {}
    for path, leaf in leaves.items():
        own_path = path if path in weights else unwrapped_path(path)
        if own_path not in weights:
            raise ValueError(
                f"The leaf {name_of(path)!r} is in {noun}, but not in `params`, which have "
                f"{some_names(weights)}. Pass an average and weights of the same model."
            )
        renamed[own_path] = leaf
    return renamed


def _checked(path: Path, value: Any, like: Any, noun: str) -> Any:
    """`value`, if it has the shape of `like`. A PRNG key's stored data becomes a key again."""
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) and result_type(value) == np.uint32:
        value = wrapped_key(value, like)
    if np.shape(value) != like.shape:
        raise ValueError(
            f"The leaf {name_of(path)!r} has shape {np.shape(value)} in {noun} and {like.shape} "
            "in `params`. Pass an average and weights of the same model, neither replicated."
        )
    return value


def _check_kind(path: Path, value: Any, like: Any) -> None:
    """Refuses integers for floats, such as quantised weights, and complex numbers for real ones."""
    dtype = result_type(value)
    loses_a_part = jnp.iscomplexobj(value) and not jnp.iscomplexobj(like)
    if loses_a_part or (is_averaged(like.dtype) and not is_averaged(dtype)):
        raise ValueError(
            f"The leaf {name_of(path)!r} is {dtype} in `average`, but is averaged as {like.dtype}. "
            "Pass an average of these weights."
        )
