"""Turning a request and its inputs into a recipe. It reads their labels, and writes nothing."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from _ema_jax import conventions
from _ema_jax.checkpoints import Checkpoint, Model
from _ema_jax.layout.branches import Branch
from _ema_jax.layout.labels import Copy, Layout
from _ema_jax.mix.leaves import Leaf, are_equal
from _ema_jax.mix.mix import Mix
from _ema_jax.outputs import Output, output_for
from _ema_jax.paths import NoMatch, Path, matching, name_of
from _ema_jax.recipe import Recipe, Request
from _ema_jax.stored_averages import Averaged, the_average


def plan(inputs: Sequence[Checkpoint], weights: Sequence[float] | None, request: Request) -> Recipe:
    """The recipe for a weighted mean of checkpoints. With None for `weights`, a plain mean."""
    shares = _shares(weights, len(inputs))
    last = inputs[-1]
    output = None
    if request.output is not None:
        output = output_for(request.output, request.format, last.stored, request.item)
    averages = _stored_averages(inputs, request.item) if request.ema else []
    is_whole = output is not None and output.is_whole

    if request.model_of is not None:
        models = [request.model_of(checkpoint) for checkpoint in inputs]
    elif is_whole and not (request.ema and request.item):
        return _plan_every_model(inputs, shares, request, output, averages)
    elif request.ema:
        models = [each.model() for each in averages]
    else:
        models = [checkpoint.model(request.item) for checkpoint in inputs]

    models = _with_tied_weights(models)
    try:
        included, excluded = _flagged(models[-1].leaves, models[-1].leaves, request)
    except NoMatch as error:
        if len(models[-1].leaves) == len(last.stored.leaves):
            raise
        raise ValueError(
            f"{error} Those are the paths within the one model that is taken. To reach the rest "
            "of the checkpoint, use --format same."
        ) from None
    copies = [each.average for each in averages]
    if request.replaced is not None:
        copies = request.replaced(models[-1])
    recipe = Recipe(
        request,
        models,
        Mix(models, shares[np.newaxis], copied=excluded),
        output,
        averages=copies,
        excluded=excluded,
        included=included,
    )
    if not is_whole:
        return recipe
    if averages:
        _check_weights_are_known(averages[-1])
    return dataclasses.replace(
        recipe, places=_places_of(models[-1], copies[-1:] if averages else copies)
    )


def _plan_every_model(
    inputs: Sequence[Checkpoint],
    shares: np.ndarray,
    request: Request,
    output: Output | None,
    averages: list[Averaged],
) -> Recipe:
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
            _check_weights_are_known(averages[index])
            stand_ins = dict(averages[index].average.stand_ins)
            for master in checkpoint.layout.masters:
                stand_ins |= {
                    x: stand_ins[raw] for raw, x in master.stand_ins.items() if raw in stand_ins
                }
            model = model.replaced(stand_ins)
        models.append(model)
    models = _with_tied_weights(models)

    paths = models[-1].paths
    for master in last.layout.masters:  # A master copy must go on matching its weights.
        excluded |= {
            paths[x]
            for raw, x in master.stand_ins.items()
            if paths.get(raw) in excluded and x in paths
        }
    if not any(leaf.dtype.is_floating for leaf in models[-1].leaves.values()):
        raise ValueError(f"{last.path} holds no weights to average. Name a branch with --item.")
    # Integers may change their shapes, as a data loader's state does.
    copied = excluded | {
        path
        for model in models
        for path, leaf in model.leaves.items()
        if not leaf.dtype.is_floating
    }
    return Recipe(
        request,
        models,
        Mix(models, shares[np.newaxis], copied=copied),
        output,
        paths,
        averages=[each.average for each in averages],
        excluded=excluded,
        included=included,
    )


def _flag_paths(checkpoint: Checkpoint, item: str | None) -> tuple[dict[Path, Branch], list[Path]]:
    """Each array by the path that flags give it, and the paths of those that a `mask` sees."""
    layout = checkpoint.layout
    arrays = layout.root.arrays if item is None else checkpoint.model(item).branches[0].arrays

    def is_in_a_model(array: Branch) -> bool:
        group = layout.group_of[array.stored_path]
        if group.role == "other":  # A trainer's single notes are in none.
            return bool(group.branch.children) or not array.is_scalar
        return group.treatment != "none" and array.stored_path not in layout.in_masters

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
    for master in layout.masters:
        taken |= {copy for raw, copy in master.stand_ins.items() if raw in taken}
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
    for each in (*layout.masters, *averages):
        places |= {x: model.paths[raw] for raw, x in each.stand_ins.items() if raw in model.paths}
    return places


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
