"""Refusing options of `ema` that clash, and a state that was made with other options."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.dtypes import result_type

from ema_jax._arguments import INJECTED, scalar_step
from ema_jax._devices.shard_over import ShardOver
from ema_jax._dtypes import is_narrow, storage_dtype
from ema_jax._mask import Selection, apply_mask
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._state import ParamsEmaState
from ema_jax._trees import by_path


def check_options(decay: Any, mask: Any, dtype: Any, compensated: bool, sharding: Any) -> None:
    if compensated and dtype is not None and is_narrow(dtype):
        raise ValueError(
            f"A compensated {dtype} average takes the memory of a float32 one and is less "
            "accurate. Drop `dtype` or `compensated`."
        )
    if not isinstance(sharding, ShardOver | None):
        raise TypeError(f"`sharding` must come from shard_over(mesh, axis), but is {sharding!r}.")
    if isinstance(decay, jax.Array) and isinstance(mask, bool | jax.Array):
        raise ValueError(f"`mask` is one flag, as if it had been called with a step. {INJECTED}")


def check_state(
    state: ParamsEmaState, params: PyTree, compensated: bool, skip_nonfinite: bool
) -> None:
    if not isinstance(state, ParamsEmaState):
        raise TypeError(
            f"Expected an initialised ParamsEmaState, but got a {type(state).__name__}. "
            "Make the state with `opt_state = tx.init(params)`, and restore checkpoints into it."
        )
    if params is None:
        raise ValueError(
            "ema() averages the weights after the updates: call `tx.update(grads, opt_state, "
            "params)`. If you do, a wrapper such as galore does not pass `params` on to the "
            "average. Put it outside: optax.chain(wrapped_optimizer, ema_jax.ema(...)). "
            "To average weights that you already have, use ema_update."
        )
    scalar_step(state.ema_step)
    was_compensated = state.ema_residual is not None
    was_skipping = state.ema_skipped is not None
    if was_compensated != compensated or was_skipping != skip_nonfinite:
        raise ValueError(
            f"This state was made with compensated={was_compensated}, "
            f"skip_nonfinite={was_skipping}. Use the same options, or change them with "
            "ema_jax.migrate."
        )


def check_leaves(average: PyTree, params: PyTree, mask: PyTree, dtype: Any) -> None:
    """Refuses an average that `init` would not have made, with this mask and dtype."""
    held = by_path(average)
    live = by_path(params)
    if not held.keys() <= live.keys():
        return  # These are other weights, which `pair_up` reports.
    wanted = _masked_again(mask, params)
    for path, leaf in live.items():
        has = should = "left out"
        if path in held:
            has = result_type(held[path])
        if path in (held if wanted is None else wanted):
            should = storage_dtype(result_type(leaf), dtype)
        if str(has) != str(should):
            raise ValueError(
                f"The leaf {name_of(path)!r} is {has} in this state's average, but would be "
                f"{should} under this `mask` and `dtype`. Use the options that made the state, or "
                "change them with `opt_state = ema_jax.migrate(opt_state, tx, params)`."
            )


def _masked_again(mask: PyTree, params: PyTree) -> dict[Path, Any] | None:
    """The leaves that the mask takes. None if it went by something that only `init` saw."""
    if not callable(mask) or isinstance(mask, Selection):
        return by_path(apply_mask(mask, params))
    if hasattr(params, "flat_state"):  # NNX shows the types of its variables to `init` alone.
        return None
    try:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), result_type(x)), params)
        return by_path(apply_mask(mask, shapes))
    except (TypeError, AttributeError):  # It looks at the values, which have changed since.
        return None
