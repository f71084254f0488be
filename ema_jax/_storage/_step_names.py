"""Reading steps from the names of a run's checkpoints."""

import itertools
import re
from decimal import Decimal
from typing import NamedTuple

from ema_jax._storage._location import Location

_NUMBER = re.compile(r"((?:(?<=_)-)?\d+(?:\.\d+)?(?:e[-+]\d\d\b)?)([kKMB](?![a-zA-Z]))?")
_UNITS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_COUNTER = re.compile(r"(step|iter|batch|epoch|update)[a-z]*[-_=. ]?$", re.IGNORECASE)
_METRICS = r"\w*loss|acc\w*|val|score|fid|ppl|bleu|wer|auc|mse|err\w*|lr|seed|rank|of"
_METRIC = re.compile(rf"(?<![a-z])({_METRICS})[-_=. ]?$", re.IGNORECASE)


class _Number(NamedTuple):
    value: int | float
    is_counter: bool  # It follows a word such as 'step'.
    is_metric: bool  # It follows a word such as 'loss'.
    is_decimal: bool


def pattern_of(name: str) -> str:
    """What the names of one series share."""
    return _NUMBER.sub("#", name)


def steps_of(names: list[str], folder: Location, *, are_flaxs: bool) -> list[int | float]:
    """The step of each name of one series. Flax's steps may be fractions. Refuses any doubt."""
    columns = list(zip(*map(_numbers, names), strict=True))
    columns = [column for column in columns if not column[0].is_metric]
    varying = [column for column in columns if len({x.value for x in column}) > 1]
    columns = varying or (columns if len(names) == 1 else [])
    integral = [column for column in columns if not any(x.is_decimal for x in column)]
    fractions = columns if are_flaxs or names[0].startswith("checkpoint") else []
    chosen = [column for column in columns if column[0].is_counter] or integral or fractions
    rows = sorted(zip(*([x.value for x in column] for column in chosen), names, strict=True))
    if any(a > b for x, y in itertools.pairwise(rows) for a, b in zip(x[:-1], y[:-1], strict=True)):
        chosen = []
    # Of an epoch and a step, both rise, and the step is the larger.
    distinct = [
        [x.value for x in each] for each in chosen if len({x.value for x in each}) == len(names)
    ]
    if not distinct:
        raise ValueError(
            f"In {folder}, the order of names such as {' and '.join(names[:2])} is unclear. "
            "Name the checkpoints."
        )
    return max(distinct, key=max)


def _numbers(name: str) -> list[_Number]:
    numbers = []
    for match in _NUMBER.finditer(name):
        value, before = Decimal(match[1]) * _UNITS[match[2] or ""], name[: match.start()]
        numbers.append(
            _Number(
                int(value) if value == value.to_integral() and value < 1e18 else float(value),
                bool(_COUNTER.search(before)),
                bool(_METRIC.search(before)),
                "." in match[1] and not match[2],
            )
        )
    return numbers
