"""Keeps related photos in one split. In two splits, they would make the validation error too low."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.dataset.related import (
    BENCHMARK_OVERLAP,
    Looks,
    Relations,
    find_related,
    first_equal,
    with_subjects,
)
from alexnet_cupy.pipelines.dataset.repeats import require_own_photos
from alexnet_cupy.pipelines.dataset.similarity import Numbers, union_find
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source, hold_out
from alexnet_cupy.pipelines.sources.names import SPLIT_TITLES
from alexnet_cupy.text import some

Announce = Callable[[str], None]
Group = list[tuple[str, Sample]]
"""Related photos, each with its split."""


class Separated(NamedTuple):
    source: Source
    """With its final splits."""
    groups: dict[str, Numbers]
    """For each split, the group of each readable image."""
    straddling: list[Group]
    """The groups that span two splits or two classes."""
    mislabelled: int
    """The number of images with a duplicate in another class. A flip may rightly change the class, so it is none."""

    def describe_leaks(self) -> Iterator[str]:
        """Yields a warning for each kind of duplicate that is still in two splits or two classes."""
        splits_by_group = [[split for split, _ in group] for group in self.straddling]
        for later, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
            if count := sum(splits.count(later) for splits in splits_by_group if earlier in splits):
                yield f"{count:,} {SPLIT_TITLES[later]} image(s) have duplicates in {SPLIT_TITLES[earlier]}"
        if self.mislabelled:
            yield f"{self.mislabelled:,} image(s) have duplicates in another class"


def separate(source: Source, is_readable: list[bool], looks: Looks, announce: Announce) -> Separated:
    """Drops the training relatives of given validation or test images, and holds out only whole groups.

    `is_readable` follows `source.samples()`, and `looks` the readable ones among those.
    """
    readable = [sample for sample, is_read in zip(source.samples(), is_readable, strict=True) if is_read]
    in_pool, sides = (column[is_readable] for column in _places(source))
    # Tiny pictures of different things look alike, as many of MNIST's ones do.
    search = "exact" if source.table.image_size and not source.held_out else source.search
    relations = find_related(looks, sides, search)
    groups = relations.groups
    mislabelled = _check_classes(source, looks, groups)
    _describe(relations, looks, sides, source, announce)

    is_in_training = np.isin(groups, groups[sides == 0])
    overlap = max((is_in_training[sides == side].mean() for side in np.unique(sides) if side), default=0)
    is_benchmark = source.table.is_published and bool(overlap <= BENCHMARK_OVERLAP or source.search == "upright")
    dropped = set() if is_benchmark else set(in_pool[(sides == 0) & np.isin(groups, groups[sides > 0])].tolist())
    lost = set(source.classes) - {sample.key for index, sample in enumerate(source.pool) if index not in dropped}
    if lost and not source.table.chains:  # nobody can remove files from shards, so scoring leaves the copies out
        dropped = set()
    elif lost:
        way_out = "move the test images into training" if source.held_out else "draw new splits with --val-fraction 0.1"
        raise AlexNetError(
            f"Every training image of {some(sorted(lost))} is a duplicate or a relative of a validation or test image. "
            f"Remove those, or {way_out}. If they only look alike, give --group-by none."
        )
    elif dropped:
        announce(f"Dropped {len(dropped):,} training image(s) that are related to validation or test images.")

    held_out, members = source.held_out, _members(groups)
    if source.val_fraction and members:
        related = [in_pool[group[sides[group] == 0]].tolist() for group in members]
        held_out = _hold_out_groups(source, related, dropped, set(in_pool.tolist()), announce)
    final = replace(source.resplit(held_out, dropped), is_benchmark=is_benchmark)

    rows = _rows_by_split(final, readable)
    split_of = np.full(len(readable), "dropped", object)
    for split, own in rows.items():
        split_of[own] = split
    placed = ([(split_of[row], readable[row]) for row in group] for group in members)
    straddling = [group for group in placed if len({(split, sample.key) for split, sample in group}) > 1]
    subjects = np.array([source.subject_of.get(sample.file, 0) for sample in readable], np.uint64)
    all_groups = with_subjects(groups, subjects)
    by_split = {split: all_groups[own] for split, own in rows.items()}
    return Separated(final, by_split, straddling, mislabelled)


def _places(source: Source) -> tuple[Numbers, Numbers]:
    """Returns each sample's index in the pool and side 0, or else -1 and the number of its given split."""
    index_of = {id(sample): index for index, sample in enumerate(source.pool)}
    in_pool = np.array([index_of.get(id(sample), -1) for sample in source.samples()])
    sides = np.repeat(np.arange(len(source.splits)), list(map(len, source.splits.values())))
    return in_pool, np.where(in_pool < 0, sides, 0)


