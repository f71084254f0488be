"""Flax NNX: the averaged model, and an optimizer that averages `BatchStat` too."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import flax
import jax
import optax
from jax.typing import ArrayLike

from ema_jax import _batch_stats
from ema_jax._collections import copy_old_values, follow, starts_now
from ema_jax._devices.placement import fresh_copy, without_gradient
from ema_jax._ema import ema_init
from ema_jax._lookup import are_the_same_average, has_ema, read_state, substitute_average
from ema_jax._migrate.migrate import choose_ema_name, migrate_with_names
from ema_jax._paths import Path, PyTree, unwrapped_path
from ema_jax._restart import restart_from, set_ema, statistics_under
from ema_jax._start import is_unstarted
from ema_jax._state import ParamsEmaState
from ema_jax._trees import by_path, is_flax_wrapper, map_leaves, unwrapped

try:
    from flax import nnx
except (AttributeError, ImportError, TypeError) as error:
    # NNX builds on experimental parts of JAX, so a new JAX may break it, as 0.12.2 does.
    raise ImportError(
        f"Flax {flax.__version__} cannot import NNX with JAX {jax.__version__} ({error}). The rest "
        'of ema_jax works. For a pair that does, run in the checkout: pip install ".[nnx]"'
    ) from error

__all__ = ["Optimizer", "ema_model", "migrate", "recompute_batch_stats", "restart"]

Model = TypeVar("Model", bound=nnx.Module)


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, which also averages other variables at the weights' rate.

    To average the weights alone, `nnx.Optimizer` is enough.

    Args:
        model: The model to train.
        tx: An optax chain that ends in `ema`.
        wrt: The variables to train.
        ema_collections: A filter for the other variables to average. The rest are read live.
        ema_name: Which average they follow, where `tx` has several.
        check_order: Whether to refuse an average that is misplaced in its chain.
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        wrt: Any,
        ema_collections: Any = nnx.BatchStat,
        ema_name: str | None = None,
        check_order: bool = True,
    ) -> None:
        super().__init__(model, tx, wrt=wrt)
        self.ema_filter = nnx.All(ema_collections, nnx.Not(wrt))
        self.ema_name = ema_name
        self.check_order = check_order
        self._ema_state()  # Raises if there is no average, or a misplaced one.
        averages = ema_init(self._followed(model))
        self.ema_collections = nnx.data(jax.tree.map(nnx.OptState, averages))

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: Any) -> optax.Updates:
        """Takes an optimizer step, which advances the averages."""
        before = self._ema_state()
        starts = starts_now(self.opt_state, before)
        updates = super().update(model, grads, **kwargs)
        after = self._ema_state()._replace(ema_params=None)
        # The forward pass has changed the statistics already, so their average starts from those.
        live = self._followed(model)
        averages = follow(
            _as_pure(self.ema_collections), live, live, starts, before.ema_step, after
        )
        nnx.update(self.ema_collections, averages)
        return updates

    def set_ema(self, model: nnx.Module, *, step: int) -> None:
        """Restarts the averages from `model`, with the schedule at `step`."""
        restart(model, self, step=step)

    def _ema_state(self) -> ParamsEmaState:
        return read_state(self.opt_state, self.ema_name, self.check_order)

    def _follows(self, name: str | None) -> bool:
        """Whether the averaged statistics belong to the average of that name."""
        return are_the_same_average(self.opt_state, self.ema_name, name)

    def _followed(self, model: nnx.Module) -> PyTree:
        return _as_pure(nnx.state(model, self.ema_filter))


def restart(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    *,
    step: ArrayLike | None = None,
    mask: PyTree = None,
    name: str | None = None,
) -> None:
    """Restarts the average from `model`, in place. The rest of the optimizer stays as it is.

    Call it after replacing weights in mid-run, or the average would still hold the old ones.

    Args:
        model: The model to restart from. Its variables are copied.
        optimizer: An `nnx.Optimizer` whose chain ends in `ema`, or this module's `Optimizer`, whose
            averaged statistics restart too.
        step: As for `ema_jax.set_ema`.
        mask: As for `ema_jax.set_ema`. The statistics of the layers that it takes restart too.
        name: Which entry of an `optax.named_chain`, where there are several averages.
    """
    _check_optimizer(optimizer)
    name = name or getattr(optimizer, "ema_name", None)
    check_order = getattr(optimizer, "check_order", True)
    params = nnx.state(model, optimizer.wrt)
    old_state = _as_pure(optimizer.opt_state)
    opt_state = set_ema(old_state, params, step=step, mask=mask, name=name, check_order=check_order)
    if isinstance(optimizer, Optimizer) and optimizer._follows(name):
        live = optimizer._followed(model)
        averages = restart_from(
            _as_pure(optimizer.ema_collections),
            live,
            chosen=statistics_under(mask, params, live),
            unstarted=is_unstarted(optimizer._ema_state()),
        )
        nnx.update(optimizer.ema_collections, averages)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))


def ema_model(
    model: Model,
    optimizer: nnx.Optimizer,
    *,
    name: str | None = None,
    check_order: bool = True,
    share: bool = False,
) -> Model:
    """A separate model with the averaged weights. By default it shares no array with `model`.

    Variable types, tied weights and the train or eval mode are kept. What is not averaged, such
    as frozen weights and Dropout's keys, is copied from `model`. No gradient flows through it.

    Args:
        model: The live model.
        optimizer: An `nnx.Optimizer` whose chain ends in `ema`, or this module's `Optimizer`.
        name: Which entry of an `optax.named_chain`, where there are several averages.
        check_order: Whether to refuse an average that is misplaced in its chain.
        share: Use `model`'s own arrays for what is not averaged, such as LoRA's frozen base. The
            result then lasts until `model` is donated.
    """
    if isinstance(optimizer, Optimizer):
        name = name or optimizer.ema_name
        check_order = check_order and optimizer.check_order
    state = read_state(optimizer.opt_state, name, check_order)
    unstarted = is_unstarted(state)
    averages: dict[Path, Any] = {}
    if isinstance(optimizer, Optimizer) and jax.tree.leaves(optimizer.ema_collections):
        if not optimizer._follows(name):
            raise ValueError(
                f"The averaged statistics belong to another average than {name!r}. Take its "
                "weights alone: `other = nnx.clone(model)`, and `nnx.update(other, "
                f"ema_jax.ema_params(optimizer.opt_state, nnx.state(model, optimizer.wrt), "
                f"name={name!r}))`. Then give it statistics with ema_jax.nnx.recompute_batch_stats."
            )
        live = optimizer._followed(model)
        averages |= by_path(substitute_average(optimizer.ema_collections, live, unstarted))
    params = nnx.state(model, optimizer.wrt)
    averaged = by_path(substitute_average(state.ema_params, params, unstarted))
    averages |= {path: averaged[path] for path in by_path(state.ema_params)}
    return _copy_model(model, averages, share)


def migrate(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    tx: optax.GradientTransformation,
    *,
    step: ArrayLike | None = None,
    average: PyTree = None,
) -> nnx.Optimizer:
    """A new optimizer that goes on from `optimizer` with the averages of `tx`.

    It is this module's `Optimizer`, or Flax's if `tx` has no average. It shares the old one's
    arrays, so stop using that.

    Args:
        model: The model, as it is now.
        optimizer: Flax's `nnx.Optimizer`, or this module's.
        tx: The same optimizer, with the new averages.
        step: As for `ema_jax.migrate`.
        average: An average that other code kept: a model, or its state, such as an `nnx.EMA`'s
            `params`. It must hold the trained variables. Its `BatchStat`s are taken too, if it has
            them, and its other variables are ignored.
    """
    _check_optimizer(optimizer)
    if isinstance(average, nnx.Module):
        average = nnx.state(average)
    old_state = _as_pure(optimizer.opt_state)
    params = nnx.state(model, optimizer.wrt)
    trained_average = _without_untrained(average, model, optimizer.wrt)
    state, new_names = migrate_with_names(old_state, tx, params, step, trained_average)

    # An optimizer calls `tx.init`, which would allocate the moments a second time.
    ready_tx = optax.GradientTransformation(lambda params: state, tx.update)
    if has_ema(state, check_order=False):
        old_name = getattr(optimizer, "ema_name", None)
        name, is_kept = choose_ema_name(state, old_name, new_names, old_state)
        options: dict[str, Any] = {"ema_name": name}
        if isinstance(optimizer, Optimizer):  # Flax's own optimizer has no options to keep.
            options["ema_collections"] = optimizer.ema_filter
            options["check_order"] = optimizer.check_order
        new = Optimizer(model, ready_tx, wrt=optimizer.wrt, **options)
        old_averages = getattr(optimizer, "ema_collections", None) if is_kept else average
        averages = copy_old_values(_as_pure(new.ema_collections), old_averages)
        nnx.update(new.ema_collections, averages)
    else:
        new = nnx.Optimizer(model, ready_tx, wrt=optimizer.wrt)
    new.tx = tx
    new.step[...] = optimizer.step[...]
    return new


def _check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"`optimizer` must be an nnx.Optimizer, but is a {type(optimizer).__name__}."
        )


def _without_untrained(average: PyTree, model: nnx.Module, wrt: Any) -> PyTree:
    """`average`, with a placeholder for each of the model's variables that is not trained."""
    untrained = by_path(nnx.state(model, nnx.Not(wrt)))

    def keep_if_trained(path: Path, leaf: Any) -> Any:
        if path in untrained or unwrapped_path(path) in untrained:
            return None
        return leaf

    return map_leaves(keep_if_trained, average)


