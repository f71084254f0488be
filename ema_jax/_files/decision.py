"""Which leaves of the models are summed: by their labels, the item and the flags."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ema_jax._files.alike import check_alike, one_that_differs
from ema_jax._files.labels.branches import Branch
from ema_jax._files.labels.keys import parts_of
from ema_jax._files.models import Model
from ema_jax._files.plan import STACKED, Request
from ema_jax._paths import NoMatch, Path, matching, name_of


class Decision(NamedTuple):
    """Keys of the last model.

    Attributes:
        summed: Those that are averaged. The rest are copied.
        weights: Those that are, or but for a flag would be.
        flags: For those that a flag or a mask decided, its name.
    """

    summed: set[Path]
    weights: set[Path]
    flags: dict[Path, str]


def decide(
    models: Sequence[Model],
    request: Request,
    masked: Collection[Path],
    followers: Mapping[Path, Path],
    stacked: Collection[Path],
) -> Decision:
    """Refuses inputs that differ in what is summed, and arrays of which that is unknown."""
    last = models[-1]
    flags = dict.fromkeys(_matching(models, request.include), "--include")
    flags = {key: x for key, x in flags.items() if _is_floating(last, key)}
    flags |= dict.fromkeys(masked, "mask")
    flags |= dict.fromkeys(_matching(models, request.exclude), "--exclude")
    # A copy and its weights must go on matching, so a flag on one is a flag on both.
    for copy, raw in {**last.checkpoint.layout.masters, **followers}.items():
        pair = [last.keys[origin] for origin in (copy, raw) if origin in last.keys]
        if flag := next((flags[key] for key in pair if key in flags), None):
            flags |= dict.fromkeys(pair, flag)
    for key in stacked:
        if flags.get(key, "--include") != "--include":
            raise ValueError(f"{name_of(key)!r} is stacked, so {flags[key]} must spare it.")
        flags[key] = STACKED
    included = {key for key, flag in flags.items() if flag == "--include"}
    excluded = flags.keys() - included

    weights = labelled_as_weights(last) | included
    _check_unknown(models, weights | excluded)
    for other in {model.checkpoint.layout: model for model in models}.values():
        if other.checkpoint.layout is not last.checkpoint.layout:
            unknown = {key for key in other.leaves if other.group(key).role == "unknown"}
            lost = unknown - last.leaves.keys() if other.scope is None else set()
            check_alike([other, last], (labelled_as_weights(other) | lost) - excluded, request)
    check_alike(models, weights - excluded, request)
    return Decision(weights - excluded, weights, flags)


def labelled_as_weights(model: Model) -> set[Path]:
    """The floating leaves that are summed where no flag says otherwise."""
    layout = model.checkpoint.layout
    origins = {key: model.origin(key) for key, x in model.leaves.items() if x.dtype.is_floating}
    floats = set(origins.values())
    if model.scope is None:
        taken = floats & layout.averaged or (floats if model.average else set())
    else:
        named = floats & {array.stored_path for array in model.scope.arrays}
        taken = named & layout.averaged or named  # Naming what is no model says that it is one.
        taken |= {copy for copy, raw in layout.masters.items() if raw in taken}
    return {key for key, origin in origins.items() if origin in taken}


def keys_for_flags(model: Model) -> dict[Path, Path]:
    """Each leaf's key, by the path that a flag or a mask gives it, which starts below the item."""
    if model.scope is None or model.scope is model.branches[0]:
        return {key: key for key in model.leaves}
    return {path: model.keys[array.stored_path] for path, array in model.scope.spelled().items()}


def _is_floating(model: Model, key: Path) -> bool:
    return key in model.leaves and model.leaves[key].dtype.is_floating


def _matching(models: Sequence[Model], patterns: Sequence[str]) -> set[Path]:
    """A glob may name a leaf of any input, as it is spelled or with `/` between all its parts."""
    if not patterns:
        return set()
    keys: dict[Path, Path] = {}
    for model in {model.checkpoint.layout: model for model in models}.values():
        keys |= keys_for_flags(model)
    keys |= {parts_of(path): key for path, key in keys.items()}
    try:
        return {keys[path] for path in matching(keys, patterns)}
    except NoMatch as error:
        if len(models[-1].leaves) == len(models[-1].checkpoint.stored.leaves):
            raise
        raise ValueError(
            f"{error} Those are the paths within the one model that is taken. To reach the rest "
            "of the checkpoint, use --format same."
        ) from None


def _check_unknown(models: Sequence[Model], settled: Collection[Path]) -> None:
    """An unknown array can be copied only if all the inputs share it."""
    last = models[-1]
    for group in last.checkpoint.layout.groups:
        if group.role != "unknown":
            continue
        for array in [x for x in group.floats if not x.is_scalar] or group.floats:
            key = last.keys.get(array.stored_path)
            is_in_scope = last.scope is None or array.lies_in(last.scope)
            if key is None or key in settled or not is_in_scope:
                continue
            if one_that_differs(models, key):
                has_own_branch = len(group.arrays) == len(group.branch.arrays)
                raise _unknown_error(
                    last, group.branch if has_own_branch else array, group.why.rule
                )


def _unknown_error(model: Model, branch: Branch, why: str) -> ValueError:
    start = len(model.scope.name) + 1 if model.scope and model.scope.name else 0
    glob = re.sub(r"[*?[]", r"[\g<0>]", branch.name[start:])
    return ValueError(
        f"{branch} in {model.path} {why}, and differs among the inputs. If it holds weights, pass "
        f"--include {shlex.quote(glob)} or include={glob!r}. To take it from the last input, as a "
        f"replay buffer or a moment needs, pass --exclude {shlex.quote(glob)} or "
        f"mask=ema_jax.select(exclude={glob!r})."
    )
