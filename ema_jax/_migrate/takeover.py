"""Where each average of a migrated state gets its values: an old average, the user, or the weights.

Kauldron's average counts as an old one. It is a stage of the optax chain, whose state is
`EmaParamsState(count, ema_params)`, and whose count is our `ema_step`. See
https://github.com/google-research/kauldron/blob/main/kauldron/optim/ema_params.py.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import result_type
from jax.typing import ArrayLike

from ema_jax._arguments import array_leaf, refuse_replicated, step_count
from ema_jax._chains import Found, fields, holds
from ema_jax._devices.placement import copy_like, placed_like, to_device, to_numpy
from ema_jax._dtypes import is_averaged, is_key_data, wrapped_key
from ema_jax._lookup import list_averages
from ema_jax._paths import Path, PyTree, name_of, prefixes, some_names, unwrapped_path
from ema_jax._state import RATE_WHEN_SET, ParamsEmaState, TrailState
from ema_jax._trees import by_path, is_placeholder, is_tree_leaf, map_leaves, unwrapped

_OLD = "the old average"
_GIVEN = "`average`"


@dataclasses.dataclass(eq=False)
class Average:
    """One average, which `optax.partition` and `masked` may have cut into parts."""

    names: Path
    trail: TrailState | None  # Its Tracker's checksums. None if it belongs to no Tracker.
    parts: list[Found]
    is_from_kauldron: bool = False

    @property
    def has_tracker(self) -> bool:
        return self.trail is not None

    def leaves(self, field: str = "ema_params") -> dict[Path, Any]:
        """The leaves under one field of the state, from all parts."""
        leaves: dict[Path, Any] = {}
        for part in self.parts:
            leaves |= by_path(getattr(part.state, field))
        return leaves

    def counter(self, field: str) -> Any:
        """A scalar field of the state, or None if its option is off."""
        return next(iter(self.leaves(field).values()), None)

    def __str__(self) -> str:
        return repr(name_of(self.names)) if self.names else "the unnamed average"


def group_averages(state: PyTree) -> list[Average]:
    """The averages in a state. Parts with the same names and no leaf in common are one average."""
    averages: list[Average] = []
    for part in list_averages(state):
        paths = by_path(part.state.ema_params).keys()
        for average in averages:
            if average.names == part.names and paths.isdisjoint(average.leaves()):
                average.parts.append(part)
                break
        else:
            averages.append(Average(part.names, part.trail, [part]))
    return averages


def _is_kauldron_stage(node: Any) -> bool:
    """Whether this is the state of Kauldron's average, typed or as a plain dict."""
    known = fields(node)
    return known.keys() == {"count", "ema_params"} and is_tree_leaf(unwrapped(known["count"]))


def _convert_kauldron_stages(opt_state: PyTree) -> tuple[PyTree, set[Path]]:
    """The state with each of Kauldron's stages in the form of our own, and the paths of those."""
    paths = set()

    def convert(path: Path, node: Any) -> Any:
        if not _is_kauldron_stage(node):
            return node
        paths.add(path)
        stage = fields(node)
        no_rate: Any = np.float32(0)
        return ParamsEmaState(stage["count"], no_rate, stage["ema_params"])

    return map_leaves(convert, opt_state, is_leaf=_is_kauldron_stage), paths


def find_old_averages(old_state: PyTree, layout: PyTree) -> tuple[PyTree, list[Average]]:
    """The old state and its averages, among them Kauldron's if the new state can take that over."""
    has_own_average = any(part.trail is None for part in list_averages(layout))
    if not has_own_average or holds(layout, _is_kauldron_stage):
        return old_state, group_averages(old_state)
    old_state, kauldron_paths = _convert_kauldron_stages(old_state)
    olds = group_averages(old_state)
    for old in olds:
        old.is_from_kauldron = old.parts[0].path in kauldron_paths
    return old_state, olds


def match_averages(olds: list[Average], news: list[Average]) -> dict[Average, Average]:
    """The old average of each new one that has one. The rules are tried from the strictest."""
    olds = sorted(olds, key=lambda old: old.is_from_kauldron)  # Our own come first.
    unnamed_olds = [old for old in olds if not old.names]
    unnamed_news = [new for new in news if not new.names]
    kauldrons = [old for old in olds if old.is_from_kauldron]

    def have_the_same_names(old: Average, new: Average) -> bool:
        return old.names == new.names

    def have_the_same_last_name(old: Average, new: Average) -> bool:
        return old.names[-1:] == new.names[-1:]  # Its chain was wrapped in another.

    def one_is_the_only_unnamed(old: Average, new: Average) -> bool:
        return unnamed_olds == [old] or unnamed_news == [new]

    def old_is_the_only_kauldron_stage(old: Average, new: Average) -> bool:
        return kauldrons == [old]

    rules = (
        have_the_same_names,
        have_the_same_last_name,
        one_is_the_only_unnamed,
        old_is_the_only_kauldron_stage,
    )
    matches: dict[Average, Average] = {}
    for rule in rules:
        for new, old in itertools.product(news, olds):
            are_free = new not in matches and old not in matches.values()
            if are_free and rule(old, new) and _may_continue(old, new):
                matches[new] = old
    return matches


def _may_continue(old: Average, new: Average) -> bool:
    """A Tracker's average goes on only with the same schedules, and no leaf that it never saw."""
    if old.trail is None or new.trail is None:
        return old.has_tracker == new.has_tracker
    if _schedules_checksum(old.trail) != _schedules_checksum(new.trail):
        return False
    stored = old.leaves().keys()
    seen = stored | set(map(unwrapped_path, stored))
    return new.leaves().keys() <= seen


