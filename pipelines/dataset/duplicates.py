"""Keeps copies of a photo on one side of the splits, since they would flatter the validation error."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.dataset import similarity
from alexnet_cupy.pipelines.dataset.accounting import Ledger
from alexnet_cupy.pipelines.dataset.packing import Part, read_packed, read_thumbnails
from alexnet_cupy.pipelines.dataset.similarity import Numbers, Thumbnails
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source, hold_out
from alexnet_cupy.pipelines.sources.names import SPLIT_TITLES
from alexnet_cupy.text import some

log = logging.getLogger(__name__)

REPORT_NAME = "copies.csv"
LONG_CHAIN = 10
"""Fewer different images than this are copies, even if they are most of their class."""

Copies = list[tuple[str, Sample]]
"""Each with its split."""


def keep_on_one_side(
    source: Source, parts: list[Part], ledger: Ledger, announce: Callable[[str], None]
) -> tuple[set[int], set[int]]:
    """The places in the pool to hold out, and those to drop."""
    may_drop = not source.table.is_published and len(source.splits) > 1 + bool(source.held_out)
    groups, unreadable = _find(source, parts, source.joins_near_copies and (may_drop or bool(source.held_out)))
    wanted = {id(sample) for group in groups for _, sample in group} | unreadable
    place_of = {id(sample): place for place, sample in enumerate(source.pool) if id(sample) in wanted}
    pooled = [[place_of[id(sample)] for _, sample in group if id(sample) in place_of] for group in groups]
    dropped = {p for own, group in zip(pooled, groups, strict=True) if may_drop and len(own) < len(group) for p in own}
    if dropped:
        if lost := set(source.classes) - {s.key for place, s in enumerate(source.pool) if place not in dropped}:
            raise AlexNetError(
                f"Every training image of {some(sorted(lost))} is a copy of a validation or test image. Remove those "
                "copies, or replace a validation folder with --val-fraction 0.1. If they only look alike, give "
                "--group-by none."
            )
        announce(f"Dropped {len(dropped):,} training image(s) that are copies of validation or test images.")

    held_out = source.held_out
    if source.val_fraction and groups:
        pairs = np.array([(own[0], place) for own in (*pooled, *source.groups) for place in own[1:]], np.int64)
        together = _members(similarity.joined(np.arange(len(source.pool)), pairs.reshape(-1, 2).T))
        held_out = hold_out(source.pool, source.val_fraction, together, dropped)
        if held_out <= {place_of.get(sample) for sample in unreadable}:  # nothing else can validate
            held_out = hold_out(source.pool, source.val_fraction, source.groups, dropped)
        elif count := sum(len(own) for own in pooled if len(own) > 1):
            announce(f"{count:,} images are copies or near copies of others, and stay in one split with them.")
        if not held_out:
            raise AlexNetError("Apart from copies of test images, no class has one to spare for validation. Add some.")

    def split_of(split: str, sample: Sample) -> str:
        place = place_of.get(id(sample))
        return split if place is None else "dropped" if place in dropped else "val" if place in held_out else "train"

    _report([[(split_of(*copy), copy[1]) for copy in group] for group in groups], ledger)
    return held_out, dropped


def _find(source: Source, parts: list[Part], also_near: bool) -> tuple[list[Copies], set[int]]:
    """The groups of copies, and the ids of the samples that could not be read."""
    samples, unreadable, signed, checksums, labels = [], set(), [], [], []
    for part in parts:
        table, _, reasons = read_packed(part)
        samples += [sample for sample, reason in zip(part.samples, reasons, strict=True) if not reason]
        unreadable |= {id(sample) for sample, reason in zip(part.samples, reasons, strict=True) if reason}
        signed.append(similarity.signatures(read_thumbnails(part)))
        checksums.append(np.diff(table.offsets) << 32 | table.crc32)
        labels.append(table.labels)
    starts, signatures = np.cumsum([0, *map(len, labels)]), np.concatenate(signed)
    keys = signatures["hash"] ^ np.concatenate(checksums).astype(np.uint64)

    def thumbnails_of(wanted: Numbers) -> Thumbnails:
        result = np.empty((len(wanted), similarity.SIDE, similarity.SIDE, 3), np.uint8)
        ends = np.searchsorted(wanted, starts)
        for part, start, first, end in zip(parts, starts, ends, ends[1:], strict=False):
            if first < end:
                result[first:end] = read_thumbnails(part)[wanted[first:end] - start]
        return result

    group, crowded = _group(keys, signatures, thumbnails_of if also_near else None, np.concatenate(labels))
    if crowded.size:
        log.warning(
            "Most images of %s look alike, as from a fixed camera, so they are not held together as copies. "
            "If they show the same things, the validation error will be too low.",
            some(source.class_names[label] for label in crowded),
        )
    splits = [part.split for part, own in zip(parts, labels, strict=True) for _ in own]
    return [[(splits[number], samples[number]) for number in own] for own in _members(group)], unreadable


def related(thumbnails: Thumbnails, labels: NDArray[Any], subjects: NDArray[Any]) -> Numbers:
    """For each image, the number of the first that is a copy of it or shows its subject, directly or through others."""
    keys = np.unique(thumbnails.reshape(len(labels), -1), axis=0, return_inverse=True)[1]
    group, _ = _group(keys, similarity.signatures(thumbnails), thumbnails.__getitem__, labels)
    known = np.flatnonzero(subjects)
    return similarity.joined(group, np.stack([known, known[_firsts(subjects[known])]]))


def _firsts(keys: NDArray[Any]) -> Numbers:
    """For each key, where it first stands."""
    _, firsts, same = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(firsts[same])


def _group(
    keys: NDArray[Any], signatures: NDArray[Any], thumbnails_of: Callable[[Numbers], Thumbnails] | None, labels: Numbers
) -> tuple[Numbers, Numbers]:
    """For each image, the number of its first copy. Identical ones share a key; near ones need their thumbnails.

    A chain that swallows most of a class, as the photos of a fixed camera do, is no group. Also those classes.
    """
    group, classes = _firsts(keys), int(labels.max()) + 1
    if not thumbnails_of:
        return group, group[:0]
    distinct, chain = np.unique(group), np.arange(len(group))
    chain[distinct] = distinct[similarity.chains(signatures[distinct], lambda own: thumbnails_of(distinct[own]))]
    pairs, counts = np.unique(chain[distinct] * classes + labels[distinct], return_counts=True)
    chains, of_class = np.divmod(pairs, classes)
    is_crowd = (counts >= LONG_CHAIN) & (2 * counts > np.bincount(labels[distinct])[of_class])
    return np.where(np.isin(chain[group], chains[is_crowd]), group, chain[group]), np.unique(of_class[is_crowd])


def _members(group: Numbers) -> list[list[int]]:
    """Of each group that has several."""
    members = defaultdict(list)
    for number in np.flatnonzero(np.bincount(group)[group] > 1).tolist():
        members[int(group[number])].append(number)
    return list(members.values())


def _report(groups: list[Copies], ledger: Ledger) -> None:
    """Copies within one class and one split do no harm."""
    groups = [group for group in groups if len({(split, sample.key) for split, sample in group}) > 1]
    rows = [(n, split, key, str(file)) for n, group in enumerate(groups, 1) for split, (file, key) in group]
    where = ledger.write_list(REPORT_NAME, ["image", "split", "class", "file"], rows)
    for warning in _warnings(groups):
        log.warning("%s; %s.", warning, where)


def _warnings(groups: list[Copies]) -> Iterator[str]:
    splits = [[split for split, _ in group] for group in groups]
    for later, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
        if leaks := sum(own.count(later) for own in splits if earlier in own):
            yield f"{leaks:,} {SPLIT_TITLES[later]} image(s) have copies in {SPLIT_TITLES[earlier]}"
    if twins := sum(len({sample.key for _, sample in group}) > 1 for group in groups):
        yield f"{twins:,} image(s) have copies in another class"
