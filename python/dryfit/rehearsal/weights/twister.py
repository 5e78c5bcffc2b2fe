"""Jumping ahead in MT19937, which is PyTorch's generator on the CPU.

Its words obey a linear recurrence over GF(2). So the state n words on is a sum of the next 19,937 states,
with the coefficients of x^n modulo the recurrence's polynomial. Polynomials are integers here, a bit for each
term.
"""

import functools

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]

WORDS = 624
_MIDDLE = 397
_DEGREE = 19937
_TWIST = 0x9908B0DF
_LOW_BITS = 31
# The second highest term of the polynomial is this far below the highest.
_GAP = WORDS - 1
_SUMMED_AT_ONCE = 256


def advance(block: Words, used: int, count: int) -> tuple[Words, int]:
    """The block of words, and how many of it are used, once `count` more are drawn."""
    # Rounded down whatever `used` is, so that fills of one size share a polynomial.
    jumped = max(count // WORDS - 1, 0) * WORDS
    if jumped > _DEGREE:
        block, count = _jump(block, jumped), count - jumped
    blocks, rest = divmod(used + count - 1, WORDS)
    return _continued(block, blocks * WORDS)[-WORDS:], rest + 1


def _continued(block: Words, count: int) -> Words:
    """The block and the `count` words after it."""
    words = np.concatenate([block, np.empty(count, np.uint32)])
    for start in range(0, count, WORDS - _MIDDLE):
        end = min(start + WORDS - _MIDDLE, count)
        mixed = (words[start:end] >> _LOW_BITS << _LOW_BITS) | (words[start + 1 : end + 1] << 1 >> 1)
        twisted = (mixed >> 1) ^ ((mixed & 1) * np.uint32(_TWIST))
        words[start + WORDS : end + WORDS] = words[start + _MIDDLE : end + _MIDDLE] ^ twisted
    return words


def _jump(block: Words, count: int) -> Words:
    """The low bits of the result's first word are wrong. The next block doesn't depend on them."""
    states = np.lib.stride_tricks.sliding_window_view(_continued(block, _DEGREE), WORDS)
    terms, total = _terms_of_power(count), np.zeros(WORDS, np.uint32)
    for start in range(0, len(terms), _SUMMED_AT_ONCE):
        total ^= np.bitwise_xor.reduce(states[terms[start : start + _SUMMED_AT_ONCE]])
    return total


@functools.cache
def _terms_of_power(exponent: int) -> NDArray[np.intp]:
    power = 1
    for bit in f"{exponent:b}":
        # Over GF(2), squaring only spreads the bits out.
        power = _reduced(int(f"{power:b}", 4) << int(bit))
    return np.flatnonzero([bit == "1" for bit in reversed(f"{power:b}")])


def _reduced(polynomial: int) -> int:
    while (excess := polynomial.bit_length() - _DEGREE) > 0:
        shift = max(excess - _GAP, 0)
        polynomial ^= _times_recurrence(polynomial >> (_DEGREE + shift)) << shift
    return polynomial


def _times_recurrence(factor: int) -> int:
    """The recurrence's polynomial has this nested form: Matsumoto and Nishimura, 1998."""
    product = factor
    for bit in range(32):
        lowered = bit < _LOW_BITS
        product = (product << (WORDS - lowered)) ^ (product << (_MIDDLE - lowered))
        if _TWIST >> bit & 1:
            product ^= factor
    return product
