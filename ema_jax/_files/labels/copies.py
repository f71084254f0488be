"""Labelling the mirrors of the weights: stored averages, master copies and target networks."""

from collections.abc import Iterator
from typing import Any

from ema_jax._chains import WRAPPED_STATES, Found, states_in
from ema_jax._files import conventions
from ema_jax._files.labels.branches import (
    Branch,
    has_leaves_of,
    mirrors,
    nearest,
    stand_ins,
    unwrappings,
)
from ema_jax._files.labels.keys import parts_of
from ema_jax._files.labels.layout import Copy, Layout, Reason
from ema_jax._files.labels.states import is_named_weights, library_of_state

_NAMED_AVERAGE = Reason("mirrors the weights, and is named as an average", "structure")


def claim_copies(
    layout: Layout, candidates: list[Branch], statistics: list[Branch], optimizers: list[Branch]
) -> None:
    for states in _own_averages(layout.root):
        _claim_own_average(layout, states, optimizers)

    not_raw = {*candidates} - {*layout.models, *statistics}
    named = [x for x in candidates if x in not_raw and conventions.names_a_copy(x.name)]
    named += [x.children["ema"] for x in candidates if is_optax_ema(x) and x not in named]
    inner = [x for optimizer in optimizers for x in _named_copies_in(optimizer)]
    if not named and not inner:  # A model file may have many thousands of branches.
        return
    # Outside a train state, `ema_norm` beside `norm` and other layers is a layer too.
    may_be_layers = not layout.is_train_state and sum(bool(x.children) for x in candidates) > 2
    models = [x for x in layout.models if not (may_be_layers and _is_one_layer(x))]
    weights = [each for model in models for each in unwrappings(model)]
    for branch in (*named, *inner):
        for copy, fitting in _mirrors_within(branch, weights):
            if layout.unclaimed(copy.floats.values()):
                _claim_copy(layout, copy, nearest(copy, fitting), is_in_optimizer=branch in inner)
    for branch in named:
        _claim_averaged_statistics(layout, branch, statistics)
    for branch in inner:  # Were it copied, a resumed run would undo the average.
        if conventions.MASTER_WORD in conventions.words_in(branch.key):
            reason = Reason("is named as a master copy, but mirrors no weights", "default")
            layout.claim(branch, "unknown", reason, arrays=branch.floats.values())


def _is_one_layer(branch: Branch) -> bool:
    has_layers = any(child.children for child in branch.children.values())
    return not (has_layers or is_named_weights(branch) or branch.part)


def _named_copies_in(node: Branch) -> Iterator[Branch]:
    """What an optimizer names as weights or as an average, apart from its own fields."""
    is_known = library_of_state(node) is not None or is_optax_ema(node)
    for child in node.children.values():
        is_own_field = is_known and child.key not in (*WRAPPED_STATES, "ema_params")
        if is_own_field or child.key in conventions.MOMENTS:
            continue
        if conventions.names_a_copy(child.key) and not library_of_state(child):
            yield child
        if child.children and child.key != "ema_params":
            yield from _named_copies_in(child)


def _mirrors_within(branch: Branch, models: list[Branch]) -> Iterator[tuple[Branch, list[Branch]]]:
    """The largest branches within this one that mirror some of the models, with those."""
    if fitting := [model for model in models if mirrors(branch, model)]:
        yield branch, fitting
        return
    for child in branch.children.values():
        if (child.children or is_named_weights(child) or child.key == "ema") and (
            not conventions.names_a_moment(child.key) and not library_of_state(child)
        ):
            yield from _mirrors_within(child, models)


def _claim_copy(layout: Layout, copy: Branch, models: list[Branch], is_in_optimizer: bool) -> None:
    if conventions.names_an_average(copy.name):
        layout.averages += [Copy(copy, model, stand_ins(copy, model)) for model in models]
        if copy.parent and is_optax_ema(copy.parent) and layout.is_train_state:
            reason = Reason("is a state of optax.ema, which may average the updates", "default")
            layout.claim(copy, "unknown", reason)
        layout.claim(copy, "average", _NAMED_AVERAGE, of=models[0])
    elif is_in_optimizer or conventions.MASTER_WORD in conventions.words_in(copy.name):
        layout.masters |= {own: raw for raw, own in stand_ins(copy, models[0]).items()}
        layout.claim(copy, "weights", Reason("a master copy", "structure"), of=models[0])
    else:
        reason = Reason("mirrors the weights, and is named as weights", "structure")
        layout.claim(copy, "weights", reason, of=models[0])


