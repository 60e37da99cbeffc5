"""Keeps the duplicates of a photo in one split. In two splits, they would make the validation error too low."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.dataset import similarity
from alexnet_cupy.pipelines.dataset.packing import Part
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, Numbers, Signatures, Thumbnails, union_find
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source, hold_out
from alexnet_cupy.pipelines.sources.names import SPLIT_TITLES
from alexnet_cupy.text import some

log = logging.getLogger(__name__)

LONG_CHAIN = 10
"""A chain of fewer different images than this counts as duplicates, even if it is most of its class."""

Group = list[tuple[str, Sample]]
"""The duplicates of one photo, each with its split."""


class Looks(NamedTuple):
    """What the search for duplicates knows of each image."""

    hashed: NDArray[np.void]
    checksums: Numbers
    labels: NDArray[Any]
    thumbnails_of: Callable[[Numbers], Thumbnails]

    @staticmethod
    def of(signatures: Signatures, labels: NDArray[Any]) -> "Looks":
        thumbnails = signatures["thumbnail"]
        return Looks(similarity.perceptual_hashes(thumbnails), signatures["checksum"], labels, thumbnails.__getitem__)

    @staticmethod
    def of_shards(parts: list[Part]) -> "Looks":
        """Reads a shard's thumbnails at a time, since all of them would fill the memory."""
        shards = [part.shard for part in parts]

        def thumbnails_of(wanted: Numbers) -> Thumbnails:
            starts = np.cumsum([0, *map(len, shards)])
            by_part = zip(parts, starts, np.split(wanted, np.searchsorted(wanted, starts[1:])), strict=False)
            found = (image for part, start, own in by_part if own.size for image in part.thumbnails()[own - start])
            return np.fromiter(found, SIGNATURE["thumbnail"], len(wanted))

        hashed = np.concatenate([similarity.perceptual_hashes(part.thumbnails()) for part in parts])
        checksums = np.concatenate([np.diff(shard.offsets) << 32 | shard.crc32 for shard in shards])
        return Looks(hashed, checksums, np.concatenate([shard.labels for shard in shards]), thumbnails_of)


def separate(
    source: Source, readable: list[Sample], skipped: list[Sample], looks: Looks, announce: Callable[[str], None]
) -> tuple[Source, list[Group]]:
    """Drops the training duplicates of given validation or test images, and holds out only whole groups.

    Returns the source with its final splits, and the groups that span two splits or two classes.
    """
    has_given_splits = len(source.splits) > 1 + bool(source.held_out)
    may_drop = has_given_splits and not source.table.is_published
    group_of = _exact_duplicates(looks)
    if source.finds_near_duplicates and (may_drop or source.held_out):
        group_of, uniform_classes = _add_near_duplicates(group_of, looks)
        if uniform_classes.size:
            log.warning(
                "Most images of %s look alike, as from a fixed camera, so they are not treated as duplicates. "
                "If they show the same things, the validation error will be too low.",
                some(source.class_names[label] for label in uniform_classes),
            )
    groups, unreadable = [[readable[n] for n in members] for members in _members(group_of)], set(map(id, skipped))
    relevant = {id(sample) for group in groups for sample in group} | unreadable
    index_of = {id(sample): index for index, sample in enumerate(source.pool) if id(sample) in relevant}
    in_pool = [[index_of[id(sample)] for sample in group if id(sample) in index_of] for group in groups]

    dropped: set[int] = set()
    for group, indices in zip(groups, in_pool, strict=True):
        if may_drop and len(indices) < len(group):
            dropped.update(indices)
    if dropped:
        if lost := set(source.classes) - {s.key for index, s in enumerate(source.pool) if index not in dropped}:
            raise AlexNetError(
                f"Every training image of {some(sorted(lost))} is a duplicate of a validation or test image. Remove "
                "those duplicates, or replace a validation folder with --val-fraction 0.1. If they only look alike, "
                "give --group-by none."
            )
        announce(f"Dropped {len(dropped):,} training image(s) that are duplicates of validation or test images.")

    held_out = source.held_out
    if source.val_fraction and groups:
        pairs = np.array([(group[0], index) for group in (*in_pool, *source.groups) for index in group[1:]], np.int64)
        together = _members(union_find(np.arange(len(source.pool)), pairs.reshape(-1, 2).T))
        held_out = hold_out(source.pool, source.val_fraction, together, dropped)
        if held_out <= {index_of.get(sample) for sample in unreadable}:  # validation would be empty
            held_out = hold_out(source.pool, source.val_fraction, source.groups, dropped)
        elif count := sum(len(indices) for indices in in_pool if len(indices) > 1):
            announce(f"{count:,} images are duplicates or near duplicates of others, and stay in one split with them.")
        if not held_out:
            raise AlexNetError(
                "Apart from duplicates of test images, no class has an image to spare for validation. Add some."
            )

    final = source.resplit(held_out, dropped)
    split_of = {id(s): split for split, samples in final.splits.items() for s in samples if id(s) in relevant}
    placed = [[(split_of.get(id(sample), "dropped"), sample) for sample in group] for group in groups]
    return final, [group for group in placed if len({(split, sample.key) for split, sample in group}) > 1]


