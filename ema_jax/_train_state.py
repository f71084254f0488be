"""Flax's `TrainState`, with the average one attribute away."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import ArrayLike

from ema_jax._collections import copy_old_values, follow, starts_now
from ema_jax._devices.placement import placed_like, scalar_beside
from ema_jax._ema import ema_init
from ema_jax._lookup import are_the_same_average, read_state, substitute_average
from ema_jax._mask import mask_from_paths
from ema_jax._migrate.migrate import choose_ema_name, migrate_with_names
from ema_jax._paths import PyTree
from ema_jax._restart import restart_from, set_ema, statistics_under
from ema_jax._start import is_unstarted
from ema_jax._state import ParamsEmaState
from ema_jax._trees import by_path


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, plus the average and the model's other collections.

    Attributes:
        collections: The live collections other than `params`, such as `batch_stats`.
        ema_collections: The averages of those that are averaged.

    Examples:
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

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        # Flax writes each subclass's `__init__` and `replace` anew, so the check must be here.
        if "ema_params" in fields and "ema_params" not in cls.__dataclass_fields__:
            raise TypeError(
                "`ema_params` is no field: `tx` keeps the average, and `apply_gradients` updates "
                "it. Drop the argument. To go on from an average of your own, call "
                "state.set_ema({**state.variables, 'params': average}, step=state.step)."
            )
        return super().__new__(cls)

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
        state._ema_state()  # Raises if there is no average, or a misplaced one.
        return state.replace(step=scalar_beside(params, 0, jnp.int32))

    @classmethod
    def from_state(
        cls,
        state: train_state.TrainState,
        tx: optax.GradientTransformation,
        *,
        step: ArrayLike | None = None,
        average: PyTree = None,
        **options: Any,
    ) -> Self:
        """A state that goes on from `state` with the averages of `tx`, as `migrate` does.

        It keeps `state.step` and a subclass's own fields. A `batch_stats` field that this class
        lacks becomes a collection. Averaged collections are kept with the average that they follow.

        Args:
            state: Flax's `TrainState`, or ours. Not replicated for pmap.
            tx: The same optimizer, with the new averages.
            step: As for `migrate`.
            average: As for `migrate`. The default is the field `ema_params`, if `state` has one.
                The field that holds the average is dropped.
            **options: Those of `create`, where they change.
        """
        if jnp.ndim(state.step):
            # Replicas may differ, in their statistics and keys, so the caller chooses among them.
            raise ValueError(
                "This state is replicated, as for pmap: its step has the shape "
                f"{jnp.shape(state.step)}. Pass flax.jax_utils.unreplicate(state), and replicate "
                "the result with flax.jax_utils.replicate."
            )
        old_fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        old_opt_state = old_fields.pop("opt_state")
        run_step = old_fields.pop("step")
        old_name = old_fields.pop("ema_name", None)
        old_averages = old_fields.pop("ema_collections", None)
        arguments, average = cls._adopted_fields(old_fields, average)
        if old_averages is not None and "batch_stats" not in old_fields:
            arguments["ema_collections"] = functools.partial(mask_from_paths, by_path(old_averages))
        arguments |= options

        params = _trained_part(arguments["params"])
        opt_state, new_names = migrate_with_names(
            old_opt_state, tx, params, step, _trained_part(average)
        )
        name, is_kept = choose_ema_name(opt_state, old_name, new_names, old_opt_state)
        arguments.setdefault("ema_name", name)
        # `create` calls `tx.init`, which would allocate the moments a second time.
        arguments["tx"] = optax.GradientTransformation(lambda params: opt_state, tx.update)
        new = cls.create(**arguments)

        if is_kept and old_averages and are_the_same_average(opt_state, name, new.ema_name):
            new = new.replace(ema_collections=copy_old_values(new.ema_collections, old_averages))
        return new.replace(tx=tx, step=placed_like(run_step, new.step))

    @classmethod
    def _adopted_fields(
        cls, old_fields: dict[str, Any], average: PyTree
    ) -> tuple[dict[str, Any], PyTree]:
        """Another state's fields as arguments of `create`, and the average to start from."""
        own_names = {field.name for field in dataclasses.fields(cls)}
        arguments = {name: value for name, value in old_fields.items() if name in own_names}
        foreign = {name: value for name, value in old_fields.items() if name not in own_names}

        statistics = foreign.pop("batch_stats", None)
        if jax.tree.leaves(statistics):
            arguments["collections"] = {
                **arguments.get("collections", {}),
                "batch_stats": statistics,
            }
        ema_params = foreign.pop("ema_params", None)
        if average is None:
            average = ema_params

        for name, value in sorted(foreign.items()):
            if average is None or value is not average:
                raise ValueError(
                    f"`state` has the field {name!r}, which {cls.__name__} lacks. If it is an "
                    f"average of the weights, pass average=state.{name}. Otherwise call from_state "
                    "on a subclass of ema_jax.TrainState that has the field."
                )
        return arguments, average

    def apply_gradients(
        self, *, grads: PyTree, collections: Mapping[str, PyTree] | None = None, **kwargs: Any
    ) -> Self:
        """Takes an optimizer step, which advances the average.

        Args:
            grads: Gradients, shaped like `params`.
            collections: The collections that the forward pass mutated. The others are kept.
            **kwargs: Other fields to replace.
        """
        mutated = collections or {}
        if unknown := set(mutated) - set(self.collections):
            raise ValueError(
                f"The state has no collection {min(unknown)!r}. "
                "Give its first value to TrainState.create(collections=...)."
            )
        live = {**self.collections, **mutated}
        state = super().apply_gradients(grads=grads, collections=live, **kwargs)
        if not self.ema_collections:
            return state
        before = self._ema_state()
        averages = follow(
            self.ema_collections,
            {name: self.collections[name] for name in self.ema_collections},
            {name: live[name] for name in self.ema_collections},
            starts_now(self.opt_state, before),
            before.ema_step,
            state._ema_state()._replace(ema_params=None),
        )
        return state.replace(ema_collections=averages)

    @property
    def ema_params(self) -> PyTree:
        """The averaged weights: a drop-in for `params`."""
        state = self._ema_state()
        average = state.ema_params
        if _has_fp8(self.params):
            average = {"params": average, OVERWRITE_WITH_GRADIENT: None}
        return substitute_average(average, self.params, is_unstarted(state))

    @property
    def variables(self) -> dict[str, PyTree]:
        """The live weights and collections, as `apply_fn` takes them."""
        return self._variables(self.params, self.collections)

    @property
    def ema_variables(self) -> dict[str, PyTree]:
        """The averaged weights and collections: a drop-in for `variables`."""
        # A collection that is not averaged gets a placeholder, and so is read live.
        averages = dict.fromkeys(self.collections) | self.ema_collections
        averaged = substitute_average(averages, self.collections, is_unstarted(self._ema_state()))
        return self._variables(self.ema_params, averaged)

    def set_ema(
        self, variables: Mapping[str, PyTree], *, step: ArrayLike | None = None, mask: PyTree = None
    ) -> Self:
        """Restarts the average from `variables`, with `step` and `mask` as for `ema_jax.set_ema`.

        The mask is over `params`, and the statistics of the layers that it takes restart too. The
        live variables and `self.step` stay as they are.
        """
        for name in ("params", *self.ema_collections):
            if name not in variables:
                raise ValueError(
                    f"`variables` has no {name!r}. Pass a dict shaped like `state.variables`."
                )
        params = variables["params"]
        opt_state = set_ema(
            self.opt_state,
            params,
            step=step,
            mask=mask,
            name=self.ema_name,
            check_order=self.check_order,
        )
        unstarted = is_unstarted(self._ema_state())
        averages = {
            name: restart_from(
                average,
                variables[name],
                chosen=statistics_under(mask, params, variables[name]),
                unstarted=unstarted,
            )
            for name, average in self.ema_collections.items()
        }
        return self.replace(opt_state=opt_state, ema_collections=averages)

    def _variables(self, params: PyTree, collections: dict[str, PyTree]) -> dict[str, PyTree]:
        own_statistics = jax.tree.leaves(getattr(self, "batch_stats", None))
        if own_statistics and "batch_stats" not in self.collections:
            raise ValueError(
                "This state keeps `batch_stats` in a field of its own, so its variables would lack "
                "them. Drop the field, and pass collections={'batch_stats': ...} to `create` and "
                "`apply_gradients`."
            )
        if _has_fp8(params):
            return {**params, **collections}
        return {"params": params, **collections}

    def _ema_state(self) -> ParamsEmaState:
        return read_state(self.opt_state, self.ema_name, self.check_order)


def _first_averages(collections: dict[str, PyTree], chosen: Any) -> dict[str, PyTree]:
    """A first average of each collection that is `chosen`, by its name or by a mask."""
    if not callable(chosen):
        names = {chosen} if isinstance(chosen, str) else set(chosen)
        # 'batch_stats' is the default, and many models have none.
        if unknown := names - {"batch_stats", *collections}:
            raise ValueError(
                f"`ema_collections` names {min(unknown)!r}, but `collections` has only "
                f"{sorted(collections)}. For part of a collection, pass ema_jax.select(...)."
            )
        chosen = {name: name in names for name in collections}
    averages = ema_init(collections, mask=chosen)
    return {name: tree for name, tree in averages.items() if jax.tree.leaves(tree)}


def _has_fp8(params: PyTree) -> bool:
    """Whether `params` holds fp8's scales beside an inner 'params', which the optimizer sees.

    That is how Flax's own `TrainState` keeps those scales:
    https://github.com/google/flax/blob/main/flax/training/train_state.py.
    """
    return isinstance(params, Mapping) and OVERWRITE_WITH_GRADIENT in params


def _trained_part(params: PyTree) -> PyTree:
    """The part of `params` that the optimizer sees."""
    return params["params"] if _has_fp8(params) else params