def _describe(relations: Relations, looks: Looks, sides: Numbers, source: Source, announce: Announce) -> None:
    if relations.crowded_classes.size:
        classes = some(source.class_names[label] for label in relations.crowded_classes)
        announce(f"Most images of {classes} look alike, as from a fixed camera. Only the closest count as duplicates.")
    if (pairs := relations.by_path).size:
        example = pairs[:, np.argmax(sides[pairs[0]] != sides[pairs[1]])]  # one across two splits, if there is any
        count, (later, first) = np.unique(pairs).size, map(looks.path_of, example.tolist())
        announce(f"{count:,} images are related, as their paths and pixels show: for example, {first} and {later}.")


def _hold_out_groups(
    source: Source, related: list[list[int]], dropped: set[int], readable: set[int], announce: Announce
) -> set[int]:
    assert source.val_fraction
    pairs = np.array([(group[0], index) for group in (*related, *source.groups) for index in group[1:]], np.int64)
    together = _members(union_find(np.arange(len(source.pool)), pairs.reshape(-1, 2).T))
    held_out = hold_out(source.pool, source.val_fraction, (group.tolist() for group in together), dropped)
    if held_out.isdisjoint(readable):  # validation would be empty
        held_out = hold_out(source.pool, source.val_fraction, source.groups, dropped)
    elif sizes := [len(group) for group in related if len(group) > 1]:
        announce(f"{sum(sizes):,} images form {len(sizes):,} group(s) of related photos. Each stays in one split.")
    if not held_out:
        raise AlexNetError(
            "Apart from duplicates of test images, no class has an image to spare for validation. Add some."
        )
    return held_out


def _rows_by_split(source: Source, readable: list[Sample]) -> dict[str, Numbers]:
    row_of = {id(sample): row for row, sample in enumerate(readable)}
    return {
        split: np.array([row_of[id(sample)] for sample in samples if id(sample) in row_of], np.int64)
        for split, samples in source.splits.items()
    }


def _check_classes(source: Source, looks: Looks, groups: Numbers) -> int:
    """Returns the number of images with a duplicate in another class, unless they make up a class."""
    labels = looks.labels
    suspects = np.flatnonzero(np.isin(groups, groups[labels != labels[groups]]))
    if not suspects.size:
        return 0
    exact = first_equal(looks.checksums[suspects])
    chain = union_find(looks.chains(suspects, turns=False), np.stack([np.arange(len(exact)), exact]))
    if source.table.chains and not source.table.is_by_tables and source.search != "upright":
        shown = looks.hashed["hashes"][suspects, 0] > 0  # blank pictures are equal without being copies
        require_own_photos(source.classes, np.bincount(labels), labels[suspects][shown], exact[shown], chain[shown])
    return np.unique(chain[labels[suspects] != labels[suspects[chain]]]).size


def _members(group: Numbers) -> list[Numbers]:
    """Returns the members of each group that has more than one."""
    members = defaultdict(list)
    for number in np.flatnonzero(np.bincount(group)[group] > 1).tolist():
        members[int(group[number])].append(number)
    return list(map(np.array, members.values()))
