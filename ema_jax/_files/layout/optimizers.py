"""Which branches are optimizer state, and what within them mirrors the weights.

An optimizer mirrors some weights, under optax's field names or beside a counter. Mirroring alone
proves nothing, since twin critics mirror each other, and neither does a name that sounds right.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ema_jax._chains import WRAPPED_STATES
from ema_jax._files import conventions
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.layout.branches import Branch, Mirrors, is_named_weights, nearest, shared_words
from ema_jax._files.layout.labels import Reason


class Mirror(NamedTuple):
    """A branch within an optimizer that has the leaves of some weights."""

    branch: Branch
    weights: list[Branch]  # The nearest, which are several only if they are equally near.
    is_moment: bool  # Whether it is in a field that is known to hold no copy of the weights.


def find_optimizers(node: Branch, mirrors: Mirrors, in_model: bool = False) -> dict[Branch, Reason]:
    """The largest branches that are optimizer state.

    Args:
        node: Where to look.
        mirrors: Of the whole checkpoint.
        in_model: Whether it lies in something named as weights, where a layer may have any name.
    """
    if not node.children or isinstance(node.part, OpenedKeras):
        return {}
    if node.is_folder or (
        node.subtrees(conventions.WEIGHTS) and not _lies_in_trained_weights(node)
    ):
        in_model = False
    elif is_named_weights(node):
        in_model = True
    reason = _by_convention(node, mirrors, in_model) or _by_structure(node, mirrors, in_model)
    if reason is not None:
        return {node: reason}

    found: dict[Branch, Reason] = {}
    for child in node.children.values():
        found |= find_optimizers(child, mirrors, in_model)
    rest = [x for x in node.children.values() if x not in found and x.floats] if found else []
    if found and not rest and not node.part and not node.has_step:  # A chain, or a partition.
        return {node: next(iter(found.values()))}
    if not in_model and _sounds_like_an_optimizer(node) and not _holds_its_weights(node, mirrors):
        reason = _by_sound(node, mirrors, found)
    return found if reason is None else {node: reason}


def _lies_in_trained_weights(node: Branch) -> bool:
    """Whether an optimizer lies outside it, so that a `model` in it is a layer, and no state's."""
    names = conventions.OPTIMIZER, conventions.OPTIMIZER_BESIDE_WEIGHTS
    around = (x for x in (node, *node.ancestors()) if is_named_weights(x))
    return not node.has_step and any(x.parent and x.parent.subtrees(*names) for x in around)


def _by_convention(node: Branch, mirrors: Mirrors, in_model: bool) -> Reason | None:
    if node.key in conventions.OPTIMIZER:
        library = conventions.OPTIMIZER.library(node.key)
    elif node.key in conventions.OPTIMIZER_BESIDE_WEIGHTS and not in_model and _is_in_a_state(node):
        library = conventions.OPTIMIZER_BESIDE_WEIGHTS.library(node.key)
    else:
        return None
    if _holds_its_weights(node, mirrors):
        return None
    return Reason(f"{node.key!r} is the optimizer in {library}", "convention")


def _is_in_a_state(node: Branch) -> bool:
    parent = node.parent
    if parent is None:
        return False
    return (
        parent.is_folder or parent.has_step or any(map(is_named_weights, parent.children.values()))
    )


def _holds_its_weights(node: Branch, mirrors: Mirrors) -> bool:
    """An old nnx.Optimizer holds the model itself, and one from flax.optim does as `target`."""
    if not any(node.has(*keys) for keys in conventions.OPTIMIZER_WITH_WEIGHTS):
        return False
    inner = node.subtrees(conventions.WEIGHTS_IN_OPTIMIZER)
    return any(not _mirrored_outside(weights, node, mirrors) for weights in inner)


