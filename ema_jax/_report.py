"""Seeing what an average does: scalars for a logger, and a table for a person."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ema_jax._devices.placement import is_readable, sharded_like, to_device
from ema_jax._dtypes import is_averaged, storage_dtype
from ema_jax._lookup import find_average, read_state
from ema_jax._paths import PyTree, name_of
from ema_jax._start import is_unstarted
from ema_jax._state import ParamsEmaState
from ema_jax._text import table
from ema_jax._trees import by_path, pair_up
from ema_jax.schedules._decays import dynamic
from ema_jax.schedules._schedule import float64_rates


def metrics(
    opt_state: PyTree, params: PyTree, *, name: str | None = None, check_order: bool = True
) -> dict[str, jax.Array]:
    """Scalars for a logger. Jittable; it reads all of the average and the weights.

    Returns:
        `ema/step`; `ema/decay`, the decay last used (1 on a skipped step); `ema/distance`, the
        L2 norm of the average minus the weights, over the averaged leaves;
        `ema/relative_distance`, that over the weights' norm; and with `skip_nonfinite`,
        `ema/skipped`.
    """
    state = read_state(opt_state, name, check_order)
    if jnp.ndim(state.ema_step):
        raise ValueError(
            f"This state is batched or replicated: its step has shape {jnp.shape(state.ema_step)}. "
            "For each member's metrics, call jax.vmap(ema_jax.metrics)(opt_state, params)."
        )
    all_pairs = pair_up(state.ema_params, params).values()
    pairs = [(average, live) for average, live in all_pairs if is_averaged(average.dtype)]
    distance, relative = _distances(pairs, is_unstarted(state))
    scalars = {
        "ema/step": jnp.array(state.ema_step),  # A copy outlives the state's donation.
        "ema/decay": 1 - state.ema_rate,
        "ema/distance": distance,
        "ema/relative_distance": relative,
    }
    if state.ema_skipped is not None:
        scalars["ema/skipped"] = jnp.array(state.ema_skipped)
    return scalars


@jax.jit
def _distances(
    pairs: list[tuple[jax.Array, jax.Array]], unstarted: Any
) -> tuple[jax.Array, jax.Array]:
    """The norm of the average minus the weights, and that over the weights' norm."""
    squared_gap = jnp.float32(0)
    squared_norm = jnp.float32(0)
    for average, live in pairs:
        wide = storage_dtype(average.dtype)
        average = to_device(average).astype(wide)
        live = sharded_like(live.astype(wide), average)
        is_constant_infinity = jnp.isinf(live) & (average == live)  # Such as an attention mask.
        squared_gap += _sum_of_squares(jnp.where(is_constant_infinity, 0, average - live))
        squared_norm += _sum_of_squares(jnp.where(is_constant_infinity, 0, live))
    squared_gap = jnp.where(unstarted, 0, squared_gap)
    relative = jnp.where(squared_gap == 0, 0, jnp.sqrt(squared_gap / squared_norm))
    return jnp.sqrt(squared_gap), relative


def _sum_of_squares(array: jax.Array) -> jax.Array:
    return (abs(array) ** 2).sum().astype(jnp.float32)


def summary(
    opt_state: PyTree, params: PyTree, *, name: str | None = None, check_order: bool = True
) -> str:
    """A table of which leaves are averaged, copied or left out, with dtypes and bytes.

    It also says if the warm-up still sets the decay. It reads no weights, and takes the result of
    `jax.eval_shape` too.

    Examples:
        >>> import ema_jax
        >>> params = {"w": jnp.ones((30, 20), jnp.bfloat16), "n": jnp.int32(0), "head": jnp.ones(5)}
        >>> print(summary(ema_jax.ema(mask=ema_jax.select(exclude="head")).init(params), params))
        leaf  treatment  shape     dtype    bytes
        head  left out   (5,)      -            0
        n     copied     ()        int32        4
        w     averaged   (30, 20)  float32  2,400
        1 averaged, 1 copied, 1 left out: 2,404 bytes
    """
    state = read_state(opt_state, name, check_order)
    average = state.ema_params
    pair_up(average, params)  # Raises if these are another model's weights.
    parts = find_average(opt_state, name, check_order=False)
    residual = jax.tree.leaves([part.state.ema_residual for part in parts])

    stored = by_path(average)
    rows = []
    for path, leaf in (by_path(params) | stored).items():
        shape = tuple(getattr(leaf, "shape", ()))
        if path in stored:
            treatment = "averaged" if is_averaged(leaf.dtype) else "copied"
            rows.append(_Row(name_of(path), treatment, shape, leaf.dtype, _size_in_bytes(leaf)))
        else:
            rows.append(_Row(name_of(path), "left out", shape, "-", 0))

    counts = collections.Counter(row.treatment for row in rows)
    tally = ", ".join(f"{counts[each]} {each}" for each in ("averaged", "copied", "left out"))
    total = f"{tally}: {sum(row.bytes for row in rows):,} bytes"
    if residual_bytes := sum(map(_size_in_bytes, residual)):
        total += f", and {residual_bytes:,} for the residual"
    return "\n".join([table(_Row._fields, rows), total, *_warm_up_note(state)])


def _warm_up_note(state: ParamsEmaState) -> list[str]:
    """A state holds no schedule, but its last rate shows whether the usual warm-up set that."""
    if not (is_readable(state.ema_step) and is_readable(state.ema_rate)):
        return []
    step, rate = (np.asarray(x).flat[0].item() for x in (state.ema_step, state.ema_rate))
    if not step or not math.isclose(
        rate, float64_rates(dynamic(1), step - 1, step)[0], rel_tol=1e-6
    ):
        return []
    return [
        f"At step {step:,} the warm-up still sets the decay, so every decay from {1 - rate:.6g} up "
        "has given this same average."
    ]


def _size_in_bytes(leaf: Any) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize


class _Row(NamedTuple):
    """A row of `summary`'s table, whose header is the names of these fields."""

    leaf: str
    treatment: str
    shape: tuple[int, ...]
    dtype: Any
    bytes: int
