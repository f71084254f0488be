"""Turning a request and its inputs into a plan. It writes nothing."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.adapters import Stack, check_no_factors, has_peft_name, stack_adapters
from ema_jax._files.alike import check_order
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.decision import Decision, decide
from ema_jax._files.dtypes import DType
from ema_jax._files.formats.folder import is_named_as_a_step
from ema_jax._files.labels.layout import Copy
from ema_jax._files.metrics import check_histories
from ema_jax._files.mix.leaves import are_equal, leaf_of
from ema_jax._files.mix.mix import Mix
from ema_jax._files.models import Model, check_takes_all, default_branches, one_model, whole
from ema_jax._files.outputs import Output, output_for, template_for
from ema_jax._files.plan import Plan, Request, Row
from ema_jax._files.runs import steps_in_names
from ema_jax._files.step_names import StepNumber
from ema_jax._files.stored_averages import (
    averaged_model,
    averages_of,
    check_not_schedule_free,
    with_average,
)
from ema_jax._paths import Path, name_of


def plan_average(
    inputs: Sequence[Checkpoint],
    weights: Sequence[float] | None,
    request: Request,
    steps: Sequence[StepNumber] | None = None,
) -> Plan:
    """The plan for a weighted mean of what the request takes from each checkpoint."""
    return plan_models(take_models(inputs, request), weights, request, steps)


def take_models(inputs: Sequence[Checkpoint], request: Request) -> list[Model]:
    """One model of each checkpoint or, for an output of the whole checkpoint, all its leaves."""
    output = _output_of(request, inputs[-1])
    is_whole = output is not None and output.is_whole
    if request.ema:
        # The last comes first, since its errors say the most.
        return [_averaged(x, inputs[-1], request.item, is_whole) for x in inputs[::-1]][::-1]
    if request.item is None:
        check_not_schedule_free(inputs[-1])
    if is_whole:
        return [whole(checkpoint, request.item) for checkpoint in inputs]
    models = [one_model(checkpoint, request.item) for checkpoint in inputs]
    check_takes_all(models[-1])
    return models


def _averaged(checkpoint: Checkpoint, last: Checkpoint, item: str | None, is_whole: bool) -> Model:
    if last.layout.averages and not checkpoint.layout.averages and item is None:
        raise ValueError(
            f"{checkpoint.path} holds no average, although {last.path} does: it was added later "
            "in the run. Choose the later steps with --from, or drop --ema."
        )
    model = averaged_model(checkpoint, item)
    if not is_whole or model.average is None:
        return model
    if model.branches[0] is model.average.branch:
        raise ValueError(
            f"It is unclear which weights in {checkpoint.path} {model.average.name!r} is the "
            "average of. Name those weights with --item, or write one model."
        )
    return model if item is not None else with_average(whole(checkpoint), model.average)


def plan_models(
    models: Sequence[Model],
    weights: Sequence[float] | None,
    request: Request,
    steps: Sequence[StepNumber] | None = None,
    *,
    masked: Collection[Path] = (),
    replaced: Sequence[Copy] | None = None,
) -> Plan:
    """The plan for a weighted mean of models.

    Args:
        models: In order, unless they are steps of one run. The last gives all that is copied.
        weights: One for each, or None for a plain mean.
        request: What to do with their leaves, and where the result goes.
        steps: One for each, if they were chosen from a run.
        masked: The keys that a mask takes from the last model.
        replaced: The copies of the weights that the result replaces too, in a whole checkpoint.
            The default is the stored average that the last model reads.
    """
    shares = _shares(weights, len(models))
    steps = steps or _steps_of_listed(models)
    if steps:
        order = np.argsort(steps, kind="stable").tolist()
        models, shares, steps = [models[i] for i in order], shares[order], sorted(steps)
        check_order([model.checkpoint for model in models])
    models = _with_tied_weights(list(models))
    last = models[-1]
    output = _output_of(request, last.checkpoint)
    is_whole = output is not None and output.is_whole

    if replaced is None:
        replaced = [last.average] if last.average else None
    followers = _followers(last, replaced) if is_whole and replaced is not None else {}
    are_separate = not steps and len({model.path for model in models}) > 1
    stack = stack_adapters(models, shares.tolist(), output) if are_separate else Stack()
    decision = decide(models, request, masked, followers, stacked=stack.factors)
    if are_separate:
        check_no_factors(models, decision.summed - decision.flags.keys())
    casts = _casts(last, decision, request.dtype)
    if is_whole:
        is_changed = len(models) > 1 or replaced is not None
        table = _whole_table(last, decision, casts, followers, is_changed)
    else:
        table = {key: _row(last, key, decision, casts.get(key)) for key in last.leaves}
    for key, leaf in stack.factors.items():
        path = last.origin(key) if is_whole else key
        table[path] = table[path]._replace(leaf=leaf, dtype=casts.get(key, leaf.dtype))
    return Plan(
        request,
        table,
        Mix(models, shares[np.newaxis]),
        models,
        steps or [model.checkpoint.step() for model in models],
        is_one_run=bool(steps),
        output=output,
        template=output and template_for(output, last),
        tree=None if is_whole or output is None else last.tree,
        metadata={} if is_whole else last.metadata,
        new_files=stack.configs,
        notes=["Stacked the adapters by rank."]
        if stack.factors
        else _notes(last, replaced, is_whole),
    )


def _steps_of_listed(models: Sequence[Model]) -> list[StepNumber] | None:
    """None unless they are one run. Adapters `42` and `43` may be seeds, so they are stacked."""
    paths = [model.path for model in models]
    steps = steps_in_names(paths)
    has_step_name = any(map(is_named_as_a_step, (paths[-1].name, paths[-1].parent.name)))
    if not steps or (has_peft_name(models[-1]) and not has_step_name):
        return None
    check_histories(
        [path for _, path in sorted(zip(steps, paths, strict=True), key=lambda x: x[0])]
    )
    return steps


def _output_of(request: Request, last: Checkpoint) -> Output | None:
    if request.output is None:
        return None
    return output_for(request.output, request.format, last.stored, request.item)


def _followers(model: Model, replaced: Sequence[Copy]) -> dict[Path, Path]:
    """The stored leaves that get the result too, each with the weights' leaf that it follows."""
    pairs = (pair for each in replaced for pair in (each.statistics | each.stand_ins).items())
    followers = {**model.checkpoint.layout.masters, **{copy: raw for raw, copy in pairs}}
    return {copy: raw for copy, raw in followers.items() if raw in model.keys}


