"""What every layout comes down to: for each split, files with their class keys."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from alexnet_cupy.files.text import storable
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.nearby import Nearby


class Sample(NamedTuple):
    file: File
    key: str


class ColumnFlags(NamedTuple):
    file: str | None = None
    label: str | None = None


class Hints(NamedTuple):
    nearby: Nearby
    labels: File | None
    """If the user named a file."""
    columns: ColumnFlags
    wants_val: bool
    """False when validation images are to be held out of the training ones instead."""
    only_to_score: bool = False


@dataclass
class Source:
    layout: str
    splits: dict[str, list[Sample]]
    remarks: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""
    warnings: list[str] = field(default_factory=list)
    tables: list[File] = field(default_factory=list)
    """The files that gave images their classes or their splits."""
    explained: set[str] = field(default_factory=set)
    """Folders that a remark has already called left out."""
    readable_names: dict[str, str] = field(default_factory=dict)
    root: str = ""
    is_split: bool = True
    """False if nothing in it speaks of training or validation."""
    image_size: int | None = None
    """If all its images are small squares of one size."""
    pool: list[Sample] = field(default_factory=list)
    """What the validation images were held out of, if they were."""
    held_out: set[int] = field(default_factory=set)
    """Their places in the pool."""

    def holding_out(self, places: set[int]) -> "Source":
        train = [sample for place, sample in enumerate(self.pool) if place not in places]
        val = [sample for place, sample in enumerate(self.pool) if place in places]
        splits = self.splits | {"train": in_reading_order(train), "val": in_reading_order(val)}
        return replace(self, splits=splits, held_out=places)

    def path_of(self, file: File) -> str:
        return str(file).removeprefix(self.root + os.sep)

    @cached_property
    def classes(self) -> list[str]:
        return in_class_order(sample.key for sample in self.splits["train"])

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
        return [self.readable_names.get(key, own) for key, own in zip(self.classes, self.stored_classes, strict=True)]


def in_class_order(keys: Iterable[str]) -> list[str]:
    """Sorted, numbers first and as numbers, so that folders named 0 to 999 keep their meaning."""
    return sorted(set(keys), key=lambda key: (0, int(key), key) if key.isdecimal() else (1, 0, key))


def by_name(samples: list[Sample]) -> list[Sample]:
    """The same order whether the images were held flat or sorted into classes."""
    return sorted(samples, key=lambda sample: (sample.file.name, sample.file.folder))


def in_reading_order(samples: list[Sample]) -> list[Sample]:
    if samples and samples[0].file.store.sequential:
        return sorted(samples, key=lambda sample: (sample.file.store.path, sample.file.position))
    return samples


def split_named_in(*names: str) -> str | None:
    """The split that the first of these names mentions, as in `imagenet1k-validation-07`."""
    for name in names:
        for word in reversed(re.split("[^a-z]+", name.lower())):
            for split, pattern in SPLIT_NAMES.items():
                if re.fullmatch(pattern, word):
                    return split
    return None