def _schedules_checksum(trail: TrailState) -> Any:
    return to_numpy(jax.tree.leaves(trail.ema_trail_schedules)[0])


def continue_old_average(fresh: ParamsEmaState, old: Average, params: PyTree) -> ParamsEmaState:
    """`fresh` with the values and counters of `old`. A leaf that `old` lacks starts anew."""
    weights = by_path(params)
    values = _match_weight_paths(old.leaves(), weights, _OLD)
    residuals = _match_weight_paths(old.leaves("ema_residual"), weights, _OLD)

    def average(path: Path, like: Any) -> Any:
        if is_placeholder(like):
            return like
        if path not in values:
            return copy_like(weights[path], like)
        value = _check_shape(path, values[path], like, _OLD)
        is_wider = is_averaged(like.dtype) and like.dtype.itemsize > value.dtype.itemsize
        if is_wider and path in residuals:  # The new dtype can hold what the old one lost.
            lost = to_device(placed_like(residuals[path], like))
            value = to_device(placed_like(value, like)) + lost
        return placed_like(value, like)

    def residual(path: Path, zeros: Any) -> Any:
        if is_placeholder(zeros) or path not in residuals or residuals[path].dtype != zeros.dtype:
            return zeros
        return placed_like(residuals[path], zeros)

    def counter(field: str) -> Any:
        like = getattr(fresh, field)
        value = old.counter(field)
        if like is None or value is None:
            return like
        refuse_replicated(value)
        return copy_like(value, like)  # The parts must not share a buffer.

    return ParamsEmaState(
        ema_step=counter("ema_step"),
        ema_rate=counter("ema_rate"),
        ema_params=map_leaves(average, fresh.ema_params),
        ema_residual=map_leaves(residual, fresh.ema_residual),
        ema_skipped=counter("ema_skipped"),
    )


def start_from_given_average(
    fresh: ParamsEmaState, average: PyTree, params: PyTree, step: ArrayLike
) -> ParamsEmaState:
    """`fresh` with a copy of an average that other code kept, and its schedule at `step`."""
    weights = by_path(params)
    given = by_path(average, placeholders=True)
    left_out = {unwrapped_path(path) for path, leaf in given.items() if is_placeholder(leaf)}
    values = _match_weight_paths(by_path(average), weights, _GIVEN)
    for path, like in by_path(fresh.ema_params).items():
        if path in values:
            values[path] = _check_shape(path, array_leaf(path, values[path]), like, _GIVEN)
            _check_kind(path, values[path], like)
        elif left_out.intersection(prefixes(path)):
            values[path] = weights[path]
        else:
            raise ValueError(
                f"`params` have the leaf {name_of(path)!r}, but `average` does not. Put None in "
                "its place to start it from the weights, or leave it out with ema(mask=...)."
            )
    rate = placed_like(np.float32(RATE_WHEN_SET), fresh.ema_rate)
    return start_from_values(fresh, values, step)._replace(ema_rate=rate)


def start_from_values(
    fresh: ParamsEmaState, values: dict[Path, Any], step: ArrayLike
) -> ParamsEmaState:
    """`fresh` with a copy of these values, such as the weights, and its schedule at `step`."""

    def copy(path: Path, like: Any) -> Any:
        if is_placeholder(like):
            return like
        value = values[path]
        if isinstance(value, jax.Array):  # It may be the weights' own, which a step donates too.
            return copy_like(value, like)
        # A NumPy array goes straight to its shards. It is copied, since a CPU may share its memory.
        return placed_like(np.array(value), like)

    return fresh._replace(
        ema_step=placed_like(np.int32(step_count(step)), fresh.ema_step),
        ema_params=map_leaves(copy, fresh.ema_params),
    )


def _match_weight_paths(
    leaves: dict[Path, Any], weights: dict[Path, Any], noun: str
) -> dict[Path, Any]:
    """`leaves`, without the key that a Flax wrapper gains if it is restored without a target."""
    renamed = {}
    for path, leaf in leaves.items():
        own_path = path if path in weights else unwrapped_path(path)
        if own_path not in weights:
            raise ValueError(
                f"The leaf {name_of(path)!r} is in {noun}, but not in `params`, which have "
                f"{some_names(weights)}. Pass an average and weights of the same model."
            )
        renamed[own_path] = leaf
    return renamed


def _check_shape(path: Path, value: Any, like: Any, noun: str) -> Any:
    """`value`, if it has the shape of `like`. A PRNG key's stored data becomes a key again."""
    if is_key_data(value, like):
        value = wrapped_key(value, like)
    if np.shape(value) != like.shape:
        raise ValueError(
            f"The leaf {name_of(path)!r} has shape {np.shape(value)} in {noun} and {like.shape} "
            "in `params`. Pass an average and weights of the same model, neither replicated."
        )
    return value


def _check_kind(path: Path, value: Any, like: Any) -> None:
    """Refuses integers for floats, such as quantised weights, and complex numbers for real ones."""
    dtype = result_type(value)
    loses_a_part = jnp.iscomplexobj(value) and not jnp.iscomplexobj(like)
    if loses_a_part or (is_averaged(like.dtype) and not is_averaged(dtype)):
        raise ValueError(
            f"The leaf {name_of(path)!r} is {dtype} in `average`, but is averaged as {like.dtype}. "
            "Pass an average of these weights."
        )
