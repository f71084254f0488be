"""Keras's variables: an optimizer and metrics beside the layers, and the average of `use_ema`.

An HDF5 file numbers each object's variables under `vars`, and records neither their names nor the
order of the layers. An optimizer's are its count of steps, its rate, then with `use_ema` the
average of each trainable variable, and then its moments. See `BaseOptimizer.build` in
https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/base_optimizer.py
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.labels import Copy, Group, Reason
from ema_jax._files.mix.leaves import relative_distance
from ema_jax._paths import name_of
from ema_jax._text import some_of

_SAMPLED_VALUES = 1024
# Distances from the weights, relative to their norm. Moments are small, so theirs is about 1.
_FARTHEST = 0.8
_MAY_BE_AN_AVERAGE = 0.97
_ALIKE = 1.15  # The largest `_gap` of a variable's own average, however young.
_MARGIN = 0.15  # A second layer whose gap is within this of the best one's is a close call.
KERAS_AVERAGE = Reason("the average of Keras's use_ema", "convention")


def keras_training_state(node: Branch) -> Iterator[Group]:
    """What `compile` adds to a model. A layer of any name is none of it."""
    for child in node.children.values():
        if child.key == conventions.KERAS_VARIABLES:
            continue
        words = conventions.words_in(child.key)
        slots = _variables(child)
        counts_steps = bool(slots) and slots[0].is_counter
        if node.key in conventions.KERAS_LAYERS:
            yield from keras_training_state(child)
        elif child.key in conventions.KERAS_OPTIMIZER and (counts_steps or not slots):
            yield Group(child, "optimizer", Reason("Keras's optimizer", "convention"), "none")
        elif counts_steps and (words & conventions.OPTIMIZER_WORDS or _has_slots(slots, node)):
            reason = Reason("starts with a count of steps, as Keras's optimizers do", "structure")
            yield Group(child, "optimizer", reason, "none")
        elif child.key in conventions.KERAS_METRICS and not slots:
            yield Group(child, "other", Reason("Keras's metrics", "convention"), "none")
        elif (
            conventions.METRICS_WORD in words
            and not slots
            and all(x.is_scalar for x in child.arrays.values())
        ):
            yield Group(child, "other", Reason("a list of scalar metrics", "structure"), "none")
        else:
            yield from keras_training_state(child)


def _variables(node: Branch) -> list[Branch]:
    holder = node.children.get(conventions.KERAS_VARIABLES)
    numbered = holder.children if holder else {}
    return [numbered[key] for key in sorted(filter(str.isdecimal, numbered), key=int)]


def _has_slots(variables: list[Branch], model: Branch) -> bool:
    """Whether a count and a rate are followed by arrays of the shapes of other variables."""
    if len(variables) < 4 or not variables[1].is_scalar:
        return False
    shapes = {x.leaf.shape for x in model.arrays.values() if x not in variables}
    return all(x.is_scalar or x.leaf.shape in shapes for x in variables)


def numbered_average(optimizer: Group, model: Branch, weights: Collection[Branch]) -> Copy | None:
    """Pairs an optimizer's first variables with the weights, if they are an average of those.

    Keras starts that average from the weights, so it lies near them, and moments do not. An average
    that cannot be paired becomes the optimizer's doubt.
    """
    config = model.part and model.part.side_files.get("config.json")  # Only a .keras file has it.
    is_declared = config and optimizer.branch.key == conventions.KERAS_COMPILED_OPTIMIZER
    if config and is_declared and b'"use_ema": true' not in config.read():
        return None
    state = optimizer.branch.children.get(conventions.KERAS_INNER_OPTIMIZER, optimizer.branch)
    slots = _variables(state)[1:]
    layers = map(_variables, model.descendants())
    pairs, close_calls = _pair_up(slots, [x for x in layers if x and x[0] in weights])
    distance = relative_distance((slot.leaf, variable.leaf) for variable, slot in pairs.items())
    if not slots or not (is_declared or (pairs and distance < _MAY_BE_AN_AVERAGE)):
        return None

    # The moments that follow are of the same variables, so none may have another weight's shape.
    unaveraged = {x.leaf.shape for x in weights if x.leaf.shape} - {x.leaf.shape for x in pairs}
    is_whole = pairs and not any(slot.leaf.shape in unaveraged for slot in slots)
    if not (is_whole and (is_declared or distance < _FARTHEST)):
        if not is_declared and len(pairs) == 1:  # One moment may lie near its weight by chance.
            return None
        optimizer.doubt = (
            f"{state.name!r} seems to hold the average of Keras's use_ema, but it cannot be paired "
            "with the weights. So it is copied from the last input, and a resumed `fit` would end "
            "with it. To average it, name its variables with --include or `include=`."
        )
        return None
    average = _as_copy(state.children[conventions.KERAS_VARIABLES], model, pairs)
    if close_calls:
        average.doubt = (
            "Keras does not record which layer each variable of use_ema belongs to. They are "
            f"paired by their values, which is a close call for {some_of(close_calls)}. To be "
            "sure, load the file in Keras, and call optimizer.finalize_variable_values."
        )
    return average


def _pair_up(
    slots: list[Branch], layers: list[list[Branch]]
) -> tuple[dict[Branch, Branch], list[str]]:
    """Each variable's slot, and the names of the layers that another fitted almost as well."""
    sample = functools.cache(lambda array: array.leaf.sample(_SAMPLED_VALUES))

    def gap(slot: Branch, variable: Branch) -> float:
        if slot.leaf.shape != variable.leaf.shape or not variable.leaf.dtype.is_floating:
            return math.inf
        return _gap(sample(slot), sample(variable))

    def layer_gap(start: int, layer: list[Branch]) -> float:
        """Scales of two norms are all near 1, so their offsets must tell them apart."""
        gaps = [min(gap(*pair), 3) for pair in zip(slots[start:], layer[:2], strict=False)]
        return sum(gaps) / len(gaps)

    pairs: dict[Branch, Branch] = {}
    close_calls = []
    rest: list[Branch] = []  # The current layer's variables. Its trainable ones come first.
    for index, slot in enumerate(slots):
        # A shape is enough to start a layer, unless the slot may as well be the rate, the first
        # moment, or the current layer's next variable.
        limit = gap(slot, rest[0]) if rest else math.inf
        may_go_on = limit < math.inf
        first_shape = next(iter(pairs)).leaf.shape if pairs else ()
        if may_go_on or slot.leaf.shape == first_shape:
            limit = min(limit, _ALIKE if slot.leaf.shape else _ALIKE / 2)
        rivals = [layer for layer in layers if gap(slot, layer[0]) < limit]
        if rivals:
            rest, *others = sorted(rivals, key=functools.partial(layer_gap, index))
            layers.remove(rest)
            best = layer_gap(index, rest)
            has_a_rival = others and layer_gap(index, others[0]) < best + min(best, _MARGIN)
            if has_a_rival or (may_go_on and gap(slot, rest[0]) >= 1):  # No nearer than zero is.
                close_calls.append(repr(name_of(rest[0].path[:-2])))
        elif slot.is_scalar and not pairs:
            continue
        elif not may_go_on:
            break
        pairs[rest[0]] = slot
        rest = rest[1:]
    return pairs, close_calls


