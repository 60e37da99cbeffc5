"""Hugging Face's parquet and WebDataset's tars. The split is in a shard's name, and the labels are numbers."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from alexnet_cupy.errors import AlexNetError, one_line
from alexnet_cupy.extras import needing
from alexnet_cupy.pipelines.sources.files import Content, File, Store
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, WNID
from alexnet_cupy.pipelines.sources.table import ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder

_LABEL_COLUMNS = ("label", "labels", "fine_label")
_Labelled = tuple[File, str]
_NO_LABEL = "-1"


def read_parquet(root: Folder, nearby: Nearby) -> ImageTable | None:
    inner = [f for f in root.folders if not f.is_archive and (f.name == "data" or _split_in(f.name))]
    files = [
        (_split_in(file.name, "" if place is root else place.name) or "train", file)
        for place in (root, *inner)
        for file in place.files_named(r"(?!metadata\.).*\.parquet")
    ]
    if not files or any(folder.folders for folder in inner):  # beside class folders, they are metadata
        return None
    splits: dict[str, list[_Labelled]] = {}
    names: list[str] = []
    for split, file in files:
        shard = _Shard(file)
        if names and shard.class_names not in ([], names):
            raise AlexNetError(f"{file} numbers its classes unlike the other shards. Keep one data set's only.")
        names = names or shard.class_names
        splits.setdefault(split, []).extend(shard.samples())
    return _table("Hugging Face parquet shards", splits, nearby, names)


def read_webdataset(root: Folder, nearby: Nearby) -> ImageTable | None:
    """Numbered tars in which each image has a `.cls` file of the same name."""
    shards = [
        (_split_in(tar.name, "" if place is root else place.name) or "train", tar)
        for place in [f for f in root.folders if not f.is_archive and _split_in(f.name)] or [root]
        for tar in place.folders
        if tar.is_archive and (re.search(r"\d$", tar.name) or _split_in(tar.name))
    ]
    first = next((tar for split, tar in shards if split == "train"), None)
    if not (first and any(label != _NO_LABEL for _, label in _in_tar(first))):
        return None
    splits: dict[str, list[_Labelled]] = {}
    for split, tar in shards:
        splits.setdefault(split, []).extend(_in_tar(tar))
        tar.forget()  # the listings of the .cls and .json files would triple the memory
    return _table("WebDataset shards", splits, nearby, [])


def _in_tar(tar: Folder) -> Iterator[_Labelled]:
    for folder in tar.walk():
        labels = {file.name.partition(".")[0]: file.text().strip() for file in folder.files if file.extension == "cls"}
        yield from ((image, labels.get(image.name.partition(".")[0]) or _NO_LABEL) for image in folder.images)


def _split_in(*names: str) -> str | None:
    """The split that the first of these names mentions, as in `imagenet1k-validation-07`."""
    words = (word for name in names for word in reversed(re.split("[^a-z]+", name.lower())))
    return next((split for word in words for split, own in SPLIT_NAMES.items() if re.fullmatch(own, word)), None)


def _table(layout: str, splits: dict[str, list[_Labelled]], nearby: Nearby, names: list[str]) -> ImageTable:
    """The classes are keyed by wnid where the source shows it beyond doubt. `names` are theirs by number, if any."""
    if not splits.get("train"):
        raise AlexNetError(f"The {layout} have no training images. Add the shards with 'train' in their name.")
    pairs = {(label, match[0] if (match := re.search(WNID, file.name)) else "") for file, label in splits["train"]}
    if not len(pairs) == len(wnids := dict(pairs)) == len(set(wnids.values()) - {""}):
        listed = names if names and all(re.fullmatch(WNID, name) for name in names) else nearby.class_list()
        by_number = {str(number): wnid for number, wnid in enumerate(listed)}
        wnids = by_number if by_number.keys() == wnids.keys() else {}
    table = ImageTable(layout)
    table.readable_names = {wnids.get(str(number), str(number)): name for number, name in enumerate(names)}
    for split, samples in splits.items():
        for file, label in samples:
            if label == _NO_LABEL and split != "test":
                raise AlexNetError(f"{file} has no label. Label it, or remove that shard.")
            table.rows.append(Row(file, split, None if label == _NO_LABEL else sys.intern(wnids.get(label, label))))
    return table


class _Shard(Store):
    sequential = True

    def __init__(self, file: File) -> None:
        super().__init__(str(file))
        self.modified = file.modified
        with _opened(self.path) as table:
            schema = table.schema_arrow
            images = [column.path for column in table.schema if column.path.endswith(".bytes")]
            labels = [name for name in _LABEL_COLUMNS if name in schema.names]
            if not (images and labels):
                raise AlexNetError(f"{file} needs an image and a label column, but has {', '.join(schema.names)}.")
            self.image_column, self.label_column = images[0].removesuffix(".bytes"), labels[0]
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            names = info.get("features", {}).get(self.label_column, {}).get("names", [])
            self.class_names = [str(name) for name in names]

    def samples(self) -> Iterator[_Labelled]:
        with _opened(self.path) as table:
            rows = table.read([self.label_column, f"{self.image_column}.path"]).to_pylist()
        for position, row in enumerate(rows):
            path, label = (row.get(self.image_column) or {}).get("path"), row[self.label_column]
            name = str(path).rpartition("/")[2] if path else f"row-{position}"
            file = File(self, self.path, name, 0, self.modified, position)
            yield file, _NO_LABEL if label is None else str(label)

    def fetch(self, file: File) -> Content:
        cursor = _cursor(self)
        if file.position < cursor.position:
            cursor.images, cursor.position = self.images(), 0
        skipped, cursor.position = file.position - cursor.position, file.position + 1
        return next(islice(cursor.images, skipped, None), b"")

    def images(self) -> Iterator[bytes]:
        with _opened(self.path) as table:
            for batch in table.iter_batches(32, columns=[f"{self.image_column}.bytes"], use_threads=False):
                yield from ((image or {}).get("bytes") or b"" for image in batch.column(0).to_pylist())


@lru_cache(maxsize=1)  # shards are read one after another, so only the latest stays open
def _cursor(shard: _Shard) -> SimpleNamespace:
    return SimpleNamespace(images=shard.images(), position=0)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    with needing("parquet", f"Reading {path}"):
        from pyarrow import ArrowException, parquet
    try:
        with Path(path).open("rb") as stream:
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (ArrowException, OSError, ValueError, AttributeError) as error:
        raise AlexNetError(f"{path} is truncated or damaged ({one_line(error)}). Download it again.") from error
