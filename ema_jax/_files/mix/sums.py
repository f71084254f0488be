"""The mix's arithmetic, for one piece. It alone has the rules for NaN, infinity and -0.0."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ema_jax._files.dtypes import BFLOAT16, FLOAT32, DType, decoded, encoded
from ema_jax._files.mix.bfloat16 import plain_mean, round_to_high_half

Inputs: TypeAlias = Callable[[], Iterator[np.ndarray]]  # Reads each input's flat values, in turn.

SUM_BLOCK = 1 << 18  # Elements at a time, so that the sums stay in the processor's cache.


class Refused(Exception):
    """Holds the index of the input to blame, or None if a result overflowed."""


@np.errstate(invalid="ignore", over="ignore")
def weighted_sums(
    inputs: Inputs, columns: np.ndarray, dtype: DType, *, are_variances: bool
) -> tuple[list[np.ndarray], bool]:
    """The result for each row of coefficients, and whether all of those are known to be finite.

    `columns[i]` holds input i's coefficients, one for each row.
    """
    wide = np.dtype(complex if dtype.kind == "c" else float)
    has_negatives = bool((columns < 0).any())
    # A plain mean needs one product, at the end, unless its sum could overflow.
    scales_at_the_end = (columns == columns.flat[0]).all() and dtype.itemsize < wide.itemsize
    scale = columns.flat[0] if scales_at_the_end else 1.0

    totals = _sums(inputs(), columns / scale, wide)
    if has_negatives and are_variances and dtype.kind != "c":
        totals = _not_below_zero(totals, inputs)

    results = []
    needs_second_reading = False
    while totals:  # Each total is freed as soon as it is rounded.
        total = _scaled(totals.pop(0), scale, dtype)
        if _needs_a_second_look(total, dtype, has_negatives):
            needs_second_reading = True
            results.append(encoded(total, dtype))
        else:
            results.append(_rounded(total, dtype))
    if needs_second_reading:
        numbers = [result.view(dtype.numpy) for result in results]
        _keep_shared_or_refuse(numbers, lambda: map(decoded, inputs()))
    return results, not needs_second_reading


@np.errstate(invalid="ignore", over="ignore")
def mean_of_bfloat16(inputs: list[np.ndarray]) -> tuple[list[np.ndarray], bool]:
    """`weighted_sums` for a plain mean of bfloat16 values that are all in memory, but quicker."""
    result, doubtful = plain_mean(inputs)
    if not doubtful.size:
        return [result], True
    rest = [values[doubtful] for values in inputs]
    columns = np.full((len(inputs), 1), 1 / len(inputs))
    (exact,), is_finite = weighted_sums(rest.__iter__, columns, BFLOAT16, are_variances=False)
    result[doubtful] = exact
    return [result], is_finite


def _rounded(total: np.ndarray, dtype: DType) -> np.ndarray:
    """Rounds finite numbers. For bfloat16 that is to the nearest even, on the bits of a float32."""
    if dtype != BFLOAT16:
        return encoded(total, dtype)
    bits = total.view(np.uint32)
    round_to_high_half(bits, np.empty_like(bits))
    return (bits >> 16).astype(np.uint16)


def _sums(inputs: Iterator[np.ndarray], columns: np.ndarray, wide: np.dtype) -> list[np.ndarray]:
    """Each row's weighted sum, in float64 or complex128."""
    totals: list[Any] = [None] * columns.shape[1]
    for column in columns:
        values = next(inputs)  # Not through `zip`, which would hold it while the next is read.
        for row in np.flatnonzero(column):
            is_first = totals[row] is None
            if is_first:
                totals[row] = np.empty(values.size, wide)
            for start in range(0, values.size, SUM_BLOCK):
                term = decoded(values[start : start + SUM_BLOCK])
                if column[row] != 1:
                    term = np.multiply(term, column[row], dtype=wide)
                total = totals[row][start : start + SUM_BLOCK]
                if is_first:
                    total[...] = term
                else:
                    total += term
        del values
    return totals


def _not_below_zero(totals: list[np.ndarray], inputs: Inputs) -> list[np.ndarray]:
    """Negative coefficients can push a variance below zero. The lowest input then stands in."""
    lowest = functools.reduce(np.minimum, (decoded(x).astype(float) for x in inputs()))
    return [np.where((total < 0) & (lowest >= 0), lowest, total) for total in totals]


def _scaled(total: np.ndarray, scale: float, dtype: DType) -> np.ndarray:
    if dtype in (BFLOAT16, FLOAT32):  # ml_dtypes too rounds to bfloat16 through float32.
        return np.multiply(total, scale, out=np.empty(total.size, np.float32))
    total *= scale
    return total


def _needs_a_second_look(total: np.ndarray, dtype: DType, has_negatives: bool) -> bool:
    """Whether the result may have to be refused, or may have lost a value that all inputs share.

    Rounding restores a shared value, unless the result is wider than 32 bits, or the value is
    -0.0 under a negative coefficient. A non-finite result is right only if it is shared.
    """
    if dtype.itemsize > 4:
        return True
    is_finite = max(total.max(), -total.min()) <= _largest(dtype)
    may_be_negative_zero = has_negatives and not total.all()
    return not is_finite or may_be_negative_zero


@functools.cache
def _largest(dtype: DType) -> float:
    if dtype == BFLOAT16:
        return float(decoded(np.array([0x7F7F], np.uint16))[0])
    module = np if dtype.is_numpys_own else importlib.import_module("ml_dtypes")
    return float(module.finfo(dtype.numpy).max)


def _keep_shared_or_refuse(results: list[np.ndarray], inputs: Inputs) -> None:
    """Gives each value that all inputs share its own bits, and refuses other non-finite ones."""
    remaining = inputs()
    first = next(remaining)
    is_shared = functools.reduce(np.logical_and, (_same(x, first) for x in remaining), np.True_)
    may_be_non_finite = is_shared & ~np.isfinite(first)
    for result in results:
        np.copyto(result, first.astype(result.dtype), where=is_shared)
        is_refused = ~np.isfinite(result) & ~may_be_non_finite
        if is_refused.any():
            faults = [np.count_nonzero(~np.isfinite(values[is_refused])) for values in inputs()]
            raise Refused(int(np.argmax(faults)) if any(faults) else None)


def _same(values: Any, others: Any) -> np.ndarray:
    """Equal, with the sign of a zero. One NaN is the same as another."""
    if np.iscomplexobj(values):
        return _same(values.real, others.real) & _same(values.imag, others.imag)
    values, others = (x.astype(np.float32) if x.itemsize < 4 else x for x in (values, others))
    equal = (values == others) & (np.signbit(values) == np.signbit(others))
    return equal | (np.isnan(values) & np.isnan(others))
