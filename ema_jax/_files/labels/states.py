"""Finding the optimizers and the train states in a tree, by their keys and their fields."""

from collections.abc import Iterator

from ema_jax._files import conventions
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.labels.branches import MAIN, Branch, has_leaves_of
from ema_jax._files.labels.layout import Reason


def is_named_weights(node: Branch) -> bool:
    is_flax_optims = node.key == "target" and node.parent is not None and node.parent.has("state")
    return bool(node.key in conventions.WEIGHTS or is_flax_optims) and bool(node.floats)


def has_step(node: Branch) -> bool:
    return any(x.is_counter and x.key in conventions.STEP_COUNTERS for x in node.children.values())


def has_weights(node: Branch) -> bool:
    return any(map(is_named_weights, node.children.values()))


def is_named_state(node: Branch) -> bool:
    """Whether its own keys show a train state: known weights, beside a step or an optimizer."""
    has_optimizer = any(key in conventions.OPTIMIZER for key in node.children)
    return (has_optimizer or has_step(node) or node.has("target", "state")) and has_weights(node)


def is_one_model(node: Branch) -> bool:
    """Whether there is no need to look within it, where a layer may have any name."""
    if not node.children or isinstance(node.part, OpenedKeras):
        return True
    has_optimizer = any(key in conventions.OPTIMIZER for key in node.children)
    return is_named_weights(node) and not (has_optimizer or is_named_state(node))


def find_optimizers(node: Branch, root: Branch) -> dict[Branch, Reason]:
    """The largest branches that are optimizer state."""
    if reason := _by_key(node) or _by_fields(node, root):
        return {node: reason}
    found: dict[Branch, Reason] = {}
    if not is_one_model(node):
        for child in node.children.values():
            found |= find_optimizers(child, root)
    has_more = found and any(x.floats and x not in found for x in node.children.values())
    if found and not has_more and node is not root:  # A chain, or a partition.
        return {node: next(iter(found.values()))}
    return found


def _by_key(node: Branch) -> Reason | None:
    parent = node.parent
    if parent is None or is_named_state(node):  # An old nnx.Optimizer holds the model itself.
        return None
    if node.key in conventions.OPTIMIZER:
        names = conventions.OPTIMIZER
    elif node.key in conventions.OPTIMIZER_OR_LAYER:
        is_in_a_state = parent.is_folder or has_step(parent) or has_weights(parent)
        if not (is_in_a_state or (parent.part and node.key == "optimizer")):
            return None
        names = conventions.OPTIMIZER_OR_LAYER
    elif node.key in conventions.RESUME_FILES and node.is_folder:
        names = conventions.RESUME_FILES
    else:
        return None
    return Reason(f"{node.key!r} is the optimizer in {names.library(node.key)}")


def _by_fields(node: Branch, root: Branch) -> Reason | None:
    library = library_of_state(node)
    if library is None or is_named_weights(node):
        return None
    # A layer may well have `mu` and `nu`, or `count` and `mu`. An optimizer's mirror something.
    is_in_a_chain = node.key.isdecimal() and node.has("count")
    if library == "optax" and len(node.children) < 3 and not is_in_a_chain:
        moments = [child for child in node.children.values() if child.children and child.floats]
        outside = (x for x in root.descendants() if x.children and not x.lies_in(node))
        if not moments or not any(has_leaves_of(x, y.floats) for x in outside for y in moments):
            return None
    return Reason(f"has the fields of a state of {library}", "structure")


def library_of_state(node: Branch) -> str | None:
    """Whose optimizer state has just these fields. Outside a chain, optax.ema may be anything."""
    library = conventions.OPTIMIZER_STATES.library(node.children)
    if library is None and node.key.isdecimal():
        return conventions.OPTAX_EMA.library(node.children)
    return library


def cut_into_candidates(node: Branch, optimizers: dict[Branch, Reason]) -> list[Branch] | None:
    """The largest branches that hold no training state. None if that is all of `node`."""
    if node in optimizers:
        return []
    if is_one_model(node):
        return None
    inner = {child: cut_into_candidates(child, optimizers) for child in node.children.values()}
    if not is_named_state(node) and all(found is None for found in inner.values()):
        return None
    return [x for child, found in inner.items() for x in ([child] if found is None else found)]


def top_branches(node: Branch) -> Iterator[Branch]:
    """The candidates of a tree that is no train state, in which `--ema` may find a branch."""
    if not node.children or isinstance(node.part, OpenedKeras):
        yield node
    elif node.is_folder:
        for child in node.children.values():
            has_its_own = any(map(conventions.names_an_average, child.children))
            yield from top_branches(child) if has_its_own else [child]
    elif len(node.children) == 1 and not is_one_model(*node.children.values()):
        yield from top_branches(*node.children.values())
    else:
        yield from node.children.values()


def is_a_librarys_model(node: Branch) -> bool:
    """Whether it is a folder's main model, a folder that has one, or a Keras file."""
    return node.key == MAIN or MAIN in node.children or isinstance(node.part, OpenedKeras)
