"""Reading steps from the names of a run's checkpoints."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple, TypeAlias, cast

from ema_jax._files import conventions
from ema_jax._files.storage.locations import Location

# A date with or without a time; or a number, as in `500`, `0.25M`, Flax's `checkpoint_-5` and
# `checkpoint_1e-05`; or a metric that is not finite.
_NUMBER = re.compile(
    r"(?P<date>(?<!\d)20\d\d(?:-\d\d-\d\d(?:[-_T ]\d\d(?:[-_:.]?\d\d){1,2})?"
    r"|\d{4}[-_T]\d{4}(?:\d\d)?)(?!\d))"
    r"|(?P<digits>(?:(?<=[_=])-)?\d+(?:\.\d+)?(?:e[-+]\d\d\b|e-\d\d?(?![\d.]))?)(?P<unit>[kKMB](?![a-zA-Z]))?"
    r"|(?<=[-_=s])(?:nan|inf)(?![a-z])"
)
_UNITS = {None: 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_WORD_BEFORE = re.compile(r"([a-z]*)(\d*)[-_=. ]?$")
_WORD_AFTER = re.compile(r"[-_]?([a-z]+)(?![a-z]*[-_=. ]?\d)")

StepNumber: TypeAlias = int | float
_Kind: TypeAlias = Literal[
    "step", "counter", "progress", "metric", "replica", "identity", "plain", "unknown"
]


class _Number(NamedTuple):
    value: StepNumber
    kind: _Kind
    is_decimal: bool
    may_be_a_size: bool = False


class _Column(NamedTuple):
    """The numbers at one place in each of the names."""

    place: int
    kind: _Kind
    values: list[StepNumber]
    is_decimal: bool
    may_be_a_size: bool

    @property
    def is_count(self) -> bool:
        return self.kind in ("step", "counter")

    @property
    def is_unlabelled(self) -> bool:
        return self.kind in ("plain", "unknown")

    @property
    def is_fraction(self) -> bool:
        """False for a decimal that is labelled as progress, such as a time."""
        return self.is_decimal and self.kind != "progress"


class Order(NamedTuple):
    steps: list[StepNumber]  # For each name.
    doubt: str | None = None


def pattern_of(name: str) -> str:
    """What the names of one series share."""
    return _NUMBER.sub("#", name)


def is_labelled_as_a_step(name: str) -> bool:
    """True for `step100`, `ckpt_3` and `100`, but not for `gpt2` or `best_3`."""
    if name[:1].isdecimal() or any(x.kind in ("step", "counter") for x in _numbers(name)):
        return True
    return any(map(conventions.CHECKPOINT_WORDS.fullmatch, conventions.words_in(name)))


def several_series(folder: Location, first: str, second: str, glob: str) -> ValueError:
    return ValueError(
        f"{folder} holds several series, such as {first} and {second}. Choose one with --match "
        f"{glob!r} or `match=`, or name the checkpoints."
    )


def glob_for(name: str, kept: Collection[int] = (), suffix: str = "*") -> str:
    """A glob for the names like this one, but for those with other numbers at the `kept` places."""
    places = itertools.count()
    escaped = re.sub(r"[*?[]", r"[\g<0>]", name)
    glob = _NUMBER.sub(lambda match: match[0] if next(places) in kept else "*", escaped)
    return re.sub(r"\*+", "*", re.sub(r"^\*", "[0-9]*", glob) + suffix)


def read_order(
    names: Sequence[str], folder: Location, *, may_be_fractions: bool, is_matched: bool = False
) -> Order:
    """The step in each name of one pattern. Refuses several series, and an order that is unclear.

    Args:
        names: Without suffixes.
        folder: For messages.
        may_be_fractions: Whether a decimal may be a step, as Flax's may.
        is_matched: Whether the user has said that the names are one series.
    """
    columns = _varying_columns(names)
    step = _step_column(columns, may_be_fractions)
    is_one_series = is_matched or len(names) == 1
    if not is_one_series and (splits := _series_columns(columns, step)):
        values = splits[0].values
        other = next(x for x, value in zip(names, values, strict=True) if value != values[0])
        raise several_series(folder, names[0], other, glob_for(names[0], [x.place for x in splits]))

    progress = _progress_columns(columns, step)
    if is_matched and any(column.is_count for column in columns):
        # A number with no known label may then be the seed that the user matched across.
        progress = [column for column in progress if not column.is_unlabelled]
    if step is None or not all(_rise_together(step.values, x.values) for x in progress):
        raise ValueError(
            f"In {folder}, the order of names such as {' and '.join(names[:2])} is unclear. "
            "Name the checkpoints, or choose some with --match."
        )

    guess = None if is_one_series else _guess_made(columns, step, progress)
    if guess is None:
        return Order(step.values)
    doubt = (
        f"Names such as {names[0]} {guess}. Say which entries of {folder} are meant with --match."
    )
    return Order(step.values, doubt)


def _series_columns(columns: list[_Column], step: _Column | None) -> list[_Column]:
    """Those that tell separate runs apart, as a seed does."""
    if len(columns) == 1:
        return []
    has_counts = any(column.is_count for column in columns)

    def names_a_run(column: _Column) -> bool:
        if column.kind == "unknown":
            return has_counts and not column.is_decimal
        return column.kind in ("identity", "replica")

    return [column for column in columns if column is not step and names_a_run(column)]


def _progress_columns(columns: list[_Column], step: _Column | None) -> list[_Column]:
    """Those that must rise with the step, if the names are of one run."""
    others = (x for x in columns if x is not step and not x.is_fraction)
    return [x for x in others if x.kind not in ("metric", "identity", "replica")]


def _guess_made(columns: list[_Column], step: _Column, progress: list[_Column]) -> str | None:
    """Why the names may be of several runs, as the end of a sentence about them."""
    if step.kind == "identity":
        return "may be separate runs, but are taken for steps of one"
    if any(column.is_unlabelled for column in progress):
        return (
            "differ in several numbers. They are taken for one run, in which that one is step "
            f"{step.values[0]}"
        )
    if any(x.is_count and not _keeps_pace(step.values, x.values) for x in progress):
        return (
            "are taken for one run, but their two counts do not rise at one pace, so one may be a "
            "setting of several"
        )
    # As with a rate, a number before the step may name a run, and one after it was logged.
    last_count = max(x.place for x in columns if x is step or x.is_count)
    for column in columns:
        is_unknown_fraction = column is not step and column.is_fraction and column.kind != "metric"
        if column.place < last_count and (column.may_be_a_size or is_unknown_fraction):
            return (
                "are taken for one run, but differ in a number before the step, which may be a "
                "setting of several"
            )
    return None


def _varying_columns(names: Sequence[str]) -> list[_Column]:
    """Those that differ among the names. Of one name, all."""
    columns = []
    for place, numbers in enumerate(zip(*map(_numbers, names), strict=True)):
        values = [number.value for number in numbers]
        is_decimal = any(number.is_decimal for number in numbers)
        if len(names) == 1 or len(set(values)) > 1:
            first = numbers[0]
            columns.append(_Column(place, first.kind, values, is_decimal, first.may_be_a_size))
    return columns


def _step_column(columns: list[_Column], may_be_fractions: bool) -> _Column | None:
    """The largest column that tells all the names apart, of the first kind that has one."""
    distinct = [column for column in columns if len(set(column.values)) == len(column.values)]
    plain = [column for column in distinct if column.is_unlabelled]
    has_labels = any(column.kind == "step" for column in columns)
    kinds = [
        [column for column in distinct if column.kind == "step"],
        [column for column in distinct if column.kind == "counter"],
        [column for column in plain if not column.is_decimal and not has_labels],
        [column for column in distinct if column.kind == "progress"],
        plain if may_be_fractions else [],
        [column for column in distinct if column.kind == "identity" and len(columns) == 1],
    ]
    return max(next(filter(None, kinds), []), key=lambda column: max(column.values), default=None)


def _rise_together(steps: list[StepNumber], others: list[StepNumber]) -> bool:
    in_order = [other for _, other in sorted(zip(steps, others, strict=True))]
    return in_order == sorted(in_order)


def _keeps_pace(steps: list[StepNumber], counts: list[StepNumber]) -> bool:
    """Whether one ratio fits all the pairs. Either count may be rounded, or start from 0 or 1."""
    pairs = list(zip(steps, counts, strict=True))
    least = max(((count - 1) / (step + 1) for step, count in pairs if step >= 0), default=0)
    most = min(((count + 1) / (step - 1) for step, count in pairs if step > 1), default=math.inf)
    return least <= most


def _numbers(name: str) -> list[_Number]:
    numbers: list[_Number] = []
    for match in _NUMBER.finditer(name):
        if match["date"]:
            numbers.append(_Number(int(re.sub(r"\D", "", match["date"])), "progress", False))
            continue
        if not match["digits"]:
            numbers.append(_Number(math.inf, "metric", True))
            continue
        exact = Decimal(match["digits"]) * _UNITS[match["unit"]]
        is_whole = exact == exact.to_integral() and exact < 1e18
        value = int(exact) if is_whole else float(exact)
        before = name[: match.start()].lower()
        kind = _kind_by_words(before, name[match.end() :].lower())
        if kind in ("plain", "unknown") and re.fullmatch(r"1[5-9]\d{8}(\d{3})?", match[0]):
            kind = "progress"  # A Unix time.
        label = before.rstrip("-_=")
        is_rate = label.endswith(conventions.RATE_WORD)
        if is_rate and not any(number.kind in ("step", "counter", "plain") for number in numbers):
            kind = "replica"  # A rate before the step names a run. One after it was logged.
        is_decimal = "." in match["digits"] and not match["unit"]
        numbers.append(_Number(value, kind, is_decimal, label.endswith(conventions.SIZE_WORD)))
    return numbers


def _kind_by_words(before: str, after: str) -> _Kind:
    word, digits = cast(re.Match[str], _WORD_BEFORE.search(before)).groups()
    if digits:
        if conventions.NUMBERED_METRICS.fullmatch(word + digits):
            return "metric"
        word = ""
    kinds: dict[_Kind, re.Pattern[str]] = {
        "step": conventions.STEP_WORDS,
        "counter": conventions.COUNTER_WORDS,
        "progress": conventions.PROGRESS_WORDS,
        "metric": conventions.METRIC_WORDS,
        "replica": conventions.REPLICA_WORDS,
        "identity": conventions.IDENTITY_WORDS,
    }
    for kind, words in kinds.items():
        if words.fullmatch(word):
            return kind
    if unit := _WORD_AFTER.match(after):  # As in `500steps` and `2B_tokens`.
        for kind in ("step", "counter", "progress"):
            if len(unit[1]) > 2 and kinds[kind].fullmatch(unit[1]):
                return kind
    return "plain" if not word or conventions.CHECKPOINT_WORDS.fullmatch(word) else "unknown"
