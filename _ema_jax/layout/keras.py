"""Keras's variables: an optimizer and metrics beside the layers, and the average of `use_ema`.

An HDF5 file numbers each object's variables under `vars`, and records neither their names nor the
order of the layers. An optimizer's are its count of steps, its rate, then with `use_ema` the
average of each trainable variable, and then its moments. See `BaseOptimizer.build` in
https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/base_optimizer.py
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from _ema_jax import conventions
from _ema_jax.layout.branches import Branch
from _ema_jax.layout.labels import Copy, Group, Reason

_SAMPLED_VALUES = 1024
_FARTHEST = 0.8  # Of the weights' norm. Moments lie further from them.
KERAS_AVERAGE = Reason("the average of Keras's use_ema", "convention")


def keras_training_state(node: Branch) -> Iterator[Group]:
    """What `compile` adds to a model. A layer of any name is none of it."""
    for child in node.children.values():
        if child.key == "vars":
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
        elif "metrics" in words and not slots and all(x.is_scalar for x in child.arrays.values()):
            yield Group(child, "other", Reason("a list of scalar metrics", "structure"), "none")
        else:
            yield from keras_training_state(child)


def _variables(node: Branch) -> list[Branch]:
    numbered = node.children["vars"].children if "vars" in node.children else {}
    return [numbered[key] for key in sorted(filter(str.isdecimal, numbered), key=int)]


def _has_slots(variables: list[Branch], model: Branch) -> bool:
    """Whether a count and a rate are followed by arrays of the shapes of other variables."""
    if len(variables) < 4 or not variables[1].is_scalar:
        return False
    shapes = {x.leaf.shape for x in model.arrays.values() if x not in variables}
    return all(x.is_scalar or x.leaf.shape in shapes for x in variables)


def numbered_average(optimizer: Branch, model: Branch, weights: Collection[Branch]) -> Copy | None:
    """Pairs an optimizer's first variables with the weights, if they are an average of those.

    Keras starts that average from the weights, so it lies near them, and moments do not.
    """
    config = model.part and model.part.side_files.get("config.json")  # Only a .keras file has it.
    if config and optimizer.key == "optimizer" and b'"use_ema": true' not in config.read():
        return None
    optimizer = optimizer.children.get("inner_optimizer", optimizer)  # Under loss scaling.
    slots = list(itertools.dropwhile(lambda x: x.is_scalar, _variables(optimizer)))
    layers = [_variables(node) for node in model.descendants() if "vars" in node.children]
    layers = [layer for layer in layers if layer and layer[0] in weights]

    @functools.cache
    def sample(array: Branch) -> np.ndarray:
        return array.leaf.sample(_SAMPLED_VALUES)

    def gap(slot: Branch, variable: Branch) -> float:
        if slot.leaf.shape != variable.leaf.shape or not variable.leaf.dtype.is_floating:
            return math.inf
        difference = float(np.linalg.norm(sample(slot) - sample(variable)))
        return difference / max(float(np.linalg.norm(sample(variable))), 1e-30)

    def layer_gap(start: int, layer: list[Branch]) -> float:
        """Scales of two norms are all near 1, so their offsets must tell them apart."""
        pairs = zip(slots[start:], layer[:2], strict=False)
        return sum(min(gap(*pair), 2) for pair in pairs) / len(layer[:2])

    pairs: dict[Branch, Branch] = {}
    rest: list[Branch] = []  # The current layer's variables. Its trainable ones come first.
    for index, slot in enumerate(slots):
        rivals = [layer for layer in layers if gap(slot, layer[0]) < _FARTHEST]
        best = min(rivals, key=functools.partial(layer_gap, index), default=None)
        goes_on = gap(slot, rest[0]) if rest else math.inf
        if best is not None and gap(slot, best[0]) < goes_on:
            layers.remove(best)
            rest = best
        elif goes_on == math.inf:
            break
        pairs[rest[0]] = slot
        rest = rest[1:]
    # The moments that follow are of the same variables, so none may have another weight's shape.
    unaveraged = {x.leaf.shape for x in weights if x.leaf.shape} - {x.leaf.shape for x in pairs}
    if not pairs or any(slot.leaf.shape in unaveraged for slot in slots[len(pairs) :]):
        return None
    return _as_copy(optimizer.children["vars"], model, pairs)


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
