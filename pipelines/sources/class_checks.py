"""What must hold of a source's classes, whichever layout they came from."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources.source import Sample, Source

_MISSING_VALUES = ("nan", "NaN", "NA", "N/A", "#N/A", "NULL", "-1")


def merge_spellings(source: Source) -> None:
    """A class keeps the spelling that it has in training, which weights may know it by. Of two, the composed one."""
    own = {composed(key): key for key in sorted(source.classes, key=lambda key: key == composed(key))}
    for samples in source.splits.values():
        spellings = {key: own.get(composed(key), key) for key in {sample.key for sample in samples}}
        samples[:] = (s if spellings[s.key] == s.key else Sample(s.file, spellings[s.key]) for s in samples)
    del source.classes


def require_known_classes(source: Source) -> None:
    known = set(source.classes)
    for split, samples in source.splits.items():
        if not samples:
            raise AlexNetError(f"The source's {split} split has no images. Fill it or remove it.")
        if strangers := [sample for sample in samples if sample.key not in known]:
            file, key = strangers[0]
            raise AlexNetError(
                f"{len(strangers):,} {split} image(s) are in classes that training lacks, such as {file} in "
                f"'{key[:50]}'. Add those classes to training, correct the labels or remove the images."
            )


def doubts(source: Source) -> Iterator[str]:
    if len(source.classes) == 1:
        yield f"There is a single class, '{source.classes[0]}'. `train` needs two or more."
    alike = defaultdict(list)
    for key in source.classes:
        alike[unicodedata.normalize("NFKC", key).casefold().strip(" .")].append(key)
    if pair := next((keys for keys in alike.values() if len(keys) > 1 and len(keys[0]) > 1), None):
        yield f"'{pair[0]}' and '{pair[1]}' are taken for two classes. If they are one, spell them alike."
    known = set(source.classes) if source.tables else set()
    joined = (key for key in source.classes if len(parts := re.split(r"[|;, ]+", key)) > 1 and known >= set(parts))
    if several := next(joined, None):
        yield f"'{several}' is taken for one class, though it looks like several labels."
    if source.tables and (missing := next((key for key in _MISSING_VALUES if key in source.classes), None)):
        yield f"'{missing}' is taken for a class. If it marks images that have no label, remove those."
