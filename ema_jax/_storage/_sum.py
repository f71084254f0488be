"""The mix's arithmetic, for one piece. It alone has the rules for odd values."""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ema_jax._base import Path, is_narrow, name_of
from ema_jax._storage._boxes import Box, shape_of
from ema_jax._storage._source import Leaf

_VARIANCE = re.compile(r"(^|[/_.])var(iance)?($|[/_.])")
_BFLOAT16 = np.dtype(jnp.bfloat16)
BLOCK = 1 << 18  # Elements at a time, so that the sums stay in the processor's cache.


class NotFinite(Exception):
    """Holds the index of the input to blame, or None if a result overflowed."""


@np.errstate(invalid="ignore", over="ignore")
def mixed(
    path: Path, leaves: list[Leaf], columns: np.ndarray, box: Box, dtype: np.dtype
) -> list[np.ndarray]:
    """Each row's result for one box. Only one input's part is in memory at a time."""
    if len(leaves) == 1 and leaves[0].dtype == dtype:
        return [leaves[0].read(box)] * columns.shape[1]

    def inputs() -> Iterator[np.ndarray]:
        return (leaf.read(box).reshape(-1) for leaf in leaves)

    # A plain mean needs one product, at the end, unless its sum could overflow.
    wide = np.dtype(complex if dtype.kind == "c" else float)
    scale = columns.flat[0] if (columns == columns.flat[0]).all() and dtype != wide else 1.0
    totals, is_mixed_sign = _sums(inputs(), columns / scale, wide), (columns < 0).any()
    if is_mixed_sign and _VARIANCE.search(name_of(path)) and dtype.kind != "c":
        # Negative coefficients can push a variance below zero. The lowest one seen then stands in.
        lowest = functools.reduce(np.minimum, (values.astype(float) for values in inputs()))
        totals = [np.where((total < 0) & (lowest >= 0), lowest, total) for total in totals]
    # Rounding to 32 bits or fewer gives a shared value back by itself. That leaves what is wider,
    # what is not finite, and -0.0 under a negative coefficient. They take a second reading.
    results, is_odd = [], dtype.itemsize > 4
    while totals:
        total = totals.pop(0)
        if dtype in (_BFLOAT16, np.float32):  # ml_dtypes takes this way too, but slower.
            total = np.multiply(total, scale, out=np.empty(total.size, np.float32))
        else:
            total *= scale
        is_odd = is_odd or not max(total.max(), -total.min()) <= float(jnp.finfo(dtype).max)
        is_odd = is_odd or (is_mixed_sign and not total.all())
        results.append(total.astype(dtype, copy=False))
    if is_odd:
        _keep_shared(results, inputs)
    return [result.reshape(shape_of(box)) for result in results]


def _sums(inputs: Iterator[np.ndarray], columns: np.ndarray, wide: np.dtype) -> list[np.ndarray]:
    """Each row's weighted sum, in float64 or complex128."""
    totals: list[Any] = [None] * columns.shape[1]
    for values, column in zip(inputs, columns, strict=True):
        for row in np.flatnonzero(column):
            if totals[row] is None:
                totals[row] = np.empty(values.size, wide)
                combine = np.copyto
            else:
                combine = operator.iadd
            for start in range(0, values.size, BLOCK):
                block = _cheap_to_add(values[start : start + BLOCK])
                term = block if column[row] == 1 else np.multiply(block, column[row], dtype=wide)
                combine(totals[row][start : start + BLOCK], term)
        del values  # Before the next is read.
    return totals


def _cheap_to_add(values: np.ndarray) -> np.ndarray:
    if values.dtype == _BFLOAT16:  # The top half of a float32. A shift is twice as fast.
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values


def _keep_shared(results: list[np.ndarray], inputs: Callable[[], Iterator[np.ndarray]]) -> None:
    """Gives each value that all inputs share its own bits, and refuses any other that is odd."""
    first = next(rest := inputs())
    shared = functools.reduce(np.logical_and, (_same(x, first) for x in rest), np.True_)
    for result in results:
        np.copyto(result, first.astype(result.dtype), where=shared)
        if (odd := ~np.isfinite(result) & ~(shared & ~np.isfinite(first))).any():
            faults = [np.count_nonzero(~np.isfinite(values[odd])) for values in inputs()]
            raise NotFinite(int(np.argmax(faults)) if any(faults) else None)


def _same(values: Any, others: Any) -> np.ndarray:
    """Equal, with the sign of a zero. One NaN is the same as another."""
    if np.iscomplexobj(values):
        return _same(values.real, others.real) & _same(values.imag, others.imag)
    values, others = (x.astype(np.float32) if is_narrow(x.dtype) else x for x in (values, others))
    equal = (values == others) & (np.signbit(values) == np.signbit(others))
    return equal | (np.isnan(values) & np.isnan(others))
