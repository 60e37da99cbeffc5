"""What parquet and WebDataset sources share: the split is in a shard's name, and the labels are numbers."""

import re
from collections.abc import Sequence

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.nearby import WNID
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source

NO_LABEL = "-1"


def make_source(layout: str, splits: dict[str, list[Sample]], hints: Hints, names: Sequence[str] = ()) -> Source:
    """`names`, if the shards carry any, are the classes' names by number."""
    source = Source(layout, splits)
    if not splits.get("train"):
        raise AlexNetError(f"The {layout} have no training images. Add the shards with 'train' in their name.")
    if "test" in splits and all(sample.key == NO_LABEL for sample in splits["test"]):
        del splits["test"]
        source.remarks.append("Left out the test shards, which have no labels.")
    if "test" in splits and "val" not in splits:
        splits["val"] = splits.pop("test")
    if not hints.wants_val:
        splits.pop("val", None)

    wnids = _wnids(splits["train"], names, hints)
    for samples in splits.values():
        for i, (file, key) in enumerate(samples):
            if key == NO_LABEL:
                raise AlexNetError(f"{file} has no label. Label it, or remove that shard.")
            samples[i] = Sample(file, wnids.get(key, key))
    source.readable_names = {wnids.get(str(i), str(i)): name for i, name in enumerate(names)}
    return source


def _wnids(train: list[Sample], names: Sequence[str], hints: Hints) -> dict[str, str]:
    """The wnid for each label, where the source shows it beyond doubt. Otherwise numbers stay the keys."""
    labels = {sample.key for sample in train}
    pairs = {(key, match[0] if (match := re.search(WNID, file.name)) else "") for file, key in train}
    in_file_names = dict(pairs)
    if len(pairs) == len(labels) == len(set(in_file_names.values()) - {""}):
        return in_file_names
    listed = names if names and all(re.fullmatch(WNID, n) for n in names) else hints.nearby.class_list()
    by_number = {str(i): wnid for i, wnid in enumerate(listed)}
    return by_number if by_number.keys() == labels else {}
