"""The greedy soup of Wortsman et al. 2022 (arXiv 2203.05482)."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from ema_jax._base import PyTree, choice, one_number
from ema_jax._storage import PathLike
from ema_jax.checkpoint._average import mean_tree
from ema_jax.checkpoint._inputs import check_alike, listed, open_models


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

    For n models it calls `evaluate` 2n - 1 times. A model whose score is NaN is left out.

    Args:
        paths: As for `average`.
        evaluate: Returns one number for a tree of weights. Use data that the models did not see.
        mode: Whether the lowest score is best, or the highest.
        like: As for `average`.
        item: As for `average`.
    """
    sign, paths = 1 if choice("mode", mode, "min", "max") == "min" else -1, listed(paths)
    sources = open_models(paths, item, like)
    check_alike(sources, may_cast=like is not None)

    def mean(members: list[int]) -> PyTree:
        return mean_tree([sources[index] for index in members], None, like, None)

    def cost(members: list[int]) -> float:
        return sign * one_number(evaluate(mean(members)))

    costs = [cost([index]) for index in tqdm(range(len(paths)), "Ranking", disable=None)]
    ranked = sorted((cost, index) for index, cost in enumerate(costs) if not math.isnan(cost))
    if not ranked:
        raise ValueError("`evaluate` gave NaN for every model. Check it, and the models.")
    best, members = ranked[0][0], [ranked[0][1]]
    for _, index in tqdm(ranked[1:], "Mixing", disable=None):
        if (tried := cost([*members, index])) <= best:
            best, members = tried, [*members, index]
    return Soup(mean(members), [paths[index] for index in members], sign * best)
