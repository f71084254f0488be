"""The greedy soup of Wortsman et al. 2022 (arXiv 2203.05482). It does no I/O."""

import math
from collections.abc import Callable, Sequence


def greedy_soup(
    losses: Sequence[float], loss_of: Callable[[list[int]], float]
) -> tuple[list[int], float]:
    """Ranks models by loss, then keeps each one that does not worsen the mean of those before.

    Args:
        losses: Each model's own. One with NaN is left out, and at least one must have a number.
        loss_of: That of the mean of some models: the members so far, and then one more.

    Returns:
        The members' indexes, best first, and the loss of their mean.
    """
    (best, first), *others = sorted(
        (x, index) for index, x in enumerate(losses) if not math.isnan(x)
    )
    members = [first]
    for _, index in others:
        tried = loss_of([*members, index])
        if tried <= best:
            best = tried
            members.append(index)
    return members, best
