"""Choosing one of the averages that a checkpoint's labels list, and reading it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ema_jax._chains import check_places, fields, one_average, several
from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.formats import ORBAX
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.labels.branches import Branch, mirrors_of, stand_ins
from ema_jax._files.labels.copies import is_optax_ema
from ema_jax._files.labels.layout import Copy, Layout
from ema_jax._files.models import (
    Model,
    default_branches,
    model_of,
    named_branch,
    one_model,
    view,
    with_statistics,
)
from ema_jax._paths import Path, flattened, name_of, prefixes, unwrapped_path


def averaged_model(checkpoint: Checkpoint, item: str | None) -> Model:
    """The raw model with its stored average in its place, or else that average alone.

    `item` names the average, or the weights that it is of.
    """
    layout = checkpoint.layout
    if item is None and _is_an_export(checkpoint):
        return dataclasses.replace(one_model(checkpoint, ""), scope=layout.root)
    named = None if item is None else named_branch(checkpoint, item)
    average, *alike = _fitting_averages(checkpoint, named) or _refuse_none(checkpoint, item)
    if len(names := dict.fromkeys(repr(each.name) for each in (average, *alike))) > 1:
        raise ValueError(
            f"{checkpoint.path} holds several averages: {', '.join(names)}. Choose one with "
            "--item or, for load_ema, with `name=`."
        )
    if named is None or not named.lies_in(average.branch):  # Then it is not taken as it is stored.
        _check_is_usable(average, checkpoint)
    if alike or average.weights is None:  # It fits several models equally well, or none.
        origins = {key: array.stored_path for key, array in average.arrays.items()}
        return dataclasses.replace(view(checkpoint, origins, [average.branch]), average=average)
    if average.statistics:
        check_owns_statistics(average, layout)
    names_weights = named is not None and named.lies_in(_weights_around(layout, average.weights)[0])
    branches = [named] if named and names_weights else variables_of(layout, average.weights)
    return with_average(model_of(checkpoint, branches), average)


def with_average(model: Model, average: Copy, *, with_statistics: bool = True) -> Model:
    """A model that reads this average. Before its first update, that stands for the raw weights."""
    pairs = (average.statistics if with_statistics else {}) | average.stand_ins
    return model.reading(average, {} if is_unstarted(average, model.checkpoint) else pairs)


def is_unstarted(average: Copy, checkpoint: Checkpoint) -> bool:
    if not average.states or "ema_rate" not in fields(average.states[0].state):
        return False
    step, rate = (counter_of(average, field, checkpoint) for field in ("ema_step", "ema_rate"))
    return step == 0 and not np.signbit(rate)  # A rate of -0.0 marks one that was set on purpose.


def variables_of(layout: Layout, weights: Branch) -> list[Branch]:
    """The whole model that these weights are in, with its statistics."""
    first, *others = _weights_around(layout, weights)
    return [*with_statistics(first), *others]


def _weights_around(layout: Layout, weights: Branch) -> list[Branch]:
    around = [x for x in layout.models if weights.lies_in(x) and not x.is_folder]
    return around or [x for x in layout.models if x.parent is weights] or [weights]


def _is_an_export(checkpoint: Checkpoint) -> bool:
    is_named_so = checkpoint.path.name.endswith(".ema.safetensors")
    return is_named_so and "ema_step" in checkpoint.stored.metadata


def _fitting_averages(checkpoint: Checkpoint, named: Branch | None) -> list[Copy]:
    layout = checkpoint.layout
    averages = [each for each in layout.averages if not each.is_snapshot]
    raw = default_branches(layout, raw=True)
    if named is None:
        return [x for x in averages if raw and x.weights and x.weights.lies_in(raw[0])] or averages
    if within := [x for x in averages if x.branch.lies_in(named)]:
        return within
    if of_it := [x for x in averages if x.weights and x.weights.lies_in(named)]:
        return of_it
    # The user knows a mirror of the raw weights for their average, as openpi's `params` is.
    return [x for x in counterparts_of(raw[0]) if x.branch.lies_in(named)] if raw else []


def _check_is_usable(average: Copy, checkpoint: Checkpoint) -> None:
    check_places(list(average.states))
    if average.branch.parent and is_optax_ema(average.branch.parent):
        raise ValueError(
            f"{average.name!r} in {checkpoint.path} is a state of optax.ema, which starts from "
            "zero, and may average the updates. For the weights, restore it and call "
            "optax.tree.bias_correction(state.ema, decay, state.count). To take it as it is "
            f"stored, pass --item {average.name} or name={average.name!r}."
        )


def check_owns_statistics(average: Copy, layout: Layout) -> None:
    """Those of `ema_collections` follow the run's `ema_name`, which no checkpoint records."""
    others = [
        name_of(each.states[0].names)
        for each in layout.averages
        if each.states and each.weights is average.weights and each.branch is not average.branch
        if not each.is_snapshot and "ema_switch" not in each.branch.path
    ]
    if others and average.states:
        raise ValueError(
            f"The averaged statistics belong to the run's `ema_name`, which may be {others[0]!r}, "
            f"not {name_of(average.states[0].names)!r}. Take the weights alone, with --item "
            f"{average.name} and no --ema, or without `collections=True`, and then call "
            "recompute_batch_stats. If they do belong to it, pass load_ema check_order=False."
        )


