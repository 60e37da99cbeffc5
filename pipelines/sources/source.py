"""The table with a row for each image, and the source that it comes down to once every cell is settled."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.files.text import storable
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.tree import Folder


class Flags(NamedTuple):
    labels: Path | None = None
    file_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    group_by: str | None = None
    val_fraction: float | None = None

    @property
    def label_file(self) -> Path | None:
        return None if self.labels == Path("folders") else self.labels

    @property
    def by_folders(self) -> bool:
        return bool(self.labels or self.class_depth) and not self.label_file


class Cell(NamedTuple):
    value: str
    reason: File | None = None
    """The label file that says so. Without one, it is where the image lies."""


UNLABELLED = Cell("")


@dataclass(slots=True)
class Row:
    file: File
    split: Cell | None
    label: Cell | None
    group: Cell | None = None

    def is_in(self, split: str) -> bool:
        return self.split is not None and self.split.value == split


@dataclass
class ImageTable:
    layout: str
    rows: list[Row] = field(default_factory=list)
    split_folders: dict[str, Folder] = field(default_factory=dict)
    ways: dict[str, list[Folder]] = field(default_factory=dict)
    """For each split, the folders from its own down to that which holds its classes."""
    doubt: str | None = None
    """Why the class folders have two readings."""
    unused: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""
    warnings: list[str] = field(default_factory=list)
    readable_names: dict[str, str] = field(default_factory=dict)
    is_split: bool = False
    """Whether it has a place of its own for the training images."""
    is_published: bool = False
    """If so, its own splits lose no image."""
    image_size: int | None = None
    """If all its images are small squares of one size."""


class Sample(NamedTuple):
    file: File
    key: str


@dataclass
class Source:
    table: ImageTable
    """Without its rows, which have become the samples."""
    root: str
    splits: dict[str, list[Sample]]
    pool: list[Sample]
    """The training images before any was held out or dropped. A place is a position in this list."""
    groups: list[list[int]]
    """The places that show one subject."""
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
        return str(file).removeprefix(self.root + os.sep)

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


def in_class_order(keys: Iterable[str]) -> list[str]:
    """Sorted, numbers first and as numbers, so that folders named 0 to 999 keep their meaning."""
    return sorted(set(keys), key=lambda key: (0, int(key), key) if key.isdecimal() else (1, 0, key))


def _in_reading_order(samples: list[Sample]) -> list[Sample]:
    if samples and samples[0].file.store.sequential:
        return sorted(samples, key=lambda sample: (sample.file.store.path, sample.file.position))
    return samples
