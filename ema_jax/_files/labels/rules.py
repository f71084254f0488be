"""The rules that label a checkpoint's leaves, as docs/rules.md gives them.

Names and shapes decide, and never values. What no rule covers is labelled unknown.
"""

from collections.abc import Iterator

from ema_jax._chains import WRAPPED_STATES
from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.labels import copies, keras
from ema_jax._files.labels.branches import Branch, has_leaves_of, nearest, tree_of, unwrappings
from ema_jax._files.labels.layout import Layout, Reason
from ema_jax._files.labels.states import (
    cut_into_candidates,
    find_optimizers,
    is_a_librarys_model,
    is_named_weights,
    library_of_state,
    top_branches,
)

_MOST_SINGLE_ARRAYS = 8  # More of them, side by side and labelled alike, make one group.
_ONE_MODEL = Reason("holds no optimizer and no step, so it is one model", "structure")


def label(stored: Stored) -> Layout:
    root = tree_of(stored)
    optimizers = find_optimizers(root, root)
    candidates = cut_into_candidates(root, optimizers)
    layout = Layout(root, is_train_state=candidates is not None)
    if candidates is None:
        candidates = list(top_branches(root))
    statistics = list(filter(is_statistics, candidates))
    others = [each for each in candidates if each not in statistics and each.floats]

    weights, unsure = dict.fromkeys(filter(_is_raw, others), _ONE_MODEL), []
    if layout.is_train_state:
        weights, unsure = _find_weights(others, list(optimizers))
    layout.models = list(weights)

    # The most particular claims come first.
    keras.claim_training_state(layout)
    _claim_buffers_of_pytorch(layout)
    copies.claim_copies(layout, candidates, statistics, list(optimizers))
    for branch, reason in optimizers.items():
        layout.claim(branch, "optimizer", reason, of=_trained_by(branch, layout.models))
    if layout.is_train_state:
        _claim_train_state(layout, candidates, weights, statistics, unsure)
    else:
        _claim_one_model(layout, candidates)
    order = {node: index for index, node in enumerate(root.descendants())}
    layout.groups.sort(key=lambda group: order[group.branch])
    return layout


def is_statistics(branch: Branch) -> bool:
    if branch.key != conventions.HAIKU_STATE:
        return branch.key in conventions.STATISTICS and bool(branch.children)
    # Anything may be called `state`. Haiku's has running averages, or the modules of `params`.
    params = branch.parent and branch.parent.children.get("params")
    return bool(params and branch.children) and all(
        path[-1] in conventions.STATISTIC_LEAVES or (params and path[0] in params.children)
        for path in branch.floats
    )


def _is_raw(branch: Branch) -> bool:
    return not conventions.names_an_average(branch.name)


def _find_weights(
    candidates: list[Branch], optimizers: list[Branch]
) -> tuple[dict[Branch, Reason], list[Branch]]:
    """The raw weights of a train state, and the branches of which an optimizer trains only some."""
    weights: dict[Branch, Reason] = {}
    for branch in filter(_is_raw, candidates):
        if is_named_weights(branch):
            library = conventions.WEIGHTS.library(branch.key) or "flax.optim"
            weights[branch] = Reason(f"{branch.key!r} is the weights in {library}")
        elif is_a_librarys_model(branch):
            weights[branch] = Reason("is saved as a model")

    plain = [x for x in candidates if x in weights or not conventions.names_a_copy(x.key)]
    mirrored = [found for each in optimizers for found in _mirrored_by(each, plain)]
    unsure = []
    for found in mirrored:
        if not any(branch in weights for branch in found):
            # Twin critics have an optimizer each. Weights and hand-written moments share one.
            if mirrored.count(found) >= len(found):
                weights |= dict.fromkeys(found, Reason("an optimizer mirrors it", "structure"))
            else:
                unsure += found

    if not weights:
        with_arrays = [x for x in candidates if not all(y.is_scalar for y in x.floats.values())]
        left = [x for x in with_arrays if x in plain] or with_arrays
        if len(left) == 1:
            weights[left[0]] = Reason("is the only floating branch left", "structure")
    return weights, unsure