def describe_leaks(groups: list[Group]) -> Iterator[str]:
    """Yields a warning for each kind of duplicate that is still in two splits or two classes."""
    splits_by_group = [[split for split, _ in group] for group in groups]
    for later, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
        if count := sum(splits.count(later) for splits in splits_by_group if earlier in splits):
            yield f"{count:,} {SPLIT_TITLES[later]} image(s) have duplicates in {SPLIT_TITLES[earlier]}"
    if count := sum(len({sample.key for _, sample in group}) > 1 for group in groups):
        yield f"{count:,} image(s) have duplicates in another class"


def group_related(looks: Looks, subjects: NDArray[np.uint64]) -> Numbers:
    """Returns a group number for each image. Duplicates share a group, and so do the images of one subject."""
    group, _ = _add_near_duplicates(_exact_duplicates(looks), looks)
    known = np.flatnonzero(subjects)
    return union_find(group, np.stack([known, known[_first_equal(subjects[known])]]))


def _exact_duplicates(looks: Looks) -> Numbers:
    """Equal thumbnails would not do, since fine textures all shrink to the same grey."""
    return _first_equal(looks.hashed["hash"] ^ looks.checksums.astype(np.uint64))


def _add_near_duplicates(group: Numbers, looks: Looks) -> tuple[Numbers, Numbers]:
    """Merges the groups of exact duplicates that a chain of near duplicates connects.

    A chain that covers most of a class, as the photos of a fixed camera do, is ignored. Also returns those classes.
    """
    hashed, _, labels, thumbnails_of = looks
    distinct, chain, classes = np.unique(group), np.arange(len(group)), int(labels.max()) + 1
    chain[distinct] = distinct[similarity.near_duplicates(hashed[distinct], lambda n: thumbnails_of(distinct[n]))]
    pairs, counts = np.unique(chain[distinct] * classes + labels[distinct], return_counts=True)
    chains, of_class = np.divmod(pairs, classes)
    is_ignored = (counts >= LONG_CHAIN) & (2 * counts > np.bincount(labels[distinct])[of_class])
    return np.where(np.isin(chain[group], chains[is_ignored]), group, chain[group]), np.unique(of_class[is_ignored])


def _first_equal(keys: NDArray[Any]) -> Numbers:
    """Returns, for each key, the index of the first key that equals it."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(firsts[inverse])


def _members(group: Numbers) -> list[list[int]]:
    """Returns the members of each group that has more than one."""
    members = defaultdict(list)
    for number in np.flatnonzero(np.bincount(group)[group] > 1).tolist():
        members[int(group[number])].append(number)
    return list(members.values())