def _row(model: Model, key: Path, decision: Decision, dtype: DType | None) -> Row:
    origin = model.stand_ins.get(model.origin(key), model.origin(key))
    summed = key if key in decision.summed else None
    return Row(summed, model.leaves[key], dtype, origin, decision.flags.get(key))


def _whole_table(
    model: Model,
    decision: Decision,
    casts: Mapping[Path, DType],
    followers: Mapping[Path, Path],
    is_changed: bool,
) -> dict[Path, Row]:
    """The last checkpoint, with the model's leaves in their places."""
    layout = model.checkpoint.layout
    table = {}
    for path, leaf in model.checkpoint.stored.leaves.items():
        key = model.keys.get(followers.get(path, path))
        if key is None:
            table[path] = Row(None, leaf, leaf.dtype, path)
        else:
            dtype = leaf.dtype if path in layout.masters else casts.get(key, leaf.dtype)
            table[path] = _row(model, key, decision, dtype)._replace(origin=path)
    if all(row.key is None for row in table.values()) and not decision.flags:
        raise ValueError(f"{model.path} holds no weights to average. Name a branch with --item.")

    # A residual is what rounding lost from one average, so it does not belong to another.
    for average, residual in layout.residuals.items():
        if is_changed and table[average].key is not None:
            stored = table[residual].leaf
            zeros = np.broadcast_to(np.zeros((), stored.dtype.numpy), stored.shape)
            table[residual] = Row(None, leaf_of(zeros), stored.dtype, residual)
    return table


def _casts(model: Model, decision: Decision, dtype: DType | None) -> dict[Path, DType]:
    """The models' leaves, but for those that were kept wider than the rest, as a router's are."""
    if dtype is None:
        return {}
    # Equinox stores settings too, such as a dropout's rate.
    has_settings = not model.checkpoint.stored.format.has_names
    by_model: dict[object, list[Path]] = {}
    for key in decision.weights:
        leaf, group = model.leaves[key], model.group(key)
        if leaf.dtype.kind == "f" and not (has_settings and leaf.shape == ()):
            owner = group.of if group.role == "statistics" else group.branch
            by_model.setdefault(owner, []).append(key)
    casts = {}
    for keys in by_model.values():
        types = {key: model.checkpoint.stored.leaves[model.origin(key)].dtype for key in keys}
        sizes: Counter[int] = Counter()
        for key, stored in types.items():
            sizes[stored.itemsize] += model.leaves[key].size
        widest = max(max(sorted(sizes), key=sizes.__getitem__), dtype.itemsize)
        casts |= {key: dtype if x.itemsize <= widest else x for key, x in types.items()}
    return casts


def _notes(model: Model, replaced: Sequence[Copy] | None, is_whole: bool) -> list[str]:
    weights = model.branches[0]
    if is_whole and replaced is not None:
        raws = model.branches if weights.path else [x.weights or weights for x in replaced]
        names = dict.fromkeys(map(str, [*(raws or [weights]), *(x.branch for x in replaced)]))
        return [f"Replaced {', '.join(names)}."]
    if model.average is not None:
        return [f"Took the stored average {model.average.branch}."]
    if is_whole or replaced is not None:
        return []
    unused = [x for x in averages_of(model) if not x.branch.lies_in(weights)]
    if unused:
        return [f"Took the raw weights. With --ema, {unused[0].name!r} is taken instead."]
    raw = default_branches(model.checkpoint.layout, raw=True)
    if raw and model.scope is None and raw[0] is not weights:
        return [f"Took {weights}. For the raw weights, use --item {raw[0].name}."]
    return []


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
    return dataclasses.replace(model, leaves=leaves, origins=origins, is_nested_as_stored=False)
