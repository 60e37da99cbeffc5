"""Finds near duplicates: photos that are resized, recompressed or the next video frame of one another.

A perceptual hash finds the candidates without comparing all pairs, and small thumbnails confirm them.
"""

import zlib
from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.files.preprocessing import Square

SIDE = 16  # of a thumbnail, in pixels
# Two hashes that differ in at most 6 of 9 blocks agree in the other 3, so sorting by those brings them together.
_BLOCKS = [sum(1 << bit for bit in range(block, 64, 9)) for block in range(9)]
_MASKS = [np.uint64(sum(three)) for three in combinations(_BLOCKS, 3)]
_MOST_BITS_APART = 12  # beyond 6, a pair is found only by luck
_NEIGHBOURS = 16  # a photo is compared with no more than this, so that many similar photos cost no extra time
# Duplicates differ by a few levels (RMS) plus a share of their contrast. Movement shows less in coarse thumbnails.
_LEVELS, _FINE_SHARE, _COARSE_SHARE = 2.0, 0.25, 0.08
_COSINES = np.cos(np.outer(np.arange(8), np.arange(SIDE) + 0.5) * np.pi / SIDE)

SIGNATURE = np.dtype([("row", "i8"), ("digest", "u8"), ("checksum", "i8"), ("thumbnail", "u1", (SIDE, SIDE, 3))])
HASH = np.dtype([("hash", np.uint64), ("colour", np.float32, 3)])
Signatures = NDArray[np.void]
Numbers = NDArray[np.int64]
Thumbnails = NDArray[np.uint8]


def thumbnail(square: NDArray[np.uint8]) -> Thumbnails:
    return np.asarray(Image.fromarray(square).resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2))


def signature(row: int, square: Square) -> tuple[int, int, int, Thumbnails]:
    return row, square.digest, zlib.crc32(square.pixels.tobytes()), thumbnail(square.pixels)


def perceptual_hashes(thumbnails: Thumbnails) -> NDArray[np.void]:
    """Returns each photo's mean colour and its hash: a bit for each of the 64 lowest DCT frequencies of brightness."""
    result, pixels = np.empty(len(thumbnails), HASH), thumbnails.astype(np.float32)
    grey = pixels @ np.array([0.299, 0.587, 0.114])
    dct = (_COSINES @ (grey - grey.mean(axis=(1, 2), keepdims=True)) @ _COSINES.T).reshape(-1, 64)
    # In a symmetric picture most are zero, and noise would decide their signs.
    bits = dct > 0.1 * np.abs(dct).mean(axis=1, keepdims=True) + SIDE
    result["hash"], result["colour"] = np.packbits(bits, axis=1).view("<u8")[:, 0], pixels.mean(axis=(1, 2))
    return result


def near_duplicates(hashed: NDArray[np.void], thumbnails_of: Callable[[Numbers], Thumbnails]) -> Numbers:
    """Returns, for each photo, the number of the first photo that a chain of near duplicates connects it to."""
    is_candidate = np.zeros(len(hashed), np.bool_)
    for pairs in _close_pairs(hashed):
        is_candidate[pairs] = True
    candidates = np.flatnonzero(is_candidate)
    thumbnails, chain = thumbnails_of(candidates), np.arange(len(candidates))
    for pairs in _close_pairs(hashed[candidates]):
        pairs = pairs[:, chain[pairs[0]] != chain[pairs[1]]]
        for batch in np.array_split(pairs, pairs.shape[1] // 8192 + 1, axis=1):
            chain = union_find(chain, batch[:, _look_alike(*thumbnails[batch].astype(np.float32))])
    numbers = np.arange(len(hashed))
    numbers[candidates] = candidates[chain]
    return numbers


def union_find(group: Numbers, pairs: Numbers) -> Numbers:
    """Merges the groups of each of the (2, n) `pairs`. A group is known by the number of its first member."""
    while (pairs := pairs[:, group[pairs[0]] != group[pairs[1]]]).size:
        parent = np.arange(len(group))
        np.minimum.at(parent, group[pairs].max(axis=0), group[pairs].min(axis=0))
        while not np.array_equal(parent, parent[parent]):
            parent = parent[parent]
        group = parent[group]
    return group


def _close_pairs(hashed: NDArray[np.void]) -> Iterator[Numbers]:
    """Yields (2, n) pairs of photos with close hashes. Among many alike, it pairs those of the nearest mean colour."""
    hashes, colours = np.ascontiguousarray(hashed["hash"]), hashed["colour"]
    by_channel = np.argsort(colours.T, kind="stable")
    for number, mask in enumerate(_MASKS):
        order = by_channel[number % 3]
        order = order[np.argsort(hashes[order] & mask, kind="stable")]
        ordered, firsts, found = hashes[order], np.arange(len(order)), []
        for step in range(1, _NEIGHBOURS + 1):
            firsts = firsts[firsts + step < len(order)]
            apart = ordered[firsts] ^ ordered[firsts + step]
            firsts, apart = firsts[(apart & mask) == 0], apart[(apart & mask) == 0]
            close = firsts[np.bitwise_count(apart) <= _MOST_BITS_APART]
            pairs = np.stack([order[close], order[close + step]])
            found.append(pairs[:, np.abs(colours[pairs[0]] - colours[pairs[1]]).max(axis=1) <= 3 * _LEVELS])
        yield np.concatenate(found, axis=1)


def _look_alike(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.bool_]:
    contrast, fine = np.sqrt(first.var(axis=(1, 2)).mean(axis=1)), first - second
    coarse = fine.reshape(-1, 4, SIDE // 4, 4, SIDE // 4, 3).mean(axis=(2, 4))
    fine_rms, coarse_rms = (np.sqrt(np.square(error).mean(axis=(1, 2, 3))) for error in (fine, coarse))
    levels = np.minimum(_LEVELS, _FINE_SHARE * contrast)  # or all blank pictures would be duplicates
    return np.asarray((fine_rms <= _FINE_SHARE * contrast + levels) & (coarse_rms <= _COARSE_SHARE * contrast + levels))
