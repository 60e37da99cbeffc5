"""The counter-based random number generator Philox4x32-10 (Salmon et al., 2011), used for all of training.

It has no state: four random 32-bit words are a function of a key and a counter. The counter holds the step and the
image's place in the batch, so the step number is enough to resume a run, on any backend.
`kernels/dropout.cu` and `cpu/learning.py` compute the same function.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Purpose(IntEnum):
    """The second half of the key, after the seed. It gives each use an independent stream of numbers."""

    ORDER = 0
    CROP = 1
    LIGHTING = 2
    DROPOUT = 3


def philox(key: tuple[int, int], *counter: ArrayLike) -> NDArray[np.uint32]:
    """Returns four words for each counter, along a new last axis. The counter's four parts are broadcast together."""
    low, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    a, b, c, d = np.broadcast_arrays(*(np.asarray(part, np.uint64) for part in counter))
    key_a, key_c = key
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (second >> shift) ^ b ^ np.uint64(key_a), (first >> shift) ^ d ^ np.uint64(key_c)
        b, d = second & low, first & low
        key_a, key_c = (key_a + 0x9E3779B9) & 0xFFFFFFFF, (key_c + 0xBB67AE85) & 0xFFFFFFFF
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def uniform(words: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Returns uniform numbers strictly between 0 and 1."""
    return (words.astype(np.float64) + 0.5) / 2**32


def normal(words: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Returns four standard normal numbers for every four words, by the Box-Muller transform."""
    radius, angle = np.sqrt(-2 * np.log(uniform(words[..., :2]))), 2 * np.pi * uniform(words[..., 2:])
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)
