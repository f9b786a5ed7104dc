"""Stateless randomness. Checkpoints depend on these exact values: see `order.VERSION`."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(*values: ArrayLike) -> np.ndarray:
    """Hash integers, or arrays of them that broadcast, to uint64 with SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = (state ^ np.asarray(value).astype(np.uint64)) + _GOLDEN
        state ^= state >> 30
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> 27
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def below(limit: ArrayLike, *values: ArrayLike) -> np.ndarray:
    """Integers in [0, limit)."""
    return (mix(*values) >> 1).astype(np.int64) % np.asarray(limit)


def uniform(*values: ArrayLike) -> np.ndarray:
    """Floats in [0, 1)."""
    return (mix(*values) >> 11) * 2.0**-53


def permute(items: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each item goes under its key's permutation of range(size), without ever building that permutation."""
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << half) - 1)
    result = items.astype(np.uint64)
    pending = np.arange(len(items))
    # A Feistel network permutes a power of four; values that land outside go round again.
    while len(pending):
        left: np.ndarray = result[pending] >> half
        right: np.ndarray = result[pending] & mask
        for stage in range(6):
            left, right = right, left ^ (mix(keys[pending] + np.uint64(stage), right) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)


def digest(*values: object) -> str:
    """A short stable name for strings, numbers and containers of them."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=12).hexdigest()


def digest_of_array(values: np.ndarray) -> str:
    return hashlib.blake2b(values.data, digest_size=12).hexdigest()
