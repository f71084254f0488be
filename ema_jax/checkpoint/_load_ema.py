"""Reading the average that a checkpoint stores, whether `ema` or other code kept it."""

import dataclasses

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, Model, open_checkpoint
from ema_jax._files.checks import check
from ema_jax._files.formats import ORBAX
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.choosing import with_statistics
from ema_jax._files.layout.labels import Copy
from ema_jax._files.planning import plan
from ema_jax._files.recipe import Request
from ema_jax._files.runs import run_at
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, PathLike, absolute, location
from ema_jax._files.stored_averages import (
    as_read,
    live_arrays,
    masked_paths,
    own_average,
)
from ema_jax._paths import WRAPPER_KEY, PyTree, name_of, some_names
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
    is_a_branch = any(average.name == name for average in averages if not average.states)
    if not own or is_a_branch:
        return _load_branch(checkpoint, like, name, collections)

    average = own_average(own, name, check_order)
    if average.weights is None:
        checkpoint, average = _with_its_step(checkpoint, average)
    if check_order and collections:
        _check_statistics(average, own)
    model = _own_model(checkpoint, as_read(average, checkpoint), collections)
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
        run.warn(start=max(run.finished))
        path = run.finished[max(run.finished)]
    return open_checkpoint(path)


def _with_its_step(item: Checkpoint, average: Copy) -> tuple[Checkpoint, Copy]:
    """If one item of an Orbax step was named, the weights may be in another."""
    path = absolute(item.path)
    if item.stored.format is ORBAX and exists(path.parent / conventions.ORBAX_STEP_FILE):
        step = open_checkpoint(path.parent)
        for each in step.layout.averages:
            if each.branch.path == (path.name, *average.branch.path):
                return step, each
    return item, average


def _own_model(checkpoint: Checkpoint, average: Copy, collections: bool) -> Model:
    """The averaged leaves and the live ones for those that were masked, or all the variables."""
    weights = average.weights
    state = average.branch.parent
    assert state is not None
    counter = next(iter(state.children["ema_step"].arrays.values()))
    is_nnx = counter.stored_path[-1] == WRAPPER_KEY  # NNX wraps even the step.
    arrays = live_arrays(average, checkpoint)
    if weights is None:
        statistics = _statistics_of(average) if collections else None
        if collections and not (statistics or is_nnx):
            raise ValueError(
                f"{checkpoint.path} holds no ema_jax.TrainState or model. Drop `collections=True`."
            )
        arrays = (statistics.arrays if statistics else {}) | average.arrays
    elif collections and weights.key == "params" and not is_nnx:
        variables = {("params",): weights} | with_statistics(weights)
        variables.pop((), None)
        arrays = {(*key, *x): y for key, each in variables.items() for x, y in each.arrays.items()}
    elif collections:
        arrays = weights.arrays
    model = checkpoint.view({path: array.stored_path for path, array in arrays.items()})
    if weights is None:
        return dataclasses.replace(model, masked=masked_paths(average))
    return model.replaced(average.stand_ins if collections else average.own_stand_ins)


def _statistics_of(average: Copy) -> Branch | None:
    holders = (node for node in average.branch.ancestors() if node.has("ema_collections"))
    return next((node.children["ema_collections"] for node in holders), None)


def _check_statistics(average: Copy, own: list[Copy]) -> None:
    others = [
        name_of(each.states[0].names)
        for each in own
        if each.branch is not average.branch
        and not each.is_snapshot
        and "ema_switch" not in each.branch.path
    ]
    if others and _statistics_of(average):
        raise ValueError(
            f"The averaged statistics belong to the run's `ema_name`, which may be {others[0]!r}, "
            f"not {name_of(average.states[0].names)!r}. If so, drop `collections=True` and "
            "call recompute_batch_stats. If not, pass check_order=False."
        )


def _load_branch(
    checkpoint: Checkpoint, like: PyTree, name: str | None, collections: bool
) -> PyTree:
    """An average that other code kept, or a file that is one."""
    (model,) = check(plan([checkpoint], None, Request(item=name, ema=True))).models
    is_export = "ema_step" in checkpoint.stored.metadata and any(
        x[0] == "params" for x in model.leaves
    )
    if not collections and (is_export or len(model.branches) > 1):
        key = "params" if is_export else model.branches[0].key
        model = model.renamed({path[1:]: path for path in model.leaves if path[0] == key})
    return read_tree(restrict_to(like, model), like)
