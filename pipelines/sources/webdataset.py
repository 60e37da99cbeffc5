"""WebDataset: numbered tars in which each image has a `.cls` file of the same name."""

import re
import sys
from collections.abc import Iterator

from alexnet_cupy.pipelines.sources.sharded import NO_LABEL, make_source
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source, split_named_in
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints) -> Source | None:
    places = [f for f in root.folders if not f.is_archive and split_named_in(f.name)] or [root]
    shards = [
        (split_named_in(tar.name, "" if place is root else place.name) or "train", tar)
        for place in places
        for tar in place.folders
        if tar.is_archive and (re.search(r"\d$", tar.name) or split_named_in(tar.name))
    ]
    first = next((tar for split, tar in shards if split == "train"), None)
    if not (first and any(sample.key != NO_LABEL for sample in _samples(first))):
        return None
    splits: dict[str, list[Sample]] = {}
    for split, tar in shards:
        splits.setdefault(split, []).extend(_samples(tar))
        tar.forget()  # the listings of the .cls and .json files would triple the memory
    return make_source("WebDataset shards", splits, hints)


def _samples(folder: Folder) -> Iterator[Sample]:
    labels = {_key(file.name): file.text().strip() for file in folder.files if file.extension == "cls"}
    for image in folder.images():
        yield Sample(image, sys.intern(labels.get(_key(image.name)) or NO_LABEL))
    for inner in folder.folders:
        if not inner.is_archive:
            yield from _samples(inner)


def _key(name: str) -> str:
    return name.partition(".")[0]
