"""Divides a source's images into splits. If it has no validation images, some are held out of training."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError, LayoutError
from alexnet_cupy.pipelines.dataset.related import Search
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, in_class_order
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable
from alexnet_cupy.text import storable

DEFAULT_FRACTION = 0.1
_SEED = 0


class Sample(NamedTuple):
    file: File
    key: str
    """The class."""


@dataclass
class Source:
    """The user's photos, each with a class and a split."""

    table: ImageTable
    """What was found out about the source. Its rows have become the samples, and are gone."""
    splits: dict[str, list[Sample]]
    pool: list[Sample]
    """The training images before any was held out or dropped. `groups`, `held_out` and `dropped` index this list."""
    groups: list[list[int]]
    """The images of each subject, such as a patient."""
    subject_of: dict[File, int]
    """The number of each file's subject, counted from 1, in all splits."""
    search: Search
    val_fraction: float | None = None
    """None unless the validation images are held out of the pool."""
    held_out: set[int] = field(default_factory=set)
    dropped: set[int] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)
    """The paths that could not be listed, each with the reason."""
    is_benchmark: bool = False
    """Whether it is a published set whose few duplicates stay in two splits."""

    def samples(self) -> list[Sample]:
        return [sample for split in self.splits.values() for sample in split]

    def resplit(self, held_out: set[int], dropped: set[int]) -> "Source":
        """Returns the source with these images of the pool in validation, and these in no split."""
        gone = held_out | dropped
        splits = {"train": [sample for index, sample in enumerate(self.pool) if index not in gone]}
        splits |= {"val": [self.pool[index] for index in sorted(held_out)]} if held_out else {}
        splits |= {split: samples for split, samples in self.splits.items() if split not in splits}
        splits = {split: _in_reading_order(samples) for split, samples in splits.items()}
        return replace(self, splits=splits, held_out=held_out, dropped=dropped)

    def path_of(self, file: File) -> str:
        root = f"{self.table.root}/"
        return str(file).removeprefix(root).removeprefix(f"./{root}")  # an archive in the current folder

    @cached_property
    def classes(self) -> list[str]:
        return in_class_order(sample.key for sample in self.pool)

    @cached_property
    def label_of(self) -> dict[str, int]:
        return {key: label for label, key in enumerate(self.classes)}

    @cached_property
    def stored_classes(self) -> list[str]:
        """The classes with escapes for bytes that are not UTF-8. If two then look alike, one gets more backslashes."""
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
        return [names.get(key, text) for key, text in zip(self.classes, self.stored_classes, strict=True)]


def into_splits(table: ImageTable, flags: Flags, only_to_score: bool = False) -> Source:
    """With `only_to_score`, no validation images are held out of a source that has test images or no splits."""
    rows = {split: table.rows_in(split) for split in SPLIT_NAMES}
    splits = {split: [Sample(row.file, str(row.label)) for row in rows[split]] for split in rows if rows[split]}
    for split in splits.keys() - {"train"} if table.chains else ():
        splits[split].sort(key=lambda sample: (sample.file.name, sample.file.folder))
    groups = defaultdict(list)
    for index, row in enumerate(rows["train"]):
        if row.group:
            groups[row.group].append(index)
    numbers: dict[str, int] = {}
    named = (row for split in rows.values() for row in split if row.group)
    subject_of = {row.file: numbers.setdefault(str(row.group), len(numbers) + 1) for row in named}
    search: Search = "exact" if flags.group_by == "none" else "full"
    table = replace(table, rows=[])
    source = Source(table, splits, splits["train"], list(groups.values()), subject_of, search)
    if len(source.classes) == 1 and not only_to_score:
        table.warnings.append(f"There is a single class, '{source.classes[0]}'. `train` needs two or more.")
    if not (table.is_split or len(splits) > 1):
        table.layout += " with no split"
    if "val" in splits or (only_to_score and ("test" in splits or not table.is_split)):
        return source.resplit(set(), set())

    source.val_fraction = flags.val_fraction or DEFAULT_FRACTION
    if not (held_out := hold_out(source.pool, source.val_fraction, source.groups)):
        if groups:
            raise AlexNetError("No class has a subject to spare for validation. Add some, or give --group-by none.")
        raise LayoutError("No class has an image to spare for validation. Give each at least two.")
    table.remarks.append(f"Validation takes {source.val_fraction:.3g} of each training class.")
    return source.resplit(held_out, set())


def hold_out(
    samples: list[Sample], fraction: float, groups: Iterable[Sequence[int]] = (), dropped: Collection[int] = ()
) -> set[int]:
    """Draws the validation images, stratified by class: at least one of each but never all, and only whole groups."""
    members: defaultdict[str, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        if index not in dropped:
            members[sample.key].append(index)
    for indices in members.values():
        indices.sort(key=lambda index: _random_rank(samples[index]))
    quota = {key: min(max(round(fraction * len(indices)), 1), len(indices) - 1) for key, indices in members.items()}
    all_but_one = {key: len(indices) - 1 for key, indices in members.items()}
    kept = ([index for index in group if index not in dropped] for group in groups)
    group_of = {index: group for group in kept for index in group}

    drawn, taken = set[int](), Counter[str]()
    # The second pass is for a class whose groups are all larger than its quota. It gives one of them.
    for enough, limit in ((quota, quota), (dict.fromkeys(members, 1), all_but_one)):
        tried = set(drawn)
        for key, indices in members.items():
            for index in indices:
                if taken[key] >= enough[key]:
                    break
                if index not in tried:
                    group = group_of.get(index, [index])
                    tried.update(group)
                    counts = Counter(samples[member].key for member in group)
                    if all(taken[other] + count <= limit[other] for other, count in counts.items()):
                        drawn.update(group)
                        taken.update(counts)
    return drawn


def _random_rank(sample: Sample) -> bytes:
    """Hashes the name, so that adding photos later moves few of the others to another split."""
    return hashlib.sha256(ascii((_SEED, sample.key, sample.file.name)).encode()).digest()


def _in_reading_order(samples: list[Sample]) -> list[Sample]:
    if samples and samples[0].file.store.sequential:
        return sorted(samples, key=lambda sample: (sample.file.store.path, sample.file.position))
    return samples
