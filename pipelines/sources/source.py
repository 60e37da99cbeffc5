"""What every layout comes down to: for each split, files with their class keys."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from alexnet_cupy.files.text import storable
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.nearby import Nearby

SPLIT_NAMES = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}


class Sample(NamedTuple):
    file: File
    key: str


class Hints(NamedTuple):
    nearby: Nearby
    labels: File | None
    """The validation labels, if the user named a file."""
    wants_val: bool
    """False when validation images are to be held out of the training ones instead."""


@dataclass
class Source:
    layout: str
    splits: dict[str, list[Sample]]
    remarks: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""
    labelled_by: File | None = None
    """The file that gave the validation images their classes, if one did."""
    readable_names: dict[str, str] = field(default_factory=dict)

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


def split_named_in(*names: str) -> str | None:
    """The split that the first of these names mentions, as in `imagenet1k-validation-07`."""
    for name in names:
        for word in reversed(re.split("[^a-z]+", name.lower())):
            for split, pattern in SPLIT_NAMES.items():
                if re.fullmatch(pattern, word):
                    return split
    return None
