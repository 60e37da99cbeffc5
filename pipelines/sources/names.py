"""Interprets the names of folders, files and labels. A class may have any name, so a name alone is only a hint."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from alexnet_cupy.text import composed

WNID = r"n\d{8}"
SPLIT_NAMES = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}

_SPLIT_WORDS = {
    "train": SPLIT_NAMES["train"],
    "val": SPLIT_NAMES["val"] + "|validate|dev",
    "test": SPLIT_NAMES["test"] + "|eval|evaluation|holdout|heldout",
    "unlabelled": "pred|predict|predictions?|unlabell?ed|inference",
}
ANY_SPLIT = "|".join(_SPLIT_WORDS.values())
_IMAGES = "images?|imgs?|data|datasets?"
_FILLER = f"{_IMAGES}|jpe?gs?|pngs?|pics?|pictures?|photos?|sets?|files?|folders?|dir|all|raw|split|part|batch"
_ANNOTATIONS = "ann|annos?|annotations?|masks?|labels?|segmentations?|trimaps?|gt|groundtruth|truth"
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(\.0+([eE]\+0+)?)?")
_WNID_WITH_BOXES = re.compile(rf"({WNID})(\s+(\1|\d+))*")
_NO_LABEL = re.compile(r"|NA|nan|NaN|NAN|null|NULL|<NA>|\?|(?i:#?n/a|unlabell?ed|no[ _-]?label)")


class SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]
    """The other words of the name, without fillers like "data": ("seg",) for `seg_train`."""


def words(name: str) -> list[str]:
    """Returns the words of a name like `seg_train`, `TrainImages` or `trainset2017`, in lower case, without digits."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(rf"({ANY_SPLIT})({_FILLER})(?![a-z])", r"\1 \2", spaced))


@lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    """Returns the split that the name mentions, or None if it mentions none or several."""
    parts = words(name)
    splits = [split for split, pattern in _SPLIT_WORDS.items() if _has_word(parts, pattern)]
    return SplitName(splits[0], _other_words(name)) if len(splits) == 1 else None


def is_container(name: str) -> bool:
    """True of generic names such as `JPEGImages` or `train_data`. Some, such as `photos`, may also be classes."""
    return bool(words(name)) and not _other_words(name)


def is_unlikely_class(name: str) -> bool:
    """True of names such as `images` or `skin_images_part_1`."""
    return _has_word(words(name), _IMAGES) and (is_container(name) or _has_word(words(name), "part|batch"))


def is_annotations(name: str) -> bool:
    """True of `masks`, `train_labels` and `SegmentationClass`, but not of `no_masks`."""
    allowed = f"{_ANNOTATIONS}|ground|class|object|fine"
    return _has_word(words(name), _ANNOTATIONS) and all(re.fullmatch(allowed, word) for word in _other_words(name))


def plain(cell: str) -> str:
    """Normalises a cell: a number loses its padding, a wnid loses Kaggle's bounding boxes, accents are composed."""
    if number := _WHOLE_NUMBER.fullmatch(cell):
        return str(int(number[1]))
    if boxes := _WNID_WITH_BOXES.fullmatch(cell):
        return boxes[1]
    return composed(cell)


def folded(label: str) -> str:
    """Returns a key that is equal for all the ways of typing one class. Single letters keep their case."""
    text = plain(" ".join(label.split()))
    return text if len(text) == 1 else unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def means_no_label(text: str) -> bool:
    return _NO_LABEL.fullmatch(text.strip()) is not None


def in_class_order(keys: Iterable[str]) -> list[str]:
    """Sorts numbers first and by value, so that folders named 0 to 999 keep their meaning."""
    return sorted(set(keys), key=lambda key: (0, int(key), key) if key.isdecimal() else (1, 0, key))


def _has_word(parts: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in parts)


def _other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if not re.fullmatch(f"{ANY_SPLIT}|{_FILLER}", word))
