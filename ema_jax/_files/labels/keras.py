"""Keras's variables: an optimizer and metrics beside the layers, and the average of `use_ema`.

An HDF5 file numbers each object's variables under `vars`, and records neither their names nor the
order of the layers. An optimizer's are its count of steps, its rate, then with `use_ema` the
average of each trainable variable, and then its moments. See `BaseOptimizer.build` in
https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/base_optimizer.py
"""

from ema_jax._files import conventions
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.labels.branches import Branch
from ema_jax._files.labels.layout import Copy, Layout, Reason


def claim_training_state(layout: Layout) -> None:
    for node in layout.root.descendants():
        if isinstance(node.part, OpenedKeras):
            config = node.part.side_files.get("config.json")  # Only a .keras file has it.
            _claim_in_file(layout, node, bool(config and b'"use_ema": true' in config.read()))
        elif node.has(conventions.KERAS_OPTIMIZER_VARIABLES, conventions.KERAS_WEIGHTS):
            optimizer = node.children[conventions.KERAS_OPTIMIZER_VARIABLES]
            _claim_named_average(layout, optimizer, node.children[conventions.KERAS_WEIGHTS])


def _claim_in_file(layout: Layout, node: Branch, uses_ema: bool) -> None:
    """What `compile` adds to a model. A layer of any name is none of it."""
    for child in node.children.values():
        if child.key == conventions.KERAS_VARIABLES:
            continue
        if node.key in conventions.KERAS_LAYERS:
            _claim_in_file(layout, child, uses_ema)
        elif _is_optimizer(child, node):
            if uses_ema and child.key == conventions.KERAS_COMPILED_OPTIMIZER:
                # `fit` ends by writing that average over the weights, so a copy would undo ours.
                reason = Reason("Keras's optimizer, among whose arrays is the average of use_ema")
                arrays = (array for array in child.arrays if not array.is_scalar)
                layout.claim(child, "optimizer", reason, is_averaged=True, arrays=arrays)
            layout.claim(child, "optimizer", Reason("Keras's optimizer"))
        elif child.key in conventions.KERAS_METRICS and not _variables(child):
            layout.claim(child, "optimizer", Reason("Keras's metrics"))
        else:
            _claim_in_file(layout, child, uses_ema)


def _variables(node: Branch) -> list[Branch]:
    holder = node.children.get(conventions.KERAS_VARIABLES)
    numbered = holder.children if holder else {}
    return [numbered[key] for key in sorted(filter(str.isdecimal, numbered), key=int)]


def _is_optimizer(node: Branch, model: Branch) -> bool:
    """Its variables are a count and a rate, and then arrays in the shapes of other variables."""
    own = _variables(node)
    counts_steps = bool(own) and own[0].is_counter
    if node.key in conventions.KERAS_OPTIMIZER:
        return counts_steps or not own
    if not counts_steps or len(own) < 4 or not own[1].is_scalar:
        return False
    shapes = {x.leaf.shape for x in model.arrays if x not in own}
    return all(x.is_scalar or x.leaf.shape in shapes for x in own)


def _claim_named_average(layout: Layout, optimizer: Branch, weights: Branch) -> None:
    """In the state that `OrbaxCheckpoint` saves, each variable of `use_ema` has its name."""
    by_name = {array.key: array for array in optimizer.floats.values()}
    pairs = {}
    for path, array in weights.floats.items():
        slot = by_name.get("_".join(path) + conventions.KERAS_AVERAGE_SUFFIX)
        if slot is not None and slot.leaf.shape == array.leaf.shape:
            pairs[array.stored_path] = slot
    if pairs:
        branch = next(iter(pairs.values())).parent or optimizer
        layout.averages.append(Copy(branch, weights, {x: y.stored_path for x, y in pairs.items()}))
        reason = Reason("the average of Keras's use_ema")
        layout.claim(branch, "average", reason, of=weights, arrays=pairs.values())