def _gap(average: np.ndarray, weights: np.ndarray) -> float:
    """0 for equal values, and about 1.5 for unrelated ones.

    A young average has made only a part of the weights' move from a constant start. It then lies
    far from them, or no nearer than from another layer's, but is correlated with them.
    """
    distance = np.linalg.norm(average - weights) / max(np.linalg.norm(weights), 1e-30)
    first, second = average - average.mean(), weights - weights.mean()
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    # Weights that are still one constant, as a frozen norm's are, have a constant average.
    correlation = np.vdot(first, second).real / norms if norms else not first.any()
    return float(min(distance, 2) + (1 - correlation) / 2)


def named_average(optimizer: Branch, weights: Branch) -> Copy | None:
    """The same in the state that `OrbaxCheckpoint` saves, where each variable has its name."""
    by_name = {array.key: array for array in optimizer.floats.values()}
    pairs = {}
    for path, array in weights.floats.items():
        slot = by_name.get("_".join(path) + conventions.KERAS_AVERAGE_SUFFIX)
        if slot is not None and slot.leaf.shape == array.leaf.shape:
            pairs[array] = slot
    if not pairs:
        return None
    return _as_copy(next(iter(pairs.values())).parent or optimizer, weights, pairs)


def _as_copy(branch: Branch, weights: Branch, pairs: Mapping[Branch, Branch]) -> Copy:
    return Copy(
        branch,
        weights,
        stand_ins={raw.stored_path: slot.stored_path for raw, slot in pairs.items()},
        arrays={raw.path[len(weights.path) :]: slot for raw, slot in pairs.items()},
    )
