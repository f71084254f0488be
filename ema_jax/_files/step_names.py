"""Reading steps from the names of a run's checkpoints, by the rules in docs/rules.md."""

import fnmatch
import itertools
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias

from ema_jax._files import conventions

StepNumber: TypeAlias = int | float

STEP = "{step}"  # In a glob, where the step is.
# As in `500` and `0.25M`, and Flax's `checkpoint_-5` and `checkpoint_1e-05`.
_DIGITS = r"(?:(?<=[_=])-)?\d+(?:\.\d+)?(?:e[-+]\d\d?(?![\d.]))?(?:[kKMB](?![a-zA-Z]))?"
_NUMBER = re.compile(
    r"(?P<date>(?<!\d)20\d\d(?:-\d\d-\d\d(?:[-_T ]\d\d(?:[-_:.]?\d\d){1,2})?"
    rf"|\d{{4}}[-_T]\d{{4}}(?:\d\d)?)(?!\d))|{_DIGITS}|(?<=[-_=s])(?:nan|inf)(?![a-z])"
)
_UNIX_TIME = re.compile(r"1[5-9]\d{8}(\d{3})?")
_UNITS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_WORD_BEFORE = re.compile(r"([a-z]*)[-_=. ]?$")


class Unclear(ValueError):
    """Names that are not the steps of one run. `glob` picks some that may be."""

    def __init__(self, problem: str, glob: str) -> None:
        super().__init__(problem)
        self.glob = glob


class _Column(NamedTuple):
    """The numbers at one place in each of the names."""

    place: int
    word: str  # The one before them.
    texts: list[str]

    @property
    def values(self) -> list[StepNumber]:
        return list(map(_value_of, self.texts))

    @property
    def varies(self) -> bool:
        return len(set(self.texts)) > 1

    @property
    def is_decimal(self) -> bool:
        return any(re.search(r"\.\d+$|e-|nan|inf", text) for text in self.texts)

    @property
    def is_time(self) -> bool:
        return all(_UNIX_TIME.fullmatch(x) or not re.fullmatch(_DIGITS, x) for x in self.texts)


def stem_of(name: str) -> str:
    stem = conventions.without_suffix(name)
    return stem.removesuffix("-tmp") if conventions.BIG_VISION_STEP.fullmatch(stem) else stem


def pattern_of(name: str) -> str:
    """What the names of one series share."""
    suffix = name[len(conventions.without_suffix(name)) :]
    return _NUMBER.sub("#", stem_of(name)) + suffix.lower()


def fits(name: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(name, glob) if STEP not in glob else step_at(name, glob) is not None


def step_at(name: str, glob: str) -> StepNumber | None:
    """The number at the place of `{step}`, if the name fits the glob."""
    before, _, after = glob.partition(STEP)
    for start in re.finditer(r"(?<!\d)\d", name):
        if not fnmatch.fnmatchcase(name[: start.start()], before):
            continue
        for number in (_DIGITS, r"\d+"):
            match = re.compile(number).match(name, start.start())
            if match and fnmatch.fnmatchcase(name[match.end() :], after):
                return _value_of(match[0])
    return None


def steps_of(names: Sequence[str], *, is_one_run: bool = False) -> list[StepNumber]:
    """The step in each name of one pattern.

    Args:
        names: Of files or folders.
        is_one_run: Whether the user has said so, in which case other numbers may vary freely.
    """
    columns = _columns(names)
    step = _step_column(columns, len(names), is_one_run)
    if step is None:
        last = [x for x in columns if x.varies or len(names) == 1][-1:] or columns[-1:]
        raise Unclear("it is unclear which number is the step", _glob(names[0], last[0], columns))
    others = [column for column in columns if column is not step and column.varies]
    allowed = [column for column in others if _may_vary_beside(step, column)]
    if len(allowed) < len(others) and not is_one_run:
        raise Unclear("more than the step varies", _glob(names[0], step, allowed))
    return step.values


def glob_for(names: Sequence[str]) -> str:
    """A glob for the names of one pattern, or for one run among them."""
    try:
        steps_of(names)
    except Unclear as unclear:
        return unclear.glob
    columns = _columns(names)
    step = _step_column(columns, len(names), is_one_run=False)
    assert step is not None
    return _glob(names[0], step, [column for column in columns if column.varies])


def _step_column(columns: list[_Column], count: int, is_one_run: bool) -> _Column | None:
    varying = [column for column in columns if column.varies or count == 1]
    labelled = [column for column in columns if column.word in conventions.STEP_WORDS]
    whole = [column for column in varying if not column.is_decimal]
    epochs = [column for column in varying if column.word in conventions.EPOCH_WORDS]
    if labelled:
        found = [column for column in labelled if column in varying]
    elif len(whole) == 1:
        found = whole if is_one_run or whole[0].word not in conventions.RUN_WORDS else []
    else:
        found = epochs
    return found[0] if len(found) == 1 and all(map(math.isfinite, found[0].values)) else None


def _may_vary_beside(step: _Column, other: _Column) -> bool:
    if other.word in conventions.EPOCH_WORDS:
        epochs = [epoch for _, epoch in sorted(zip(step.values, other.values, strict=True))]
        return epochs == sorted(epochs)
    return other.place > step.place and (other.is_decimal or other.is_time)


def _columns(names: Sequence[str]) -> list[_Column]:
    numbers = zip(*(_NUMBER.finditer(stem_of(name)) for name in names), strict=True)
    columns = []
    for place, matches in enumerate(numbers):
        before = _WORD_BEFORE.search(matches[0].string[: matches[0].start()].lower())
        columns.append(_Column(place, before[1] if before else "", [x[0] for x in matches]))
    return columns


def _value_of(text: str) -> StepNumber:
    if text in ("nan", "inf"):
        return math.inf
    if not re.fullmatch(_DIGITS, text.lstrip("-")):  # A date.
        return int(re.sub(r"\D", "", text))
    exact = Decimal(text.rstrip("kKMB")) * _UNITS.get(text[-1], 1)
    return int(exact) if exact == exact.to_integral() and exact < 1e18 else float(exact)


def _glob(name: str, step: _Column, free: Sequence[_Column]) -> str:
    """A glob for the names like this one, in which only the step and the `free` numbers vary."""
    places = itertools.count()

    def replace(match: re.Match[str]) -> str:
        place = next(places)
        if place == step.place:  # In `v1.10`, only the end counts up.
            is_version = step.is_decimal and step.word not in conventions.STEP_WORDS
            return re.sub(r"\d+$", STEP, match[0]) if is_version else STEP
        return "*[0-9]" if any(x.place == place and x.varies for x in free) else match[0]

    stem = stem_of(name)
    glob = _NUMBER.sub(replace, stem) + name[len(conventions.without_suffix(name)) :]
    return re.sub(r"\*\[0-9\]|([*?[])", lambda x: f"[{x[1]}]" if x[1] else x[0], glob)
