"""Choosing one of the averages that a checkpoint's labels list, and judging whether to trust it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ema_jax._chains import fields, one_average, several
from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, Model
from ema_jax._files.formats import ORBAX
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.choosing import with_statistics
from ema_jax._files.layout.labels import Copy
from ema_jax._paths import Path, flattened, prefixes, unwrapped_path


class Averaged(NamedTuple):
    """A stored average, and the raw model that it is of, if that is known."""

    average: Copy
    raw: Model | None
    checkpoint: Checkpoint

    def model(self) -> Model:
        """The raw model with the average in its place, or else the average alone."""
        if self.raw is not None:
            return self.raw.replaced(self.average.stand_ins)
        origins = {path: array.stored_path for path, array in self.average.arrays.items()}
        return self.checkpoint.view(origins, [self.average.branch])


def averages_of(model: Model) -> list[Copy]:
    """The stored averages of a model's weights, but for a Tracker's."""
    return [
        average
        for average in model.checkpoint.layout.averages
        if not average.is_snapshot
        and average.weights is not None
        and any(x.stored_path in model.paths for x in average.weights.floats.values())
    ]


def counterparts_of(model: Model) -> list[Copy]:
    """Every branch with the shape of a model, for a user who knows that one is its average."""
    layout = model.checkpoint.layout
    return [Copy.of(*pair) for pair in layout.mirrors.counterparts(model.branches[0])]


def raw_model(checkpoint: Checkpoint) -> Model | None:
    """The trained weights. A file that is taken whole may be a train state, and hold more."""
    layout = checkpoint.layout
    choice = layout.raw_model
    if choice and layout.root.is_one_model and not layout.hidden:
        weights = layout.root.subtrees(conventions.WEIGHTS)
        if len(weights) == 1 and (layout.root.has(conventions.TRAIN_STEP) or layout.has_optimizer):
            choice = with_statistics(weights[0])
    return checkpoint.chosen(choice) if choice else None


def raw_weights_apart(model: Model) -> list[Branch]:
    """The trained weights of a model that its trainer saved apart for serving, as openpi does."""
    layout = model.checkpoint.layout
    if not layout.raw_model or layout.raw_model == layout.model:
        return []
    return [x.branch for x in counterparts_of(model) if x.branch in layout.raw_model.values()]


def all_averages(checkpoint: Checkpoint) -> list[Averaged]:
    """Each stored average but a Tracker's, with the model that it is of."""
    raw = raw_model(checkpoint)
    found = []
    for average in checkpoint.layout.averages:
        if average.is_snapshot:
            continue
        model = None
        if average.weights is not None and average.stand_ins:
            weights, copy = next(iter(average.stand_ins.items()))
            if raw is not None and weights in raw.paths and copy not in raw.paths:
                model = raw
            else:
                group = checkpoint.layout.group_of[weights].branch
                model = checkpoint.chosen(
                    {(): group if average.weights.lies_in(group) else average.weights}
                )
        found.append(Averaged(as_read(average, checkpoint), model, checkpoint))
    return found


def the_average(checkpoint: Checkpoint, item: str | None) -> Averaged:
    """The one stored average. `item` names it, or the weights that it is of."""
    found = all_averages(checkpoint)
    if item is not None:
        found = _named_by(item, checkpoint, found)
    elif found:
        main = checkpoint.layout.raw_model
        found = [x for x in found if x.raw and main and x.raw.branches[0] in main.values()] or found
    elif _is_an_average_itself(checkpoint):
        model = checkpoint.model()
        return Averaged(Copy(model.branches[0], None, {}, {}), model, checkpoint)
    if not found:
        raise _no_average(checkpoint, item)
    names = list(dict.fromkeys(each.average.name for each in found))
    if len(names) > 1:
        raise ValueError(
            f"{checkpoint.path} holds several averages: {', '.join(map(repr, names))}. Choose one "
            "with --item or, for load_ema, with `name=`."
        )
    if len(found) > 1:  # It fits several models equally well.
        return found[0]._replace(raw=None)
    return found[0]


def _is_an_average_itself(checkpoint: Checkpoint) -> bool:
    """As `model.ema.safetensors` is. A train state holds raw weights, whatever it is called."""
    layout = checkpoint.layout
    is_training = layout.root.has_step or layout.has_optimizer
    return conventions.names_an_average(checkpoint.path.name) and not is_training


