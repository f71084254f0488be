"""Labelling what no copy of the weights has claimed: optimizers, models and a trainer's notes."""

import dataclasses
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.layout.branches import Branch, is_named_weights
from ema_jax._files.layout.labels import Group, Reason
from ema_jax._files.layout.survey import Survey
from ema_jax._files.layout.suspects import (
    INCLUDE_OR_EXCLUDE,
    doubt_of_optax_ema,
    lies_in_optax_ema,
    moments_in_flat_file,
    unconfirmed_master,
)

_MOST_SINGLE_ARRAYS = 8  # More of them, side by side and labelled alike, make one group.


def label_the_rest(survey: Survey) -> None:
    suspects = [unconfirmed_master(*pair) for pair in survey.moments.items()]
    suspects += [moments_in_flat_file(x) for x in survey.root.descendants() if x.is_one_model]
    for group in suspects:
        survey.add(group, group.arrays)
    _label_optimizers(survey)
    _label_states_of_optax_ema(survey)
    _label_candidates(survey)


def _label_optimizers(survey: Survey) -> None:
    for branch, reason in survey.optimizers.items():
        group = Group(branch, "optimizer", reason, "none")
        group.of = next((mirror.weights[0] for mirror in survey.moments[branch]), None)
        if reason.basis == "guess":
            group.doubt = (
                f"{branch.name!r} is copied from the last input, since it {reason.rule}. If "
                f"it holds weights, they are not averaged. {INCLUDE_OR_EXCLUDE}"
            )
        survey.add(group)


def _label_states_of_optax_ema(survey: Survey) -> None:
    """Those that no average has claimed. The values of the others were compared already."""
    reason = Reason("has the fields of optax.ema", "guess")
    unknown = (x for x in survey.candidates if x.children and not survey.is_surely_weights(x))
    fields = (x for candidate in unknown for x in candidate.descendants() if lies_in_optax_ema(x))
    for branch in fields:
        is_free = survey.unclaimed(branch.arrays.values())
        if is_free and (doubt := doubt_of_optax_ema(branch, survey.mirrors)):
            survey.add(Group(branch, "other", reason, doubt=doubt))


def _label_candidates(survey: Survey) -> None:
    singles: dict[tuple[Any, ...], list[Group]] = {}
    for branch in survey.candidates:
        group = _judge(survey, branch)
        if branch.children:
            survey.add(group)
        else:
            alike = branch.parent, group.role, group.why, group.treatment
            singles.setdefault(alike, []).append(group)
    for (parent, *_), groups in singles.items():
        if len(groups) > _MOST_SINGLE_ARRAYS:
            survey.add(dataclasses.replace(groups[0], branch=parent), (x.branch for x in groups))
        else:
            for group in groups:
                survey.add(group)


def _judge(survey: Survey, branch: Branch) -> Group:
    """What a candidate is, as far as no average has claimed it."""
    floats = survey.unclaimed(branch.floats.values())
    parent = branch.parent
    if not floats:
        return Group(branch, "other", Reason("holds no floating array", "structure"))
    if is_named_weights(branch):
        names = conventions.WEIGHTS, conventions.OTHER_WEIGHTS
        library = next(each.library(branch.key) for each in names if branch.key in each)
        reason = Reason(f"{branch.key!r} is the weights in {library}", "convention")
        return Group(branch, "weights", reason)
    if survey.is_trained(branch):
        return Group(branch, "weights", Reason("an optimizer mirrors it", "structure"))
    if branch.part and branch.is_one_model:
        reason = Reason(f"a {branch.part.format.name} file is one model", "convention")
        return Group(branch, "weights", reason)
    if survey.is_statistics(branch) and parent and not _is_haikus_in_name_only(branch):
        weights = next(filter(is_named_weights, parent.children.values()))
        reason = Reason(f"{branch.key!r} beside the weights is their statistics", "convention")
        return Group(branch, "statistics", reason, of=weights)
    if branch.key in conventions.METRICS:
        return Group(branch, "other", Reason("Keras's metrics", "convention"), "none")

    in_train_state = parent in survey.train_states
    has_arrays = not all(array.is_scalar for array in floats)
    mirroring = {
        x for copy in survey.counterparts if copy.lies_in(branch) for x in copy.floats.values()
    }
    if mirroring and all(array in mirroring for array in floats):
        group = Group(branch, "other", Reason("mirrors the weights", "structure"))
        if branch.key in conventions.MOMENTS or conventions.names_a_gradient(branch.key):
            group.doubt = (
                f"{branch.name!r} mirrors the weights, and is averaged as they are, but is "
                f"named as optimizer state. {INCLUDE_OR_EXCLUDE}"
            )
        return group
    is_partly_claimed = not survey.claimed.isdisjoint(branch.arrays.values())
    if not has_arrays and (in_train_state or is_partly_claimed):
        group = Group(branch, "other", Reason("scalars of a train state", "structure"), "none")
        if optimizer := survey.optimizers_of_unknown_scalars.get(parent):
            group.doubt = (
                f"{branch.name!r} is copied from the last input, as a train state's scalars "
                f"are, but {optimizer.name!r} may train it. {INCLUDE_OR_EXCLUDE}"
            )
        return group
    if not survey.is_beside_known_weights(branch):
        return Group(branch, "weights", Reason("is not known to be training state", "default"))
    if mirroring and all(array in mirroring or array.is_scalar for array in floats):
        return Group(branch, "other", Reason("mirrors the weights", "structure"), "arrays")

    what = "Its arrays are averaged, and its scalars copied" if has_arrays else "It is averaged"
    doubt = (
        f"{branch.name!r} lies in a train state, and is neither its weights nor an optimizer. "
        f"{what}. That suits a second network, but not a replay buffer or a trainer's notes. "
        f"{INCLUDE_OR_EXCLUDE}"
    )
    reason = Reason("unknown part of a train state", "guess")
    return Group(branch, "other", reason, "arrays" if has_arrays else "all", doubt=doubt)


def _is_haikus_in_name_only(branch: Branch) -> bool:
    """Haiku's `state` holds modules, and no arrays of its own."""
    own = (x for path, x in branch.floats.items() if len(path) == 1)
    return branch.key == conventions.HAIKU_STATE and any(
        x.key not in conventions.STATISTIC_LEAVES for x in own
    )
