"""What a name says of a folder, a file or a label. A class may have any name, so a name alone settles little."""

import re
import unicodedata
from collections.abc import Iterable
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
_ANY_SPLIT = "|".join(_SPLIT_WORDS.values())
_IMAGES = "images?|imgs?|data|datasets?"
_FILLER = f"{_IMAGES}|jpe?gs?|pngs?|pics?|pictures?|photos?|sets?|files?|folders?|dir|all|raw|split|part|batch"
_ANNOTATIONS = "ann|annos?|annotations?|masks?|labels?|segmentations?|trimaps?|gt|groundtruth|truth"
_NO_LABEL = re.compile(r"|NA|nan|NaN|NAN|null|NULL|<NA>|\?|(?i:#?n/a|unlabell?ed|no[ _-]?label)")


class SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]
    """Its other words, without those like "data": ("seg",) for `seg_train`, but also ("bullet",)."""


def words(name: str) -> list[str]:
    """Of `seg_train`, `TrainImages` or `trainset2017`, in small letters and without numbers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(rf"({_ANY_SPLIT})({_FILLER})(?![a-z])", r"\1 \2", spaced))


def split_name(name: str) -> SplitName | None:
    """None unless it speaks of exactly one split."""
    own = words(name)
    splits = [split for split, pattern in _SPLIT_WORDS.items() if _has(own, pattern)]
    rest = tuple(word for word in own if not _has([word], f"{_ANY_SPLIT}|{_FILLER}"))
    return SplitName(splits[0], rest) if len(splits) == 1 else None


def is_container(name: str) -> bool:
    """Such as `JPEGImages` or `train_data`. Some of these, such as `photos` and `raw`, are classes too."""
    own = words(name)
    return bool(own) and all(_has([word], f"{_ANY_SPLIT}|{_FILLER}") for word in own)


def is_unlikely_class(name: str) -> bool:
    own = words(name)
    return _has(own, _IMAGES) and (is_container(name) or _has(own, "part|batch"))


def is_annotations(name: str) -> bool:
    """Such as `masks`, `train_labels` or `SegmentationClass`, but not `no_masks`."""
    own, allowed = words(name), f"{_ANNOTATIONS}|{_ANY_SPLIT}|{_FILLER}|ground|class|object|fine"
    return _has(own, _ANNOTATIONS) and all(_has([word], allowed) for word in own)


def plain(cell: str) -> str:
    """One spelling: a number without padding, a wnid without Kaggle's boxes, accents composed."""
    if number := re.fullmatch(r"(-?\d{1,18})(\.0+([eE]\+0+)?)?", cell):
        return str(int(number[1]))
    if boxes := re.fullmatch(rf"({WNID})(\s+(\1|\d+))*", cell):
        return boxes[1]
    return composed(cell)


def folded(label: str) -> str:
    """The same for all the ways in which people type one class. Single letters keep their case."""
    text = plain(" ".join(label.split()))
    return text if len(text) == 1 else unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def means_no_label(text: str) -> bool:
    return _NO_LABEL.fullmatch(text.strip()) is not None


def in_class_order(keys: Iterable[str]) -> list[str]:
    """Sorted, numbers first and as numbers, so that folders named 0 to 999 keep their meaning."""
    return sorted(set(keys), key=lambda key: (0, int(key), key) if key.isdecimal() else (1, 0, key))


def _has(own: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in own)
