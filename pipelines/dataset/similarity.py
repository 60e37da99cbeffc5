"""Finds near duplicates: photos that are resized, recompressed, turned, flipped or the next video frame of one another.

A perceptual hash finds the candidates without comparing all pairs, and small thumbnails confirm them.
"""

import zlib
from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.files.preprocessing import Square

SIDE = 16  # of a thumbnail, in pixels
TURNS = list(product((False, True), (1, -1), (1, -1)))
"""The eight turns and flips: whether rows and columns swap, and then the direction of each. The first does nothing."""
# Two hashes that differ in at most 6 of 9 blocks agree in the other 3, so sorting by those brings them together.
_BLOCKS = [sum(1 << bit for bit in range(block, 64, 9)) for block in range(9)]
_MASKS = [np.uint64(sum(three)) for three in combinations(_BLOCKS, 3)]
_MOST_BITS_APART = 12  # beyond 6, a pair is found only by luck
_NEIGHBOURS = 16  # a photo is compared with no more than this, so that many similar photos cost no extra time
# Duplicates differ by a few levels (RMS) plus a share of their contrast. Movement shows less in coarse thumbnails.
_LEVELS, _FINE_SHARE, _COARSE_SHARE = 2.0, 0.25, 0.08
_TURNED_FACTOR = 4 / 3  # a turned pair must be closer, since seven more turns give chance seven more tries
_SLOPE_DOUBT = 0.05  # the share of the contrast by which a duplicate's slope may differ
_COSINES = np.cos(np.outer(np.arange(8), np.arange(SIDE) + 0.5) * np.pi / SIDE)

SIGNATURE = np.dtype([("is_read", "?"), ("digest", "u8"), ("checksum", "i8"), ("thumbnail", "u1", (SIDE, SIDE, 3))])
HASH = np.dtype([("hashes", "u8", len(TURNS)), ("is_canonical", "?", len(TURNS)), ("colour", "f4", 3)], align=True)
Signatures = NDArray[np.void]
Numbers = NDArray[np.int64]
Thumbnails = NDArray[np.uint8]


def thumbnail(square: NDArray[np.uint8]) -> Thumbnails:
    return np.asarray(Image.fromarray(square).resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2))


def signature(square: Square) -> tuple[bool, int, int, Thumbnails]:
    return True, square.digest, zlib.crc32(square.pixels.tobytes()), thumbnail(square.pixels)


def in_each_turn(pictures: NDArray[Any]) -> list[NDArray[Any]]:
    return [(pictures.swapaxes(1, 2) if swaps else pictures)[:, ::down, ::across] for swaps, down, across in TURNS]


def low_frequencies(thumbnails: Thumbnails) -> NDArray[np.float64]:
    """Returns the lowest 8 x 8 frequencies of the brightness's discrete cosine transform (DCT), without its mean."""
    grey = thumbnails.astype(np.float32) @ np.array([0.299, 0.587, 0.114])
    return np.asarray(_COSINES @ (grey - grey.mean(axis=(1, 2), keepdims=True)) @ _COSINES.T)


def perceptual_hashes(thumbnails: Thumbnails) -> NDArray[np.void]:
    """Returns each photo's mean colour, and its hash in each turn: a bit for each of the 64 lowest frequencies.

    The canonical turn is the one in which the brightness falls most to the right and, less so, downwards. All copies
    of a photo look alike in it, so only that turn is searched, and any other that is nearly as steep.
    """
    result, dct = np.empty(len(thumbnails), HASH), low_frequencies(thumbnails)
    # In a symmetric picture most are zero, and noise would decide their signs.
    least = 0.1 * np.abs(dct).reshape(-1, 64).mean(axis=1, keepdims=True) + SIDE
    slopes = np.empty((len(dct), len(TURNS)))
    for turn, (swaps, down, across) in enumerate(TURNS):
        signs = np.outer(down ** np.arange(8), across ** np.arange(8))  # a flip negates the odd frequencies
        turned = signs * (dct.swapaxes(1, 2) if swaps else dct)
        result["hashes"][:, turn] = np.packbits(turned.reshape(-1, 64) > least, axis=1).view("<u8")[:, 0]
        slopes[:, turn] = np.cos(np.pi / 8) * turned[:, 0, 1] + np.sin(np.pi / 8) * turned[:, 1, 0]
    doubt = _SLOPE_DOUBT * np.linalg.norm(dct, axis=(1, 2)) + SIDE
    result["is_canonical"] = slopes >= (slopes.max(axis=1) - doubt)[:, None]
    result["colour"] = thumbnails.astype(np.float32).mean(axis=(1, 2))
    return result


def near_duplicates(hashed: NDArray[np.void], thumbnails_of: Callable[[Numbers], Thumbnails], turns: bool) -> Numbers:
    """Returns, for each photo, the number of the first photo that a chain of near duplicates connects it to."""
    is_candidate = np.zeros(len(hashed), np.bool_)
    for pairs, _ in _close_pairs(hashed, turns, np.eye(3)):
        is_candidate[pairs] = True
    candidates = np.flatnonzero(is_candidate)
    thumbnails, chain = thumbnails_of(candidates), np.arange(len(candidates))
    for pairs, in_turns in _close_pairs(hashed[candidates], turns, np.eye(3)):
        are_apart = chain[pairs[0]] != chain[pairs[1]]
        pairs, in_turns = pairs[:, are_apart], in_turns[:, are_apart]
        chain = union_find(chain, pairs[:, _distances(thumbnails, pairs, in_turns) <= 1])
    numbers = np.arange(len(hashed))
    numbers[candidates] = candidates[chain]
    return numbers


