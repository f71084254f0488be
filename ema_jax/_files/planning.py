"""Turning a request and its inputs into a recipe. It reads their labels, and writes nothing."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, Model
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.labels import Copy, Layout
from ema_jax._files.mix.leaves import Leaf, are_equal
from ema_jax._files.mix.mix import Mix
from ema_jax._files.outputs import output_for
from ema_jax._files.recipe import Recipe, Request
from ema_jax._files.step_names import StepNumber
from ema_jax._files.stored_averages import Averaged, the_average
from ema_jax._paths import NoMatch, Path, matching, name_of

# Each input's model, and the paths in those that flags include and exclude.
_Taken: TypeAlias = tuple[list[Model], set[Path], set[Path]]


def plan(
    inputs: Sequence[Checkpoint],
    weights: Sequence[float] | None,
    request: Request,
    steps: Iterable[StepNumber | None] | None = None,
) -> Recipe:
    """The recipe for a weighted mean of checkpoints.

    Args:
        inputs: In order. The last gives all that is not averaged.
        weights: One for each, or None for a plain mean.
        request: What to take from them, and where it goes.
        steps: One for each, if they were chosen from a run.
    """
    shares = _shares(weights, len(inputs))
    output = None
    if request.output is not None:
        output = output_for(request.output, request.format, inputs[-1].stored, request.item)
    averages = _stored_averages(inputs, request.item) if request.ema else []
    copies = [each.average for each in averages]
    is_whole = output is not None and output.is_whole
    if is_whole:
        for each in averages:
            _check_weights_are_known(each)

    if is_whole and request.model_of is None and not (request.ema and request.item):
        models, included, excluded = _every_model(inputs, request, copies)
        places = models[-1].paths
        # Integers may change their shapes, as a data loader's state does.
        leaves = (pair for model in models for pair in model.leaves.items())
        copied = excluded | {path for path, leaf in leaves if not leaf.dtype.is_floating}
    else:
        models, included, excluded = _one_model(inputs, request, averages)
        if request.replaced is not None:
            copies = request.replaced(models[-1])
        places = _places_of(models[-1], copies[-1:] if averages else copies) if is_whole else None
        copied = excluded
    mix = Mix(models, shares[np.newaxis], copied=copied)
    known_steps = None if steps is None else list(steps)
    return Recipe(request, models, mix, output, places, copies, excluded, included, known_steps)


def _one_model(inputs: Sequence[Checkpoint], request: Request, averages: list[Averaged]) -> _Taken:
    if request.model_of is not None:
        models = [request.model_of(checkpoint) for checkpoint in inputs]
    elif request.ema:
        models = [each.model() for each in averages]
    else:
        models = [checkpoint.model(request.item) for checkpoint in inputs]
    models = _with_tied_weights(models)
    try:
        return models, *_flagged(models[-1].leaves, models[-1].leaves, request)
    except NoMatch as error:
        if len(models[-1].leaves) == len(inputs[-1].stored.leaves):
            raise
        raise ValueError(
            f"{error} Those are the paths within the one model that is taken. To reach the rest "
            "of the checkpoint, use --format same."
        ) from None


def _every_model(inputs: Sequence[Checkpoint], request: Request, averages: list[Copy]) -> _Taken:
    """Each model of the checkpoint, or of its branch `item`, is averaged with its counterparts."""
    last = inputs[-1]
    everything, in_models = _flag_paths(last, request.item)
    leaves = {path: last.stored.leaves[array.stored_path] for path, array in everything.items()}
    included, excluded = (
        {everything[path].path for path in paths}
        for paths in _flagged(leaves, {path: leaves[path] for path in in_models}, request)
    )

    views: dict[Layout, dict[Path, Path]] = {}
    models = []
    for index, checkpoint in enumerate(inputs):
        if checkpoint.layout not in views:
            views[checkpoint.layout] = _summed_leaves(checkpoint, request.item, included | excluded)
        model = checkpoint.view(views[checkpoint.layout])
        if averages:
            stand_ins = dict(averages[index].stand_ins)
            masters = checkpoint.layout.masters.items()
            stand_ins |= {copy: stand_ins[raw] for copy, raw in masters if raw in stand_ins}
            model = model.replaced(stand_ins)
        models.append(model)
    models = _with_tied_weights(models)

    paths = models[-1].paths
    if averages:  # One result replaces both the weights and their average.
        for pair in averages[-1].stand_ins.items():
            both = {paths[origin] for origin in pair if origin in paths}
            if both & excluded:
                excluded |= both
    for copy, raw in last.layout.masters.items():  # It must go on matching its weights.
        if paths.get(raw) in excluded and copy in paths:
            excluded.add(paths[copy])
    if not any(leaf.dtype.is_floating for leaf in models[-1].leaves.values()):
        raise ValueError(f"{last.path} holds no weights to average. Name a branch with --item.")
    return models, included, excluded


def _flag_paths(checkpoint: Checkpoint, item: str | None) -> tuple[dict[Path, Branch], list[Path]]:
    """Each array by the path that flags give it, and the paths of those that a `mask` sees."""
    layout = checkpoint.layout
    arrays = layout.root.arrays if item is None else checkpoint.model(item).branches[0].arrays

    def is_in_a_model(array: Branch) -> bool:
        group = layout.group_of[array.stored_path]
        if group.role == "other":  # A trainer's single notes are in none.
            return bool(group.branch.children) or not array.is_scalar
        return group.treatment != "none" and array.stored_path not in layout.masters

    return arrays, [path for path, array in arrays.items() if is_in_a_model(array)] or list(arrays)


def _summed_leaves(
    checkpoint: Checkpoint, item: str | None, flagged: Collection[Path]
) -> dict[Path, Path]:
    """The leaves to replace, with the integers among them, as `{plain path: stored path}`."""
    layout = checkpoint.layout
    named = None if item is None else checkpoint.model(item).branches[0]
    arrays = list((named or layout.root).arrays.values())
    is_all_summed = False
    # Naming a branch settles what it is, unless it has parts of several kinds.
    if named is not None:
        groups = {
            layout.group_of[array.stored_path] for array in arrays if array.leaf.dtype.is_floating
        }
        is_all_summed = len(groups) == 1 or not any(group.averaged for group in groups)

    def is_taken(array: Branch) -> bool:
        if is_all_summed or array.stored_path in layout.averaged or array.path in flagged:
            return True
        # Quantised weights are integers, and must be compared.
        return (
            not array.leaf.dtype.is_floating
            and layout.group_of[array.stored_path].treatment != "none"
        )

    taken = {array.stored_path for array in arrays if is_taken(array)}
    taken |= {copy for copy, raw in layout.masters.items() if raw in taken}
    return {x.path: x.stored_path for x in layout.root.arrays.values() if x.stored_path in taken}


def _flagged(
    everything: Mapping[Path, Leaf], in_models: Mapping[Path, Leaf], request: Request
) -> tuple[set[Path], set[Path]]:
    """The leaves that are included and those that are excluded, which wins."""
    excluded = matching(everything, request.exclude) if request.exclude else set()
    if request.mask is not None:
        excluded.update(request.mask(in_models))
    included = matching(everything, request.include) if request.include else set()
    return {x for x in included if everything[x].dtype.is_floating} - excluded, excluded


def _stored_averages(inputs: Sequence[Checkpoint], item: str | None) -> list[Averaged]:
    latest = the_average(inputs[-1], item)
    found = []
    for checkpoint in inputs[:-1]:
        if latest.average.stand_ins and not checkpoint.layout.averages and item is None:
            raise ValueError(
                f"{checkpoint.path} holds no average, although {inputs[-1].path} does: it was "
                "added later in the run. Choose the later steps with --from, or drop --ema."
            )
        found.append(the_average(checkpoint, item))
    return [*found, latest]


def _check_weights_are_known(averaged: Averaged) -> None:
    if averaged.raw is None:
        raise ValueError(
            f"It is unclear which weights in {averaged.checkpoint.path} {averaged.average.name!r} "
            "is the average of. Name those weights with --item, or write one model."
        )


def _places_of(model: Model, averages: Sequence[Copy]) -> dict[Path, Path]:
    """Where one model's result goes: in place of its weights, and of these copies of them.

    The model may be a whole train state, as a safetensors file is. Then its optimizer stays.
    """
    layout = model.checkpoint.layout
    places = {
        origin: path
        for origin, path in model.paths.items()
        if origin in layout.averaged or not model.leaves[path].dtype.is_floating
    }
    if layout.averaged.isdisjoint(places):  # The user has named what is no model by its labels.
        places = dict(model.paths)
    copies = {
        **layout.masters,
        **{x: raw for each in averages for raw, x in each.stand_ins.items()},
    }
    return places | {x: model.paths[raw] for x, raw in copies.items() if raw in model.paths}


def _shares(weights: Sequence[float] | None, count: int) -> np.ndarray:
    shares = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (count,) or not 1e-12 * abs(shares).sum() < shares.sum() < np.inf:
        raise ValueError(
            f"The weights {shares.tolist()} do not suit {count} models. "
            "Give each one finite weight, with a sum above 0."
        )
    return shares / shares.sum()


def _with_tied_weights(models: list[Model]) -> list[Model]:
    """Gives a tied embedding its second name in the files that store it only once."""
    if all(model.leaves.keys() == models[-1].leaves.keys() for model in models):
        return models
    common = set(models[0].leaves).intersection(*(model.leaves for model in models))
    embeddings = sorted(path for path in common if conventions.TIED_WORDS.search(name_of(path)))
    for path in sorted({path for model in models for path in model.leaves} - common):
        holders = [model.leaves for model in models if path in model.leaves]
        if not conventions.TIED_WORDS.search(name_of(path)) or len(holders[0][path].shape) != 2:
            continue
        for embedding in embeddings:
            if all(are_equal(leaves[path], leaves[embedding]) for leaves in holders):
                models = [_with_alias(model, path, embedding) for model in models]
                break
    return models


def _with_alias(model: Model, path: Path, original: Path) -> Model:
    if path in model.leaves:
        return model
    leaves = {**model.leaves, path: model.leaves[original]}
    origins = {**model.origins, path: model.origin(original)}
    return dataclasses.replace(model, leaves=leaves, origins=origins, tree=None)