def _mirrored_by(optimizer: Branch, candidates: list[Branch]) -> list[list[Branch]]:
    """For each model that an optimizer trains, the candidates that may be that model."""
    found = []
    for moment in _moments_in(optimizer):
        fitting = [
            branch
            for branch in candidates
            if any(has_leaves_of(each, moment.floats) for each in unwrappings(branch))
        ]
        # One optimizer may also train several branches, which it holds under their keys.
        jointly = [
            [branch]
            for branch in candidates
            if moment.has(branch.key) and has_leaves_of(branch, moment.children[branch.key].floats)
        ]
        found += [each for each in ([fitting] if fitting else jointly) if each not in found]
    return found


def _moments_in(node: Branch) -> Iterator[Branch]:
    is_known = library_of_state(node) is not None
    for child in node.children.values():
        if child.key in conventions.MOMENTS:
            yield child
        elif is_known and child.key not in WRAPPED_STATES:
            if child.children and child.key != "hyperparams":
                yield child
        elif child.children:
            yield from _moments_in(child)


def _trained_by(optimizer: Branch, models: list[Branch]) -> Branch | None:
    fitting = (branch for found in _mirrored_by(optimizer, models) for branch in found)
    return next(iter(nearest(optimizer, fitting)), None)


def _claim_buffers_of_pytorch(layout: Layout) -> None:
    """A mean of pruning masks is no mask, and one of singular vectors is no unit vector."""
    buffers = []
    for array in layout.root.arrays:
        if match := conventions.BUFFER_BESIDE_ORIGINAL.fullmatch(array.key):
            holder = array.parent if match[1] else array.parent and array.parent.parent
            if holder and holder.has(f"{match[1]}_orig" if match[1] else "original"):
                buffers.append(array)
    reason = Reason("PyTorch's pruning masks and spectral norms' vectors")
    layout.claim(layout.root, "other", reason, arrays=buffers)


def _claim_one_model(layout: Layout, candidates: list[Branch]) -> None:
    if layout.averages or layout.root.is_folder:  # Then its parts are worth a row each.
        for branch in candidates:
            if branch.children:
                layout.claim(branch, "weights", _ONE_MODEL)
    layout.claim(layout.root, "weights", _ONE_MODEL)


def _claim_train_state(
    layout: Layout,
    candidates: list[Branch],
    weights: dict[Branch, Reason],
    statistics: list[Branch],
    unsure: list[Branch],
) -> None:
    for branch, reason in weights.items():
        layout.claim(branch, "weights", reason)
    for branch in statistics:
        reason = Reason(
            f"{branch.key!r} is statistics in {conventions.STATISTICS.library(branch.key)}"
        )
        layout.claim(branch, "statistics", reason, of=next(iter(nearest(branch, weights)), None))

    are_many = sum(not branch.children for branch in candidates) > _MOST_SINGLE_ARRAYS
    singles: dict[tuple[Branch, bool], list[Branch]] = {}
    for branch in candidates:
        floats = layout.unclaimed(branch.floats.values())
        is_unknown = branch.key not in conventions.METRICS and any(
            not array.is_scalar or branch in unsure for array in floats
        )
        if are_many and not branch.children and branch.parent:
            singles.setdefault((branch.parent, is_unknown), []).append(branch)
        else:
            _claim_rest(layout, branch, branch.arrays, is_unknown)
    for (parent, is_unknown), arrays in singles.items():
        _claim_rest(layout, parent, arrays, is_unknown)
    _claim_rest(layout, layout.root, layout.root.arrays, is_unknown=True)  # An array with children.


def _claim_rest(layout: Layout, branch: Branch, arrays: list[Branch], is_unknown: bool) -> None:
    if is_unknown:
        reason = Reason("lies in a train state, and is neither weights nor an optimizer", "default")
        layout.claim(branch, "unknown", reason, arrays=arrays)
    else:
        reason = Reason("a train state's scalars, integers and metrics", "structure")
        layout.claim(branch, "other", reason, arrays=arrays)
