"""The one rule for which photos are related: by their pixels, by their paths, or by a table's subjects.

A net that has learnt from a photo does too well on its relatives. So they stay in one split and one fold, and count
as one in an interval.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.pipelines.dataset import similarity
from alexnet_cupy.pipelines.dataset.path_groups import USUAL_SHARE, group_by_path
from alexnet_cupy.pipelines.dataset.similarity import Numbers, Signatures, Thumbnails, union_find

BENCHMARK_OVERLAP = 0.02
"""A published set is scored whole, as others score it, while no more than this share of a split is in training too."""
LONG_CHAIN = 10
"""A chain of fewer different images than this counts as duplicates, even if it is most of its class."""
TIGHTER_THRESHOLDS = 0.75 ** np.arange(1, 20)

Search = Literal["exact", "upright", "full"]
"""`--group-by none` finds only exact duplicates. A run that began with "upright", which knows no turns, no paths and
no tighter threshold, needs it to divide its photos in the same way again."""


class Looks(NamedTuple):
    """What the search knows of each image."""

    hashed: NDArray[np.void]
    checksums: Numbers
    labels: NDArray[Any]
    thumbnails_of: Callable[[Numbers], Thumbnails]
    path_of: Callable[[int], str]

    @staticmethod
    def of(signatures: Signatures, labels: NDArray[Any], paths: list[str]) -> "Looks":
        thumbnails = signatures["thumbnail"]
        runs = np.array_split(thumbnails, len(thumbnails) // 8192 + 1)
        hashed = np.concatenate(list(map(similarity.perceptual_hashes, runs)))
        return Looks(hashed, signatures["checksum"], labels, thumbnails.__getitem__, paths.__getitem__)

    def chains(self, images: Numbers, turns: bool) -> Numbers:
        """Returns `near_duplicates` for some of the images, as places in `images`."""
        return similarity.near_duplicates(self.hashed[images], lambda n: self.thumbnails_of(images[n]), turns)


class Relations(NamedTuple):
    groups: Numbers
    """For each image, the number of the first that it is related to."""
    by_path: Numbers
    """(2, n) pairs that only their paths relate."""
    crowded_classes: Numbers
    """Those whose images nearly all look alike."""


def find_related(looks: Looks, sides: Numbers | None = None, search: Search = "full") -> Relations:
    """`sides` numbers the user's own splits, if there are any."""
    # Equal thumbnails would not do, since fine textures all shrink to the same grey.
    groups = first_equal(looks.hashed["hashes"][:, 0] ^ looks.checksums.astype(np.uint64))
    by_path, crowded_classes = np.empty((2, 0), np.int64), np.empty(0, np.int64)
    if search != "exact":
        groups, crowded_classes = _add_near_duplicates(groups, looks, search == "full")
    if search == "full":
        sides = np.zeros_like(groups) if sides is None else sides
        by_path = group_by_path(looks.path_of, looks.labels, sides, looks.thumbnails_of)
        by_path = by_path[:, groups[by_path[0]] != groups[by_path[1]]]
    return Relations(union_find(groups, by_path), by_path, crowded_classes)


def with_subjects(groups: Numbers, subjects: NDArray[np.uint64]) -> Numbers:
    """Merges the groups of each subject that a table names. 0 is no subject."""
    known = np.flatnonzero(subjects)
    return union_find(groups, np.stack([known, known[first_equal(subjects[known])]]))


def first_equal(keys: NDArray[Any]) -> Numbers:
    """Returns, for each key, the index of the first key that equals it."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(firsts[inverse])


def _add_near_duplicates(groups: Numbers, looks: Looks, is_full: bool) -> tuple[Numbers, Numbers]:
    """Merges the groups of exact duplicates that a chain of near duplicates connects.

    A chain that swallows most of a class, as a fixed camera's does, is broken up. Also returns those classes.
    """
    distinct = np.unique(groups)
    chain, labels = looks.chains(distinct, is_full), looks.labels[distinct]
    class_sizes = np.bincount(labels)[labels]
    swallowed = _exceeds(chain, labels, class_sizes / 2)
    crowd = np.flatnonzero(np.isin(chain, chain[swallowed]))
    chain[crowd] = crowd
    if is_full and crowd.size:
        links = similarity.shortest_links(looks.hashed[distinct[crowd]], looks.thumbnails_of(distinct[crowd]))
        chain[crowd] = crowd[_break_up(*links, labels[crowd], class_sizes[crowd])]
    return distinct[chain[distinct.searchsorted(groups)]], np.unique(labels[swallowed])


def _break_up(pairs: Numbers, distances: NDArray[Any], labels: Numbers, class_sizes: Numbers) -> Numbers:
    """Tightens the threshold for each piece until it is small, or until the next two thresholds leave it whole."""

    def is_over(share: float, chain: Numbers) -> NDArray[np.bool_]:
        return np.isin(chain, chain[_exceeds(chain, labels, share * class_sizes)])

    pieces = np.arange(len(labels))
    chains = [union_find(pieces, pairs[:, distances <= threshold]) for threshold in TIGHTER_THRESHOLDS]
    for chain, tighter in reversed(list(zip(chains, chains[2:], strict=False))):
        holds_together = np.bincount(chain)[chain] == np.bincount(tighter)[tighter]
        is_group = ~is_over(USUAL_SHARE, chain) | (holds_together & ~is_over(1 / 2, chain))
        pieces = np.where(is_group, chain, pieces)
    return pieces


def _exceeds(chain: Numbers, labels: Numbers, limits: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns whether each image's chain is long, and has more of that image's class than its limit."""
    _, inverse, counts = np.unique(chain * (int(labels.max()) + 1) + labels, return_inverse=True, return_counts=True)
    return np.asarray((counts[inverse] >= LONG_CHAIN) & (counts[inverse] > limits))