def shortest_links(hashed: NDArray[np.void], thumbnails: Thumbnails) -> tuple[Numbers, NDArray[np.float64]]:
    """Returns (2, n) pairs and their distances, from which the chains follow at any tighter threshold.

    They are a minimum spanning tree. These photos are all much alike, so they are sorted by more mixtures of colour.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, in every worker

    tree = coo_array((len(hashed),) * 2)
    for pairs, in_turns in _close_pairs(hashed, True, np.random.default_rng(0).normal(size=(12, 3))):
        distances = np.r_[tree.data, _distances(thumbnails, pairs, in_turns) + 1e-9]  # 0 would be no link
        pairs, order = np.c_[[tree.row, tree.col], pairs], np.argsort(distances)
        shortest = order[np.unique(pairs[0, order] * len(hashed) + pairs[1, order], return_index=True)[1]]
        links = coo_array((distances[shortest], tuple(pairs[:, shortest].astype(np.int32))), tree.shape)
        tree = csgraph.minimum_spanning_tree(links).tocoo()
    return np.array([tree.row, tree.col], np.int64), tree.data


def union_find(group: Numbers, pairs: Numbers) -> Numbers:
    """Merges the groups of each of the (2, n) `pairs`. A group is known by the number of its first member."""
    while (pairs := pairs[:, group[pairs[0]] != group[pairs[1]]]).size:
        parent = np.arange(len(group))
        np.minimum.at(parent, group[pairs].max(axis=0), group[pairs].min(axis=0))
        while not np.array_equal(parent, parent[parent]):
            parent = parent[parent]
        group = parent[group]
    return group


def _close_pairs(hashed: NDArray[np.void], turns: bool, mixtures: NDArray[Any]) -> Iterator[tuple[Numbers, Numbers]]:
    """Yields (2, n) pairs of photos with close hashes, and the turn of each.

    Among many alike, it pairs those that are nearest in each of these mixtures of their mean colour.
    """
    photo, turn = np.nonzero(hashed["is_canonical"] if turns else np.ones((len(hashed), 1)))
    hashes, colours = hashed["hashes"][photo, turn], hashed["colour"][photo]
    for number, mixture in enumerate(mixtures):
        by_colour, found = np.argsort(colours @ mixture, kind="stable"), np.empty(0, np.int64)
        for mask in _MASKS[number :: len(mixtures)]:
            order = by_colour[np.argsort(hashes[by_colour] & mask, kind="stable")]
            ordered, firsts, more = hashes[order], np.arange(len(order)), []
            for step in range(1, _NEIGHBOURS + 1):
                firsts = firsts[firsts + step < len(order)]
                apart = ordered[firsts] ^ ordered[firsts + step]
                firsts, apart = firsts[(apart & mask) == 0], apart[(apart & mask) == 0]
                close = firsts[np.bitwise_count(apart) <= _MOST_BITS_APART]
                first, second = order[close], order[close + step]
                is_close = np.abs(colours[first] - colours[second]).max(axis=1) <= 3 * _LEVELS
                more.append((first * len(order) + second)[is_close & (photo[first] != photo[second])])
            found = np.sort(np.concatenate([found, *more]))
            found = found[np.diff(found, prepend=-1) > 0]
        pairs = np.stack(np.divmod(found, max(len(photo), 1)))
        yield photo[pairs], turn[pairs]


def _distances(thumbnails: Thumbnails, pairs: Numbers, in_turns: Numbers) -> NDArray[np.float64]:
    """Returns each pair's difference, as a share of the most by which near duplicates may differ."""
    distances, turned = np.empty(pairs.shape[1]), in_each_turn(thumbnails)
    for turns in product(range(len(TURNS)), repeat=2):
        places = np.flatnonzero((in_turns[0] == turns[0]) & (in_turns[1] == turns[1]))
        for start in range(0, len(places), 1024):
            batch = places[start : start + 1024]
            first, second = (turned[turn][own] for turn, own in zip(turns, pairs[:, batch], strict=True))
            distances[batch] = _distance(*(np.ascontiguousarray(np.moveaxis(x, 3, 1), "f4") for x in (first, second)))
    return distances * np.where(in_turns[0] == in_turns[1], 1, _TURNED_FACTOR)


def _distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    contrast, fine = np.sqrt(first.var(axis=(2, 3)).mean(axis=1)), (first - second).reshape(-1, SIDE**2)
    coarse = fine @ np.kron(*[np.eye(4, dtype="f4").repeat(SIDE // 4, axis=0) / (SIDE // 4)] * 2)
    fine_rms, coarse_rms = (np.sqrt(np.square(error).reshape(len(first), -1).mean(axis=1)) for error in (fine, coarse))
    levels = np.minimum(_LEVELS, _FINE_SHARE * contrast) + 1e-9  # or all blank pictures would be duplicates
    shares = fine_rms / (_FINE_SHARE * contrast + levels), coarse_rms / (_COARSE_SHARE * contrast + levels)
    return np.asarray(np.maximum(*shares))