def _named_by(item: str, checkpoint: Checkpoint, found: list[Averaged]) -> list[Averaged]:
    named = checkpoint.model(item)
    branch = named.branches[0]

    def lies_within(average: Copy) -> bool:
        return all(array.stored_path in named.paths for array in average.arrays.values())

    if itself := [each for each in found if each.average.branch is branch]:
        return itself
    if within := [each for each in found if lies_within(each.average)]:
        return within
    if not conventions.names_an_average(item):
        # The user has said that this is a model, even if it is one layer or part of a larger one.
        labelled = {average.branch for average in checkpoint.layout.averages}
        unlabelled = [
            each
            for each in _outside_optimizers(counterparts_of(named), checkpoint)
            if each.branch not in labelled and conventions.names_an_average(each.name)
        ]
        if averages := averages_of(named) or unlabelled:
            return [Averaged(each, named, checkpoint) for each in averages]
    # The user knows a counterpart of the raw weights for their average, as openpi's `params` is.
    raw = raw_model(checkpoint)
    same_shape = counterparts_of(raw) if raw else []
    return [Averaged(each, raw, checkpoint) for each in same_shape if lies_within(each)]


def _outside_optimizers(copies: list[Copy], checkpoint: Checkpoint) -> list[Copy]:
    averaged = checkpoint.layout.averaged
    return [copy for copy in copies if not averaged.isdisjoint(copy.stand_ins.values())]


def _no_average(checkpoint: Checkpoint, item: str | None) -> ValueError:
    raw = raw_model(checkpoint)
    problem = f"{checkpoint.path} holds no average" + (f" at or of {item!r}" if item else "")
    if same_shape := _outside_optimizers(counterparts_of(raw) if raw else [], checkpoint):
        return ValueError(
            f"{problem} by that name. These branches have the shape of the weights: "
            f"{', '.join(repr(each.name) for each in same_shape)}. If one is the average, pass it "
            "as --item, or to checkpoint.load(path, item=...)."
        )
    branches = checkpoint.layout.root.descendants()
    named = next((x for x in branches if conventions.names_an_average(x.key)), None)
    if item is None and named is not None and named.leaf is not None and "." in named.key:
        return ValueError(
            f"{problem} that can be taken alone: a dot in a key, as in {named.name!r}, makes no "
            "branch. Drop --ema, or use checkpoint.load, to take all of its keys."
        )
    if item is None and named is not None:
        return ValueError(
            f"{problem}: {named.name!r} is named as one, but is one layer, has other leaves than "
            "the weights, or averages their updates. To read it as it is, pass it as --item "
            "without --ema, or to checkpoint.load(path, item=...)."
        )
    return ValueError(
        f"{problem}: no branch has the shape of the weights and ema, average or averaging in its "
        "name. To read the weights, use checkpoint.load, or drop --ema."
    )


def masked_paths(average: Copy) -> list[Path]:
    """Where a mask left weights out of an average of `ema`'s. Only Orbax stores a None there."""
    trees = [flattened(fields(state.state)["ema_params"]) for state in average.states]
    paths = {unwrapped_path(path) for tree in trees for path, x in tree.items() if x is None}
    # Under optax.partition, one part leaves out what another holds.
    return sorted(paths - {prefix for path in average.arrays for prefix in prefixes(path)})


def live_arrays(average: Copy, checkpoint: Checkpoint) -> dict[Path, Branch]:
    """The raw weights that an average of `ema`'s was given, with those that its mask left out."""
    if average.weights is None:
        return {}
    arrays = average.weights.arrays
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
    counter = next(iter(state.children[field].arrays.values()))
    return checkpoint.stored.leaves[counter.stored_path].read().flat[0].item()


def doubts_of(average: Copy, checkpoint: Checkpoint) -> Iterator[str]:
    """Why a stored average may not be what its run meant it to be."""
    if average.doubt:
        yield average.doubt


def as_read(average: Copy, checkpoint: Checkpoint) -> Copy:
    """Before its first update, an average of `ema`'s stands for the weights beside it."""
    state = average.branch.parent
    if not average.states or not (state and state.has("ema_rate")):
        return average
    step, rate = (counter_of(average, x, checkpoint) for x in ("ema_step", "ema_rate"))
    if step or np.signbit(rate):  # A rate of -0.0 marks an average that was set on purpose.
        return average
    return dataclasses.replace(average, stand_ins={raw: raw for raw in average.stand_ins})
