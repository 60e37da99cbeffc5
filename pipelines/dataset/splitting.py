"""Deals a source's images into splits. If it has no validation images, whole groups are held out of training."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, in_class_order
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable
from alexnet_cupy.text import storable

DEFAULT_FRACTION = 0.1
_SEED = 0


class Sample(NamedTuple):
    file: File
    key: str


@dataclass
class Source:
    table: ImageTable
    """Without its rows, which have become the samples."""
    splits: dict[str, list[Sample]]
    pool: list[Sample]
    """The training images before any was held out or dropped. A place is a position in this list."""
    groups: list[list[int]]
    """The places that show one subject."""
    joins_near_copies: bool
    val_fraction: float | None = None
    """If validation is held out."""
    held_out: set[int] = field(default_factory=set)

    def dealt(self, held_out: set[int], dropped: set[int]) -> "Source":
        gone = held_out | dropped
        splits = {"train": [sample for place, sample in enumerate(self.pool) if place not in gone]}
        splits |= {"val": [self.pool[place] for place in sorted(held_out)]} if held_out else {}
        splits |= {split: samples for split, samples in self.splits.items() if split not in splits}
        return replace(self, splits={split: _in_reading_order(own) for split, own in splits.items()}, held_out=held_out)

    def path_of(self, file: File) -> str:
        return str(file).removeprefix(self.table.root + os.sep)

    @cached_property
    def subject_of(self) -> dict[File, int]:
        """Numbered from 1."""
        return {self.pool[place].file: number for number, own in enumerate(self.groups, 1) for place in own}

    @cached_property
    def classes(self) -> list[str]:
        return in_class_order(sample.key for sample in self.pool)

    @cached_property
    def stored_classes(self) -> list[str]:
        """A byte that is not UTF-8 is stored as an escape. A name that spells out the same gets more backslashes."""
        stored, taken = {}, set()
        for key in sorted(self.classes, key=lambda key: (key.count("\\"), key)):
            text = storable(key)
            while text in taken:
                text = text.replace("\\", "\\\\")
            taken.add(text)
            stored[key] = key if text == storable(key) else text
        return [stored[key] for key in self.classes]

    @property
    def class_names(self) -> list[str]:
        names = self.table.readable_names
        return [names.get(key, own) for key, own in zip(self.classes, self.stored_classes, strict=True)]


def into_splits(table: ImageTable, flags: Flags, only_to_score: bool = False) -> Source:
    """A source that is `only_to_score` gives up no validation images if it has test images, or no splits at all."""
    rows = {split: own for split in SPLIT_NAMES if (own := table.rows_in(split))}
    splits = {split: [Sample(row.file, str(row.label)) for row in own] for split, own in rows.items()}
    for split in splits.keys() - {"train"} if table.ways else ():
        splits[split].sort(key=lambda sample: (sample.file.name, sample.file.folder))
    groups = defaultdict(list)
    for place, row in enumerate(rows["train"]):
        if row.group:
            groups[row.group].append(place)
    table = replace(table, rows=[])
    source = Source(table, splits, splits["train"], list(groups.values()), flags.group_by != "none")
    if len(source.classes) == 1 and not only_to_score:
        table.warnings.append(f"There is a single class, '{source.classes[0]}'. `train` needs two or more.")
    if not (table.is_split or len(splits) > 1):
        table.layout += " with no split"
    if "val" in splits or (only_to_score and ("test" in splits or not table.is_split)):
        return source.dealt(set(), set())

    source.val_fraction = flags.val_fraction or DEFAULT_FRACTION
    if not (held_out := hold_out(source.pool, source.val_fraction, source.groups)):
        if groups:
            raise AlexNetError("No class has a subject to spare for validation. Add some, or give --group-by none.")
        raise AlexNetError("No class has an image to spare for validation. Give each at least two.")
    table.remarks.append(f"Validation takes {source.val_fraction:.3g} of each training class.")
    return source.dealt(held_out, set())


def hold_out(
    samples: list[Sample], fraction: float, groups: Iterable[Sequence[int]] = (), dropped: Collection[int] = ()
) -> set[int]:
    """The same fraction of each class: at least one image, never the last, and a group whole or not at all."""
    members: defaultdict[str, list[int]] = defaultdict(list)
    for place, sample in enumerate(samples):
        if place not in dropped:
            members[sample.key].append(place)
    for places in members.values():
        places.sort(key=lambda place: _lot(samples[place]))
    due = {key: min(max(round(fraction * len(own)), 1), len(own) - 1) for key, own in members.items()}
    held = {place for key, places in members.items() for place in places[: due[key]]}
    kept = ([place for place in group if place not in dropped] for group in groups)
    group_of = {place: group for group in kept for place in group}
    if all((place in held) == (group[0] in held) for place, group in group_of.items()):
        return held

    drawn, taken, tried = set[int](), Counter[str](), set[int]()

    def take(place: int, most: dict[str, int]) -> None:
        group = group_of.get(place, [place])
        if group[0] not in tried:
            tried.add(group[0])
            counts = Counter(samples[member].key for member in group)
            if all(taken[key] + count <= most[key] for key, count in counts.items()):
                drawn.update(group)
                taken.update(counts)

    for places in members.values():
        for place in places:
            take(place, due)
    # A class whose groups are all larger than its share gives one of them.
    tried = {group_of.get(place, [place])[0] for place in drawn}
    all_but_one = {key: len(places) - 1 for key, places in members.items()}
    for key, places in members.items():
        for place in places:
            if taken[key]:
                break
            take(place, all_but_one)
    return drawn


def _lot(sample: Sample) -> bytes:
    """Drawn from the name, so that adding photos later moves few of the others across the split."""
    return hashlib.sha256(ascii((_SEED, sample.key, sample.file.name)).encode()).digest()


def _in_reading_order(samples: list[Sample]) -> list[Sample]:
    if samples and samples[0].file.store.sequential:
        return sorted(samples, key=lambda sample: (sample.file.store.path, sample.file.position))
    return samples
