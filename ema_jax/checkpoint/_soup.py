"""`soup`: a greedy soup in memory."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from ema_jax._arguments import one_number, sign_of_mode
from ema_jax._files.checkpoints import open_checkpoints
from ema_jax._files.checks import check
from ema_jax._files.dtypes import DType, decoded, dtype_of
from ema_jax._files.mix.leaves import Indexed, Leaf
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.mix.slices import Slice, index_of
from ema_jax._files.models import Model
from ema_jax._files.plan import Request
from ema_jax._files.planning import plan_models
from ema_jax._files.soups import greedy_soup
from ema_jax._files.storage.locations import PathLike
from ema_jax._paths import Path, PyTree
from ema_jax.checkpoint._average import listed, models_for
from ema_jax.checkpoint._like import widened_for
from ema_jax.checkpoint._trees import read_tree, read_trees, wanted_regions


class Soup(NamedTuple):
    """What `soup` returns.

    Attributes:
        params: The mean of the members.
        members: The paths that were kept, as they were given, best first.
        score: What `evaluate` gave for `params`.
    """

    params: PyTree
    members: list[PathLike]
    score: float


def soup(
    paths: Iterable[PathLike],
    evaluate: Callable[[PyTree], Any],
    *,
    mode: Literal["min", "max"] = "min",
    like: PyTree = None,
    item: str | None = None,
) -> Soup:
    """Ranks models by score, then keeps each one that does not worsen the mean of those before.

    For n models it calls `evaluate` 2n - 1 times. A model whose score is NaN is left out. Each
    model is read at most four times, since the members' sum is kept, at 8 bytes a weight.

    Args:
        paths: As for `average`.
        evaluate: Returns one number for a tree of weights. Use data that the models did not see.
        mode: Whether the lowest score is best, or the highest.
        like: As for `average`.
        item: As for `average`.
    """
    sign = sign_of_mode(mode)
    paths = listed(paths)
    models = models_for(open_checkpoints(paths), like, item)
    plan = check(plan_models(models, None, Request(item, may_cast=like is not None)))
    by_path = {model.checkpoint: model for model in plan.models}  # A run's steps are now in order.
    models = [by_path[model.checkpoint] for model in models]
    dtypes = widened_for(like, plan.mix).dtypes

    def cost(params: PyTree) -> float:
        return sign * one_number(evaluate(params))

    costs = [cost(read_tree(model, like)) for model in tqdm(models, "Ranking", disable=None)]
    if all(map(math.isnan, costs)):
        raise ValueError("`evaluate` gave NaN for every model. Check it, and the models.")
    total = _RunningSum(like, plan.mix.copied)

    def cost_of_mean(indexes: list[int]) -> float:
        for index in indexes[total.count : -1]:
            total.add(models[index])
        mixing.update()
        return cost(total.mean_with(models[indexes[-1]], dtypes))

    with tqdm(desc="Mixing", total=len(models) - 1, disable=None) as mixing:
        members, best = greedy_soup(costs, cost_of_mean)
    chosen = [models[index] for index in members]
    mix = Mix(chosen, [[1 / len(chosen)] * len(chosen)], dtypes, plan.mix.copied)
    params = next(read_trees(mix, like))
    return Soup(params, [paths[index] for index in members], sign * best)


class _RunningSum:
    """The sum of the members so far. Of a sharded leaf, only this process's shards are touched."""

    def __init__(self, like: PyTree, copied: Collection[Path]) -> None:
        self._copied = copied
        self._like = like
        self._totals: dict[Path, np.ndarray] = {}
        self.count = 0

    def add(self, model: Model) -> None:
        def add_piece(path: Path, part: Any, rows: list[np.ndarray]) -> None:
            total = self._totals[path][index_of(part)]
            total += decoded(rows[0]).astype(total.dtype)

        self._totals = self._totals or {
            path: np.zeros(leaf.shape, complex if leaf.dtype.kind == "c" else float)
            for path, leaf in model.leaves.items()
            if leaf.dtype.is_floating
        }
        mix = Mix([model])
        regions = wanted_regions(mix, self._like)
        mix.run({path: parts for path, parts in regions.items() if path in self._totals}, add_piece)
        mix.check_unchanged()
        self.count += 1

    def mean_with(self, model: Model, dtypes: Mapping[Path, DType]) -> PyTree:
        """A mix keeps a value that its sources share, so it is given a mean, and not a sum."""

        def mean_of(total: np.ndarray) -> Leaf:
            def read(part: Slice) -> np.ndarray:
                return np.asarray(total[index_of(part)] / self.count)

            return Indexed(total.shape, dtype_of(total.dtype), read)

        members = Source(model.path, {path: mean_of(total) for path, total in self._totals.items()})
        share = 1 / (self.count + 1)
        return next(
            read_trees(
                Mix([members, model], [[1 - share, share]], dtypes, self._copied), self._like
            )
        )