def recompute_batch_stats(
    apply: Callable[[Model, Any], Any], model: Model, batches: Iterable[Any]
) -> Model:
    """A separate model with fresh BatchNorm statistics, as `ema_jax.recompute_batch_stats` gives.

    Args:
        apply: `apply(model, batch)` runs a forward pass. Layers in eval mode are left as they are.
        model: Usually the result of `ema_model`.
        batches: The data, read once.
    """
    scratch = _copy_model(model, {})

    def forward(statistics: PyTree, batch: Any) -> PyTree:
        # A copy, since `apply` may donate the model.
        nnx.update(scratch, jax.tree.map(fresh_copy, statistics))
        apply(scratch, batch)
        return _as_pure(nnx.state(scratch, nnx.BatchStat))

    statistics = _as_pure(nnx.state(model, nnx.BatchStat))
    fresh = _batch_stats.recompute_batch_stats(forward, statistics, batches)
    return _copy_model(model, by_path(fresh))


def _as_pure(tree: PyTree) -> PyTree:
    """The arrays, out of their variables."""
    # `nnx.as_pure` does this too, but only from Flax 0.12.7 on.
    return jax.tree.map(unwrapped, tree, is_leaf=is_flax_wrapper)


def _copy_model(model: Model, replacements: dict[Path, Any], share: bool = False) -> Model:
    """A separate model, with `replacements` for some of its arrays.

    The arrays are copied, so that donating the live model or the optimizer cannot delete them.
    """

    def copy(path: Path, leaf: Any) -> Any:
        leaf = replacements.get(path, leaf)
        if isinstance(leaf, jax.Array) and (path in replacements or not share):
            leaf = fresh_copy(leaf)
        return without_gradient(leaf)

    structure, state = nnx.split(model)
    copies = map_leaves(copy, state)
    return nnx.merge(structure, jax.tree.map(_as_mutable_as, state, copies))


def _as_mutable_as(original: Any, value: Any) -> Any:
    """`value` in a new variable or `jax.Ref`, if `original` is one that JAX takes for a leaf."""
    if is_flax_wrapper(original):  # It has hijax=True.
        return original.var_type(value, **original.get_metadata())
    return jax.new_ref(value) if isinstance(original, jax.Ref) else value