def _by_structure(node: Branch, mirrors: Mirrors, in_model: bool) -> Reason | None:
    library = conventions.OPTIMIZER_STATES.library(node.children)
    counters = [x for x in node.children.values() if x.is_counter]
    if not library:  # A tuple's fields have no names.
        counters = [x for x in counters if x.key in conventions.OPTIMIZER_COUNTERS or x.key == "0"]
    is_in_chain = node.key.isdecimal()
    if is_in_chain and not in_model:  # Elsewhere, optax.ema may average the weights.
        library = library or conventions.OPTAX_EMA.library(node.children)
    if not (library or counters):
        return None
    fields = [child for child in node.children.values() if child.floats]
    mirrored = [_mirrored_outside(field, node, mirrors) for field in fields]

    if library:
        reason = Reason(f"has the fields of a state of {library}", "structure")
        is_unmistakable = len(node.children) > 2 or library != "optax"
        if in_model:
            return reason if counters and any(mirrored) else None
        if any(mirrored) or is_unmistakable or (counters and is_in_chain):
            return reason
        if not fields:
            return reason if counters else None
        return Reason(f"has the field names of {library}", "guess") if is_in_chain else None

    # Train states and averages have counters too, and keep the names of what they mirror.
    pairs = [pair for pair in zip(fields, mirrored, strict=True) if not pair[0].is_scalar]
    if in_model or not pairs or not all(weights for _, weights in pairs):
        return None
    names = [node.name, *(field.key for field, _ in pairs)]
    is_twin = any(field.key == each.key for field, weights in pairs for each in weights)
    if is_twin or any(is_named_weights(field) for field, _ in pairs):
        return None
    if any(conventions.names_an_average(x) and x not in conventions.MOMENTS for x in names):
        return None
    return Reason("mirrors the weights beside a counter", "structure")


def _sounds_like_an_optimizer(node: Branch) -> bool:
    return bool(conventions.words_in(node.key) & conventions.OPTIMIZER_WORDS)


def _by_sound(node: Branch, mirrors: Mirrors, within: Mapping[Branch, Reason]) -> Reason | None:
    """Weaker evidence is enough for a branch such as `g_opt`, but its name alone is not."""
    if within:
        # What its moments mirror may lie beside them. Then this is a train state.
        inner = (x for state in within for x in mirrors_in(state, mirrors, within))
        owns_weights = any(each.lies_in(node) for x in inner for each in x.weights)
        is_copy = any(
            _mirrored_outside(x, node, mirrors) for x in node.children.values() if x not in within
        )
        if owns_weights and not is_copy:
            return None
        return Reason("is named as an optimizer, and holds one's state", "structure")
    for each in node.descendants():
        fields = each.children
        is_state = conventions.OPTIMIZER_STATES.library(fields) or conventions.OPTAX_EMA.library(
            fields
        )
        is_field = each.key in conventions.MOMENTS or each.key.isdecimal()
        is_counter = each.is_counter and each.key in conventions.OPTIMIZER_COUNTERS
        is_moment = each is not node and is_field and _mirrored_outside(each, node, mirrors)
        if is_state or is_counter or is_moment:
            return Reason("is named as an optimizer, and has one's fields", "structure")
    if "state" in conventions.words_in(node.key):
        return Reason("is named as an optimizer's state", "guess")
    return None


def _mirrored_outside(field: Branch, state: Branch, mirrors: Mirrors) -> list[Branch]:
    """The branches outside a state that one of its fields mirrors."""
    found = [each for each in mirrors.holding(field.floats) if not each.lies_in(state)]
    if field.children:
        return found
    # Any two arrays may have one shape, so a single one needs a name as well.
    return [each for each in found if is_named_weights(each) or shared_words(each, field)]


def mirrors_in(state: Branch, mirrors: Mirrors, optimizers: Collection[Branch]) -> Iterator[Mirror]:
    """The largest branches of an optimizer's state that mirror something outside all optimizers."""
    is_known = bool(conventions.OPTIMIZER_STATES.library(state.children))
    for field in state.children.values():
        is_moment = field.key in conventions.MOMENTS or (is_known and field.key != "ema_params")
        is_moment |= bool(conventions.OPTAX_EMA.library(state.children))
        weights = [
            each
            for each in _mirrored_outside(field, state, mirrors)
            if not any(map(each.lies_in, optimizers))
            and (field.children or is_moment or is_named_weights(each))
        ]
        raw = [each for each in weights if not conventions.names_an_average(each.name)]
        if weights:
            yield Mirror(field, nearest(field, raw or weights), is_moment)
        elif field.key in WRAPPED_STATES or not is_known:
            yield from mirrors_in(field, mirrors, optimizers)
