"""The mean of saved models."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ema_jax._base import PyTree, choice, floating_dtype, in_first_process
from ema_jax._storage import (
    Mix,
    PathLike,
    Source,
    check_output,
    finished_steps,
    location,
    read_trees,
    write_mix,
)
from ema_jax.checkpoint._inputs import check_alike, open_models
from ema_jax.checkpoint._products import refuse_quantised, warn_of_lora


def steps(directory: PathLike) -> dict[Any, Any]:
    """A run's finished checkpoints as `{step: path}`, in order.

    It knows the folders of Orbax's managers, of Flax and of Hugging Face's trainer, and numbered
    safetensors files. Names whose order is in doubt are refused.
    """
    return finished_steps(location(directory))


def average(
    paths: Iterable[PathLike],
    weights: Sequence[float] | None = None,
    *,
    like: PyTree = None,
    item: str | None = None,
    dtype: DTypeLike | None = None,
) -> PyTree:
    """The mean of saved models, as `load` would return it.

    Sums are in float64. Integers and bools come from the last model. Memory does not grow with the
    number of models.

    Args:
        paths: Orbax checkpoints, Flax's msgpack files, safetensors files or model folders.
        weights: How much each counts, if not equally. They are scaled to sum to 1, and some may
            be negative.
        like: A tree whose structure, dtypes and sharding the result takes. Each process reads
            only its own shards.
        item: The path of the part to average, such as `"state/params"`. Without it, a training
            state gives its weights, with its statistics if it has some.
        dtype: What to give floating leaves in, if not as they are stored.
    """
    return mean_tree(open_models(paths, item, like), weights, like, dtype)


def write_average(
    output: PathLike,
    paths: Iterable[PathLike],
    weights: Sequence[float] | None = None,
    *,
    item: str | None = None,
    dtype: DTypeLike | None = None,
    format: Literal["safetensors", "orbax"] = "safetensors",
) -> None:
    """Writes `average` to `output`, piece by piece and atomically, in under 600 MB of memory.

    Args:
        output: A file. If it ends in `/`, or the models are sharded and it does not end in
            `.safetensors`, it is a new model folder, with the last model's config and tokenizer.
        paths: As for `average`.
        weights: As for `average`.
        item: As for `average`.
        dtype: As for `average`.
        format: `"orbax"` makes `output` a checkpoint that plain Orbax restores.
    """
    choice("format", format, "safetensors", "orbax")
    dtype = None if dtype is None else floating_dtype(dtype)
    sources = open_models(paths, item)
    check_output(output, sources)
    mix = _mean(sources, weights, dtype)
    in_first_process(lambda: write_mix(output, mix, format, dtype))


def mean_tree(
    sources: list[Source], weights: Sequence[float] | None, like: PyTree, dtype: DTypeLike | None
) -> PyTree:
    """`average`, of models that are open."""
    dtype = None if dtype is None else floating_dtype(dtype)
    if dtype is not None and like is not None:
        raise ValueError("`like` gives the dtypes. Drop `dtype`, or cast `like`.")
    if like is None:
        return next(read_trees(_mean(sources, weights, dtype), None))
    # As wide as the widest of `like`, so that no digits are lost on the way there.
    kinds = {
        jnp.dtype(x.dtype) for x in jax.tree.leaves(like) if _is_real(getattr(x, "dtype", int))
    }
    kinds |= {x.dtype for each in sources for x in each.leaves.values() if _is_real(x.dtype)}
    if len(kinds) > 1:
        dtype = np.dtype(np.float64 if np.dtype(np.float64) in kinds else np.float32)
    return next(read_trees(_mean(sources, weights, dtype), like))


def _mean(sources: list[Source], weights: Sequence[float] | None, dtype: np.dtype | None) -> Mix:
    """Checks everything that can be checked before the sum."""
    shares = np.ones(len(sources)) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (len(sources),) or not 1e-12 * abs(shares).sum() < shares.sum() < np.inf:
        raise ValueError(
            f"The weights {shares.tolist()} do not suit {len(sources)} models. "
            "Give each one finite weight, with a sum above 0."
        )
    shares = shares / shares.sum()
    check_alike(sources, may_cast=dtype is not None)
    refuse_quantised(sources)
    warn_of_lora(sources, shares)
    return Mix(sources, [shares], lambda x: dtype if dtype is not None and _is_real(x) else x)


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
