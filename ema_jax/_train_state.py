"""Flax's `TrainState`, with the average one attribute away."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import ArrayLike

from ema_jax._base import PyTree, scalar_beside
from ema_jax._core import ema_init
from ema_jax._optax import drop_in, follow, read_state, restarted, set_ema
from ema_jax._state import ParamsEmaState


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, plus the average and the model's other collections.

    Attributes:
        collections: The live collections other than `params`, such as `batch_stats`.
        ema_collections: The averages of those that are averaged.

    >>> import ema_jax
    >>> tx = optax.chain(optax.sgd(1.0), ema_jax.ema(0.5, dynamic=False))
    >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(1)}, tx=tx)
    >>> state.apply_gradients(grads={"w": -jnp.ones(1)}).ema_params
    {'w': Array([0.5], dtype=float32)}
    """

    # Keyword-only, so that a subclass can add fields with no default.
    collections: dict[str, PyTree] = struct.field(default_factory=dict, kw_only=True)
    ema_collections: dict[str, PyTree] = struct.field(default_factory=dict, kw_only=True)
    ema_name: str | None = struct.field(pytree_node=False, default=None, kw_only=True)
    check_order: bool = struct.field(pytree_node=False, default=True, kw_only=True)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Any,
        params: PyTree,
        tx: optax.GradientTransformation,
        collections: Mapping[str, PyTree] | None = None,
        ema_collections: Iterable[str] | Callable[[PyTree], PyTree] = ("batch_stats",),
        ema_name: str | None = None,
        check_order: bool = True,
        **kwargs: Any,
    ) -> Self:
        """A new state. Refuses a `tx` with no average, or a misplaced one.

        Args:
            apply_fn: Usually `model.apply`.
            params: The weights.
            tx: An optax chain that ends in `ema`.
            collections: The model's other collections, by name.
            ema_collections: Which of them to average at the weights' rate: their names, or a
                mask such as `select("batch_stats/encoder/*")`. The rest are read live.
            ema_name: Which average to read, where `tx` has several.
            check_order: Whether to refuse an average that is misplaced in its chain.
            **kwargs: A subclass's own fields.
        """
        collections = dict(collections or {})
        if "params" in collections:
            raise ValueError("`collections` holds 'params'. Pass the weights as `params` alone.")
        state = super().create(
            apply_fn=apply_fn,
            params=params,
            tx=tx,
            collections=collections,
            ema_collections=_first_averages(collections, ema_collections),
            ema_name=ema_name,
            check_order=check_order,
            **kwargs,
        )
        state._ema_state()
        return state.replace(step=scalar_beside(params, 0, jnp.int32))

    def apply_gradients(
        self, *, grads: PyTree, collections: Mapping[str, PyTree] | None = None, **kwargs: Any
    ) -> Self:
        """Takes an optimizer step, which advances the average.

        Args:
            grads: Gradients, shaped like `params`.
            collections: The collections that the forward pass mutated. The others are kept.
            **kwargs: Other fields to replace.
        """
        if unknown := sorted(set(collections or {}) - set(self.collections)):
            raise ValueError(
                f"The state has no collection {unknown[0]!r}. "
                "Give its first value to TrainState.create(collections=...)."
            )
        live = {**self.collections, **(collections or {})}
        state = super().apply_gradients(grads=grads, collections=live, **kwargs)
        if not self.ema_collections:
            return state
        averages = follow(
            self.ema_collections,
            {name: live[name] for name in self.ema_collections},
            self._ema_state().ema_step,
            state._ema_state()._replace(ema_params=None),
        )
        return state.replace(ema_collections=averages)

    @property
    def ema_params(self) -> PyTree:
        """The averaged weights: a drop-in for `params`."""
        average = self._ema_state().ema_params
        if _has_fp8(self.params):
            average = {"params": average, OVERWRITE_WITH_GRADIENT: None}
        return drop_in(average, self.params)

    @property
    def variables(self) -> dict[str, PyTree]:
        """The live weights and collections, as `apply_fn` takes them."""
        return self._variables(self.params, self.collections)

    @property
    def ema_variables(self) -> dict[str, PyTree]:
        """The averaged weights and collections: a drop-in for `variables`."""
        averages = dict.fromkeys(self.collections) | self.ema_collections
        return self._variables(self.ema_params, drop_in(averages, self.collections))

    def set_ema(self, variables: Mapping[str, PyTree], *, step: ArrayLike) -> Self:
        """Restarts the average from `variables`, with its schedule at `step`.

        The live variables and `self.step` stay as they are.
        """
        if missing := [name for name in ("params", *self.ema_collections) if name not in variables]:
            raise ValueError(
                f"`variables` has no {missing[0]!r}. Pass a dict shaped like `state.variables`."
            )
        opt_state = set_ema(
            self.opt_state,
            variables["params"],
            step=step,
            name=self.ema_name,
            check_order=self.check_order,
        )
        averages = restarted(self.ema_collections, {n: variables[n] for n in self.ema_collections})
        return self.replace(opt_state=opt_state, ema_collections=averages)

    def _variables(self, params: PyTree, collections: dict[str, PyTree]) -> dict[str, PyTree]:
        if "batch_stats" not in collections and jax.tree.leaves(getattr(self, "batch_stats", None)):
            raise ValueError(
                "This state keeps `batch_stats` in a field of its own, so its variables would lack "
                "them. Drop the field, and pass collections={'batch_stats': ...} to `create` and "
                "`apply_gradients`."
            )
        return {**(params if _has_fp8(params) else {"params": params}), **collections}

    def _ema_state(self) -> ParamsEmaState:
        return read_state(self.opt_state, self.ema_name, self.check_order)


def _first_averages(collections: dict[str, PyTree], chosen: Any) -> dict[str, PyTree]:
    if not callable(chosen):
        names = {chosen} if isinstance(chosen, str) else set(chosen)
        # 'batch_stats' is the default, and many models have none.
        if unknown := sorted(names - {"batch_stats", *collections}):
            raise ValueError(
                f"`ema_collections` names {unknown[0]!r}, but `collections` has only "
                f"{sorted(collections)}. For part of a collection, pass ema_jax.select(...)."
            )
        chosen = {name: name in names for name in collections}
    averages = ema_init(collections, mask=chosen)
    return {name: tree for name, tree in averages.items() if jax.tree.leaves(tree)}


def _has_fp8(params: PyTree) -> bool:
    """Under fp8, `params` holds two collections, and the optimizer sees the inner 'params'."""
    return isinstance(params, Mapping) and OVERWRITE_WITH_GRADIENT in params
