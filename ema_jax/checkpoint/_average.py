"""Reading saved models, and their mean."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike

from ema_jax._arguments import floating_dtype
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint, open_checkpoints
from ema_jax._files.checks import check
from ema_jax._files.dtypes import DType, dtype_of
from ema_jax._files.metrics import check_histories
from ema_jax._files.models import Model, one_model, whole
from ema_jax._files.plan import Plan, Request
from ema_jax._files.planning import plan_models, take_models
from ema_jax._files.runs import list_run
from ema_jax._files.storage.locations import PathLike, location
from ema_jax._files.stored_averages import check_not_schedule_free
from ema_jax._files.write import write
from ema_jax._paths import PyTree
from ema_jax.checkpoint._like import is_whole_tree, masked_keys, restrict_to, widened_for
from ema_jax.checkpoint._processes import JaxProcesses
from ema_jax.checkpoint._trees import read_tree, read_trees


def steps(directory: PathLike, *, match: str | None = None) -> dict[Any, Any]:
    """A run's finished checkpoints as `{step: path}`, in order.

    It takes the files or folders whose names share a pattern, in any format that `average` reads.
    It refuses a second series, and an order that is unclear.

    Args:
        directory: The run's folder.
        match: A glob. Only the entries whose names fit it count, and they form one run. It may say
            where the step is, as in `"llama-7B-{step}.*"`.
    """
    run = list_run(location(directory), match)
    run.warn_of_gaps()
    check_histories(list(run.finished.values()))
    return run.finished


def load(path: PathLike, like: PyTree = None, *, item: str | None = None) -> PyTree:
    """Reads one model, in any format that `average` takes.

    Args:
        path: What to read.
        like: A tree of arrays, or from `jax.eval_shape`, whose structure, dtypes and sharding the
            result takes. Without it, the result is nested dicts of NumPy arrays.
        item: As for `average`.
    """
    return read_tree(models_for([open_checkpoint(path)], like, item)[0], like)


def average(
    paths: Iterable[PathLike],
    weights: Sequence[float] | None = None,
    *,
    like: PyTree = None,
    item: str | None = None,
    dtype: DTypeLike | None = None,
    mask: PyTree = None,
    include: str | Iterable[str] = (),
) -> PyTree:
    """The mean of saved models, as `load` would return it.

    Sums are in float64. Integers and bools come from the last model. The models are read in
    pieces, so only the result is ever whole in memory.

    Args:
        paths: Checkpoints, each a file or a folder, in any of the formats that are read.
        weights: How much each counts, if not equally. They are scaled to sum to 1, and some may
            be negative.
        like: A tree whose structure, dtypes and sharding the result takes. Each process reads
            only its own shards.
        item: The path of the part to average, such as `"state/params"`. Without it, a training
            state gives its weights, with its statistics if it has some.
        dtype: What to give floating leaves in, if not as they are stored.
        mask: As for `ema`. The leaves that it leaves out come from the last model.
        include: Globs for floating leaves to average, whatever they are taken for. `mask` wins.
    """
    if dtype is not None and like is not None:
        raise ValueError("`like` gives the dtypes. Drop `dtype`, or cast `like`.")
    request = Request(item, dtype=_dtype(dtype), include=_globs(include), may_cast=like is not None)
    models = models_for(open_checkpoints(listed(paths)), like, item)
    plan = check(plan_models(models, weights, request, masked=masked_keys(mask, models, like)))
    return next(read_trees(widened_for(like, plan.mix), like))


def write_average(
    output: PathLike,
    paths: Iterable[PathLike],
    weights: Sequence[float] | None = None,
    *,
    item: str | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    mask: PyTree = None,
    include: str | Iterable[str] = (),
) -> None:
    """Writes `average` to `output`, piece by piece and atomically.

    It takes under 600 MB of memory. Add one stored chunk for each Orbax or zarr input, and up to
    a kilobyte for each array of each input. In a `jax.distributed` job every process calls
    it, and they share the work.

    Args:
        output: A file, whose suffix gives its format. If it ends in `/`, or the inputs are model
            folders and it has no known suffix, it is a new model folder, with config and tokenizer.
        paths: As for `average`.
        weights: As for `average`.
        item: As for `average`.
        dtype: As for `average`.
        format: `"same"` writes the last checkpoint with every model in it replaced by its
            average, so whatever loads that input loads the output. `"safetensors"`, `"orbax"`,
            `"msgpack"`, `"npz"` and `"zarr"` write one model. None goes by the output's name.
        mask: As for `average`. For a whole checkpoint it sees the paths from the root or, with
            `item`, from there.
        include: As for `average`, with the paths that `mask` sees.
    """
    request = Request(
        item, dtype=_dtype(dtype), include=_globs(include), output=output, format=format
    )
    inputs = listed(paths)

    def prepare() -> Plan:
        models = take_models(open_checkpoints(inputs), request)
        return check(plan_models(models, weights, request, masked=masked_keys(mask, models)))

    write(prepare, JaxProcesses())


def models_for(inputs: Sequence[Checkpoint], like: PyTree, item: str | None) -> list[Model]:
    """One model of each input, or the part or the whole of it that `like` asks for."""
    if like is None:
        return take_models(inputs, Request(item))
    if item is None and is_whole_tree(like, inputs[-1]):
        return [restrict_to(like, whole(checkpoint)) for checkpoint in inputs]
    if item is None:
        check_not_schedule_free(inputs[-1])
    return [restrict_to(like, one_model(checkpoint, item)) for checkpoint in inputs]


def listed(paths: Iterable[PathLike]) -> list[PathLike]:
    if isinstance(paths, str | os.PathLike):
        raise TypeError(
            f"`paths` must be a list of checkpoints, but is the one path {paths}. For a run's "
            f"checkpoints, pass checkpoint.steps({os.fspath(paths)!r}). To read one, use "
            "checkpoint.load."
        )
    paths = list(paths.values() if isinstance(paths, Mapping) else paths)
    if not paths:
        raise ValueError("There is nothing to average. Give at least one file.")
    return paths


def _dtype(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else dtype_of(floating_dtype(dtype))


def _globs(patterns: str | Iterable[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