def is_optax_ema(node: Branch) -> bool:
    return conventions.OPTAX_EMA.library(node.children) is not None


def _claim_averaged_statistics(layout: Layout, branch: Branch, statistics: list[Branch]) -> None:
    """Those that are kept apart, as `ema_batch_stats` and `ema_collections` are."""
    raws = [x for each in statistics for x in (each, *each.children.values()) if x.children]
    if branch.key == "ema_collections":  # NNX has statistics within the model.
        raws += layout.models

    def pairs(copy: Branch) -> Iterator[tuple[Branch, Branch]]:
        if fitting := [raw for raw in raws if has_leaves_of(raw, copy.floats)]:
            yield copy, nearest(copy, fitting)[0]
        else:
            yield from (
                x for child in copy.children.values() if child.children for x in pairs(child)
            )

    for copy, raw in pairs(branch):
        if not layout.unclaimed(copy.floats.values()):
            continue
        reason = Reason("mirrors the statistics, and is named as a copy", "structure")
        layout.claim(copy, "average", reason, of=raw)
        if conventions.names_an_average(copy.name):
            models = nearest(raw, {each.weights for each in layout.averages if each.weights})
            averages = [each for each in layout.averages if each.weights in models]
            owners = nearest(copy, [each.branch for each in averages])
            for average in averages:
                if average.branch in owners or (average.states and branch.key == "ema_collections"):
                    average.statistics |= stand_ins(copy, raw)


def _own_averages(root: Branch) -> Iterator[dict[Branch, Found]]:
    """The states of `ema`, by their averages' branches. One has several under `optax.partition`."""
    files = [x for x in root.descendants() if x.part and not x.is_folder]
    files = [x for x in files if any(node.has("ema_step") for node in x.descendants())]
    by_names: dict[tuple[Any, ...], dict[Branch, Found]] = {}
    for file in files:
        assert file.part is not None
        # Only a recorded nesting has a chain's empty states, which show a misplaced average.
        tree = _as_dicts(file) if file.part.nesting is None else file.part.nesting
        for state in states_in(tree):
            if branch := file.down((*parts_of(state.path), "ema_params")):
                # The name of an item tells averages apart only if several items have some.
                names = (file.name, *state.names) if len(files) > 1 else state.names
                found = state._replace(path=branch.path[:-1], names=names)
                by_names.setdefault(names, {})[branch] = found
    for parts in by_names.values():
        paths = [path for branch in parts for path in branch.spelled()]
        if len(set(paths)) == len(paths):
            yield parts
        else:  # They overlap, so they are several averages that have no names.
            yield from ({branch: state} for branch, state in parts.items())


def _as_dicts(node: Branch) -> Any:
    return {key: _as_dicts(child) for key, child in node.children.items()} or node.leaf


def _claim_own_average(
    layout: Layout, parts: dict[Branch, Found], optimizers: list[Branch]
) -> None:
    """Its mask may have left some weights out, so it need only have a part of their leaves."""
    first, *_ = parts
    largest = max(parts, key=lambda branch: len(branch.floats))
    holders = [
        node
        for node in layout.root.descendants()
        if (node.children or is_named_weights(node))
        and has_leaves_of(node, largest.floats)
        and not any(map(node.lies_in, optimizers))
        and any(node.lies_in(model) or model.parent is node for model in layout.models)
    ]
    models = nearest(largest, holders)
    for weights in models or [None]:
        pairs = {x: y for part in parts if weights for x, y in stand_ins(part, weights).items()}
        layout.averages.append(Copy(first, weights, pairs, {}, [*parts.values()], [*parts]))

    of = next(iter(models), None)
    for branch, state in parts.items():
        if state.trail:
            reason = Reason("a Tracker's, which must go on matching its snapshots")
            layout.claim(branch, "average", reason, is_averaged=False, of=of)
            continue
        layout.claim(branch, "average", Reason("the state of ema_jax.ema"), of=of)
        if residual := branch.parent and branch.parent.children.get("ema_residual"):
            layout.residuals |= stand_ins(residual, branch)
