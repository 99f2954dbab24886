"""SHA-256 (FIPS 180-4) of many short messages, one in each lane of the CPU's vectors."""

import numpy as np
from numba import njit, uint32

from workbench.jit import cached_njit

_PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]
_START = (np.sqrt(_PRIMES[:8]) % 1 * 2**32).astype(np.uint32)
_ROUNDS = (np.cbrt(_PRIMES) % 1 * 2**32).astype(np.uint32)
_turn = njit(lambda x, bits: uint32(x >> bits | x << (32 - bits)))


@cached_njit()
def first_words(heads: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """The first word of the hash of each head + tail: rows of under 56 bytes, padded with NUL."""
    lanes = len(heads)
    # Rows t to t + 3 of `a` are round t's d, c, b and a; those of `e` are its h, g, f and e.
    w, a, e = np.zeros((3, 68, lanes), np.uint32)
    for i in range(lanes):
        size = 0
        for part in (heads[i], tails[i]):
            for byte in part:
                w[size // 4, i] |= byte << (24 - size % 4 * 8)
                size += byte != 0
        w[size // 4, i] |= 0x80 << (24 - size % 4 * 8)
        w[15, i] = 8 * size
        for t in range(4):
            a[t, i], e[t, i] = _START[3 - t], _START[7 - t]
    for t in range(48):
        for i in range(lanes):
            x, y = w[t + 1, i], w[t + 14, i]
            mixed = (_turn(x, 7) ^ _turn(x, 18) ^ x >> 3) + (_turn(y, 17) ^ _turn(y, 19) ^ y >> 10)
            w[t + 16, i] = w[t, i] + w[t + 9, i] + mixed
    for t in range(64):
        for i in range(lanes):
            x, y = e[t + 3, i], a[t + 3, i]
            total = e[t, i] + _ROUNDS[t] + w[t, i] + (x & e[t + 2, i] | ~x & e[t + 1, i])
            total += _turn(x, 6) ^ _turn(x, 11) ^ _turn(x, 25)
            majority = y & a[t + 2, i] | (y | a[t + 2, i]) & a[t + 1, i]
            e[t + 4, i] = a[t, i] + total
            a[t + 4, i] = total + majority + (_turn(y, 2) ^ _turn(y, 13) ^ _turn(y, 22))
    return a[67] + _START[0]
