"""Reading the average that a checkpoint stores, whether `ema` or other code kept it."""

import dataclasses

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint
from ema_jax._files.formats import ORBAX
from ema_jax._files.labels.branches import MAIN, Branch
from ema_jax._files.labels.layout import Copy
from ema_jax._files.metrics import check_histories
from ema_jax._files.models import Model, view, with_statistics
from ema_jax._files.runs import run_at
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, PathLike, absolute, location
from ema_jax._files.stored_averages import (
    averaged_model,
    check_owns_statistics,
    live_arrays,
    masked_paths,
    own_average,
    with_average,
)
from ema_jax._paths import WRAPPER_KEY, PyTree, some_names
from ema_jax._text import warn
from ema_jax.checkpoint._like import leaves_from_like, restrict_to
from ema_jax.checkpoint._trees import read_tree


def load_ema(
    path: PathLike,
    like: PyTree = None,
    *,
    name: str | None = None,
    check_order: bool = True,
    collections: bool = False,
) -> PyTree:
    """Reads the stored average alone from a checkpoint. The optimizer's moments stay on disk.

    It is the state of `ema` or, failing that, a branch with the weights' leaves and shapes whose
    path has the word ema, average or averaging.

    Masked leaves come from the checkpoint's own weights. If it has none, they are `None`, or come
    from `like` with a warning.

    Args:
        path: A checkpoint in any format, or a run's folder for its latest step.
        like: Weights, or their shapes, whose structure, dtypes and sharding the result takes.
            Without them, the result is nested dicts of NumPy arrays. An array that is alone
            under the key `value` is then taken to be in one of Flax's wrappers, and unwrapped.
        name: Where there are several averages, an entry of `optax.named_chain` or a branch's path.
        check_order: Whether to refuse an average that is misplaced in its chain.
        collections: Return all variables: a `TrainState`'s `ema_variables`, or the state of an NNX
            optimizer's `ema_model`. The statistics are those of the run's `ema_name`, which a
            checkpoint does not record, so among several averages this needs `check_order=False`.
    """
    checkpoint = _open_latest(location(path))
    averages = checkpoint.layout.averages
    own = [average for average in averages if average.states]
    named = name and checkpoint.layout.root.at(name)
    is_a_branch = any(average.branch is named for average in averages if not average.states)
    if not own or is_a_branch:
        return _load_branch(checkpoint, like, name, collections)

    average = own_average(own, name, check_order)
    if average.weights is None:
        checkpoint, average = _with_its_step(checkpoint, average)
    if check_order and collections and _statistics_of(average):
        check_owns_statistics(average, checkpoint.layout)
    model = _own_model(checkpoint, average, collections)
    result = read_tree(model, like)
    if from_like := leaves_from_like(model, like):
        warn(
            f"{checkpoint.path} holds no weights for the masked {some_names(from_like)}, so `like` "
            "gave them. If they were trained, `like` must be the trained weights."
        )
    return result


def _open_latest(path: Location) -> Checkpoint:
    if not exists(path):
        raise FileNotFoundError(f"There is no folder or file {path}.")
    if run := run_at(path):
        check_histories(list(run.finished.values()))
        path = run.finished[max(run.finished)]
    return open_checkpoint(path)


def _with_its_step(item: Checkpoint, average: Copy) -> tuple[Checkpoint, Copy]:
    """If one item of an Orbax step was named, the weights may be in another."""
    path = absolute(item.path)
    if item.stored.format is ORBAX and exists(path.parent / conventions.ORBAX_STEP_FILE):
        step = open_checkpoint(path.parent)
        for each in step.layout.averages:
            if each.branch.path[1:] == average.branch.path and each.branch.path[0] in (
                path.name,
                MAIN,
            ):
                return step, each
    return item, average


def _own_model(checkpoint: Checkpoint, average: Copy, collections: bool) -> Model:
    """The averaged leaves and the live ones for those that were masked, or all the variables."""
    weights = average.weights
    state = average.branch.parent
    assert state is not None
    counter = state.children["ema_step"].arrays[0]
    is_nnx = counter.stored_path[-1] == WRAPPER_KEY  # NNX wraps even the step.
    arrays = live_arrays(average, checkpoint)
    if weights is None:
        statistics = _statistics_of(average) if collections else None
        if collections and not (statistics or is_nnx):
            raise ValueError(
                f"{checkpoint.path} holds no ema_jax.TrainState or model. Drop `collections=True`."
            )
        arrays = (statistics.spelled() if statistics else {}) | average.arrays
    elif collections and weights.key == "params" and not is_nnx:
        variables = with_statistics(weights)
        arrays = {x: y for each in variables for x, y in each.spelled(with_own_key=True).items()}
    elif collections:
        arrays = weights.spelled()
    origins = {key: array.stored_path for key, array in arrays.items()}
    model = view(checkpoint, origins, [weights or average.branch])
    if weights is None:
        return dataclasses.replace(model, masked=masked_paths(average))
    return with_average(model, average, with_statistics=collections)


def _statistics_of(average: Copy) -> Branch | None:
    holders = (node for node in average.branch.ancestors() if node.has("ema_collections"))
    return next((node.children["ema_collections"] for node in holders), None)


def _load_branch(
    checkpoint: Checkpoint, like: PyTree, name: str | None, collections: bool
) -> PyTree:
    """An average that other code kept, or a file that is one."""
    model = averaged_model(checkpoint, name)
    is_export = "ema_step" in checkpoint.stored.metadata and any(
        x[0] == "params" for x in model.leaves
    )
    if not collections and (is_export or len(model.branches) > 1):
        key = "params" if is_export else model.branches[0].key
        model = model.renamed({path[1:]: path for path in model.leaves if path[0] == key})
    return read_tree(restrict_to(like, model), like)
