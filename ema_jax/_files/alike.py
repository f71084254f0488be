"""Whether the inputs are of one model and, if they are steps of a run, of one history."""

import itertools
import shlex
from collections.abc import Collection, Sequence

from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.mix.leaves import Leaf, Missing, are_equal
from ema_jax._files.mix.mix import Source
from ema_jax._files.models import Model
from ema_jax._files.plan import Request
from ema_jax._paths import Path, name_of


class Incomplete(ValueError):
    """The last input lacks leaves that an earlier one has, as while it is written or deleted."""


def check_alike(models: Sequence[Model], summed: Collection[Path], request: Request) -> None:
    """Refuses models in which these leaves are missing, or differ in shape or dtype."""
    for model in models:
        for key, leaf in model.leaves.items():
            if isinstance(leaf, Missing) and model.group(key).role != "optimizer":
                raise leaf.error
    first, *others = models
    may_cast = request.dtype is not None or request.may_cast
    for other in others:
        pairs = ((key, first.leaves.get(key), other.leaves.get(key)) for key in summed)
        unlike = [
            (key, one, two)
            for key, one, two in pairs
            if not (one and two and (one.shape, one.dtype) == (two.shape, two.dtype))
        ]
        for key, one, two in sorted(unlike, key=lambda each: each[0]):
            if not (one or two):  # Another input has it, and is compared in its turn.
                continue
            if one and two and one.dtype.kind == two.dtype.kind == "f" and one.shape == two.shape:
                if may_cast:
                    continue
                fix = "Choose the result's type with --dtype or `dtype=`."
            else:
                fix = _fix_for(key, first if one else other, is_missing=not (one and two))
            raise (ValueError if two else Incomplete)(
                f"{name_of(key)!r} is {_described(one)} in {first.path} but {_described(two)} in "
                f"{other.path}. {fix}"
            )


def _fix_for(key: Path, holder: Model, *, is_missing: bool) -> str:
    layout = holder.checkpoint.layout
    if is_missing and layout.models and holder.group(key).role == "average":
        return (
            "The run's average was added or removed between them. Average the weights alone with "
            f"--item {layout.models[0].name}, or choose steps on one side with --from or --until."
        )
    return (
        "Average checkpoints of one model, and give a sharded one by its index. To have this leaf "
        f"as the last input does, use --exclude {shlex.quote(name_of(key))} or `mask=`."
    )


def _described(leaf: Leaf | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"


def one_that_differs(sources: Sequence[Source], key: Path) -> Source | None:
    """An input whose leaf has other bits than the last one's, or None if all share it."""
    *others, last = sources
    return next((x for x in others if not are_equal(x.leaves.get(key), last.leaves[key])), None)


def check_order(steps: Sequence[Checkpoint]) -> None:
    """Refuses steps of a run whose own records contradict the order of their names."""
    recorded = [(each, step) for each in steps if (step := each.step()) is not None]
    for (earlier, early), (later, late) in itertools.pairwise(recorded):
        if early > late:
            raise ValueError(
                f"{earlier.path} records step {early} and {later.path} step {late}, which "
                "contradicts their names, as after a restart. Keep to one run with --until, --from "
                "or --match."
            )
