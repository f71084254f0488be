"""The plain mean of bfloat16 values, which is the commonest sum, at a fraction of the cost.

It gives the bits that a sum in float64 gives. A bfloat16 has 8 significant bits and a float32 24,
so a float32 sum of a few values is exact unless their sizes are far apart. Those rare places are
left to the caller. Two neighbouring values are handled as one 32-bit word, which needs no casts.
"""

import numpy as np

MOST_INPUTS = 16  # A piece of each is held at once, and each doubling takes a spare bit.
_BLOCK = 1 << 18  # Elements at a time, so that the sums stay in the processor's cache.
_HIGH_HALF = np.uint32(0xFFFF0000)
_EXPONENT = np.uint16(0x7F80)
_ONE_BINADE = 0x80
_TOO_LARGE = 0x7B00  # From here on, a sum might overflow. NaN and infinity lie above.


def plain_mean(inputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean of flat arrays of bits, and the indexes at which it may be wrong."""
    size = inputs[0].size
    even = size - size % 2
    result = np.empty(size, np.uint16)
    is_doubtful = np.ones(size, bool)
    for start in range(0, even, _BLOCK):
        block = slice(start, min(start + _BLOCK, even))
        blocks = [values[block] for values in inputs]
        _mean_of_pairs([values.view(np.uint32) for values in blocks], result[block].view(np.uint32))
        _mark_inexact(blocks, is_doubtful[block])
    return result, np.flatnonzero(is_doubtful)


def _mean_of_pairs(inputs: list[np.ndarray], result: np.ndarray) -> None:
    totals, terms = np.empty((2, 2, result.size), np.uint32)
    sums = totals.view(np.float32)
    for index, pairs in enumerate(inputs):
        halves = terms if index else totals
        np.left_shift(pairs, 16, out=halves[0])
        np.bitwise_and(pairs, _HIGH_HALF, out=halves[1])
        if index:
            sums += terms.view(np.float32)
    sums /= np.float32(len(inputs))
    round_to_high_half(totals, terms)
    totals[0] >>= 16
    totals[1] &= _HIGH_HALF
    np.bitwise_or(totals[0], totals[1], out=result)


def round_to_high_half(bits: np.ndarray, scratch: np.ndarray) -> None:
    """Rounds finite float32s in place, so that each high half is the nearest even bfloat16."""
    np.right_shift(bits, 16, out=scratch)
    scratch &= 1
    bits += scratch
    bits += 0x7FFF


def _mark_inexact(inputs: list[np.ndarray], is_doubtful: np.ndarray) -> None:
    highest, lowest, exponents = np.empty((3, is_doubtful.size), np.uint16)
    np.bitwise_and(inputs[0], _EXPONENT, out=highest)
    lowest[...] = highest
    for values in inputs[1:]:
        np.bitwise_and(values, _EXPONENT, out=exponents)
        np.maximum(highest, exponents, out=highest)
        np.minimum(lowest, exponents, out=lowest)
    spare_bits = 24 - 8 - (len(inputs) - 1).bit_length()
    np.subtract(highest, lowest, out=exponents)
    np.greater(exponents, spare_bits * _ONE_BINADE, out=is_doubtful)
    if highest.max() >= _TOO_LARGE:
        is_doubtful |= highest >= _TOO_LARGE