def _refuse_none(checkpoint: Checkpoint, item: str | None) -> list[Copy]:
    problem = f"{checkpoint.path} holds no average" + (f" at or of {item!r}" if item else "")
    check_not_schedule_free(checkpoint)
    if any(isinstance(part.stored, OpenedKeras) for part in checkpoint.stored.walk()):
        raise ValueError(
            f"{problem} that can be read: Keras does not record which layer each variable of "
            "use_ema belongs to. Load the file in Keras, call "
            "model.optimizer.finalize_variable_values(model.trainable_weights), and save it again."
        )
    raw = default_branches(checkpoint.layout, raw=True)
    group_of = checkpoint.layout.group_of
    same_shape = [
        repr(each.name)
        for each in (counterparts_of(raw[0]) if raw else [])
        if group_of[each.branch.arrays[0].stored_path].role != "optimizer"
    ]
    if same_shape:
        raise ValueError(
            f"{problem} by that name. These branches have the shape of the weights: "
            f"{', '.join(same_shape)}. If one is the average, pass it as --item, or to "
            "checkpoint.load(path, item=...)."
        )
    raise ValueError(
        f"{problem}: no branch has the shape of the weights and ema, average or averaging in its "
        "name. To read the weights, or a file that is an average already, use checkpoint.load or "
        "drop --ema."
    )


def check_not_schedule_free(checkpoint: Checkpoint) -> None:
    optimizers = (group.branch for group in checkpoint.layout.groups if group.role == "optimizer")
    states = (node for optimizer in optimizers for node in optimizer.descendants())
    if any(conventions.SCHEDULE_FREE.library(node.children) for node in states if node.children):
        weights = next(iter(checkpoint.layout.models), checkpoint.layout.root).name
        raise ValueError(
            f"{checkpoint.path} was trained with optax's schedule_free, so its weights are not the "
            "point to evaluate. That one is an average already: restore the last state, and call "
            "optax.contrib.schedule_free_eval_params(opt_state, params). To take the weights as "
            f"they are stored, pass --item {weights} or item={weights!r}."
        )


def averages_of(model: Model) -> list[Copy]:
    """The stored averages of a model's weights, but for a Tracker's."""
    return [
        average
        for average in model.checkpoint.layout.averages
        if not average.is_snapshot and not model.keys.keys().isdisjoint(average.stand_ins)
    ]


def counterparts_of(weights: Branch) -> list[Copy]:
    """Every mirror of some weights, for a user who knows that one is their average."""
    return [Copy(copy, raw, stand_ins(copy, raw)) for copy, raw in mirrors_of(weights)]


def masked_paths(average: Copy) -> list[Path]:
    """Where a mask left weights out of an average of `ema`'s. Only Orbax stores a None there."""
    trees = [flattened(fields(state.state)["ema_params"]) for state in average.states]
    paths = {unwrapped_path(path) for tree in trees for path, x in tree.items() if x is None}
    # Under optax.partition, one part leaves out what another holds.
    return sorted(paths - {prefix for path in average.arrays for prefix in prefixes(path)})


def live_arrays(average: Copy, checkpoint: Checkpoint) -> dict[Path, Branch]:
    """The raw weights that an average of `ema`'s was given, with those that its mask left out."""
    arrays = average.weights.spelled() if average.weights else {}
    if not any(part.stored.format is ORBAX for part in checkpoint.stored.walk()):
        return arrays
    seen = {*average.arrays, *masked_paths(average)}
    return {path: array for path, array in arrays.items() if not seen.isdisjoint(prefixes(path))}


def own_average(averages: Sequence[Copy], name: str | None, check_order: bool) -> Copy:
    """The one among some averages of `ema`'s that `name` stands for."""
    states = {state.path: state for average in averages for state in average.states}
    found = one_average(list(states.values()), name, check_order)
    paths = {state.path for state in found}
    chosen = [each for each in averages if each.states[0].path in paths]
    if len({each.branch for each in chosen}) > 1:
        raise several(found)
    return chosen[0]


def counter_of(average: Copy, field: str, checkpoint: Checkpoint) -> Any:
    """`ema_step` or `ema_rate` of an average that `ema` keeps."""
    state = average.branch.parent
    assert state is not None
    counter = state.children[field].arrays[0]
    return checkpoint.stored.leaves[counter.stored_path].read().flat[0].item()
