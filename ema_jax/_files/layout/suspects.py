"""Arrays that a name, an order or a value marks as other than they are taken for: the doubts."""

from collections.abc import Collection

from ema_jax._files import conventions
from ema_jax._files.layout.branches import Branch, Mirrors, distance
from ema_jax._files.layout.labels import NEAR, Group, Reason
from ema_jax._files.layout.optimizers import Mirror
from ema_jax._paths import name_of, some_names

INCLUDE_OR_EXCLUDE = "Settle it with --include or --exclude, or in Python `include=` or `mask=`."


def unconfirmed_master(optimizer: Branch, moments: Collection[Mirror]) -> Group:
    """What an optimizer names as a master copy. One that mirrors no weights cannot be confirmed."""
    arrays = [
        array
        for path, array in optimizer.floats.items()
        if conventions.MASTER_WORD in conventions.words_in(name_of(path))
        and not any(each.is_moment and array.lies_in(each.branch) for each in moments)
    ]
    doubt = (
        f"{some_names(x.path for x in arrays)} is copied from the last input as optimizer state. "
        f"If it is a master copy, a resumed run drops the average. {INCLUDE_OR_EXCLUDE}"
    )
    reason = Reason("is named as a master copy", "guess")
    return Group(optimizer, "optimizer", reason, "none", doubt=doubt, arrays=arrays)


def lies_in_optax_ema(branch: Branch) -> bool:
    """Whether it is a field of a state of optax.ema."""
    return bool(branch.parent and conventions.OPTAX_EMA.library(branch.parent.children))


def doubt_of_optax_ema(branch: Branch, mirrors: Mirrors) -> str | None:
    """Outside a chain, only its values tell whether optax.ema averages weights or their updates."""
    if not (branch.children and lies_in_optax_ema(branch)):
        return None
    distances = [distance(branch, weights) for weights in mirrors.holding(branch.floats)]
    if min(distances, default=0) <= NEAR:
        return None
    return (
        f"{branch.name!r} is averaged as the weights are, but lies far from them: optax.ema may as "
        f"well average the updates. {INCLUDE_OR_EXCLUDE}"
    )


def moments_in_flat_file(file: Branch) -> Group:
    """Optimizer state in a file of one model, whose keys show no branches."""
    arrays = [child for child in file.children.values() if child.leaf is not None]
    if file.part and file.part.format.has_names:
        arrays = [array for array in arrays if _is_dotted_moment(array.key)]
    else:
        arrays = _numbered_moments(arrays)
    doubt = (
        f"{some_names(x.path for x in arrays)} may be optimizer state, but is averaged as part of "
        f"one model. {INCLUDE_OR_EXCLUDE}"
    )
    reason = Reason("looks like an optimizer's moments", "guess")
    return Group(file, "other", reason, doubt=doubt, arrays=arrays)


def _is_dotted_moment(key: str) -> bool:
    first, *others = key.split(".")
    is_optimizer = first in conventions.OPTIMIZER or first in conventions.OPTIMIZER_BESIDE_WEIGHTS
    return is_optimizer and any(each in conventions.MOMENTS for each in others)


def _numbered_moments(arrays: list[Branch]) -> list[Branch]:
    """After a model come optax's int32 count, and then each moment in the model's shapes."""
    shapes = []
    for index, array in enumerate(arrays):
        if array.is_counter and array.leaf.dtype.name == "int32":
            following = [each for each in arrays[index:] if each.leaf.shape]
            if shapes and [each.leaf.shape for each in following] in (shapes, 2 * shapes):
                return following
        elif array.leaf.shape and array.leaf.dtype.is_floating:
            shapes.append(array.leaf.shape)
    return []
