"""Hugging Face's parquet shards: a column of encoded images and a column of labels."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import needing
from alexnet_cupy.pipelines.sources.files import Content, File, Store
from alexnet_cupy.pipelines.sources.sharded import NO_LABEL, make_source
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source, split_named_in
from alexnet_cupy.pipelines.sources.tree import Folder

_LABEL_COLUMNS = ("label", "labels", "fine_label")


def read(root: Folder, hints: Hints) -> Source | None:
    inner = [f for f in root.folders if not f.is_archive and (f.name == "data" or split_named_in(f.name))]
    files = [
        (split_named_in(file.name, "" if place is root else place.name) or "train", file)
        for place in (root, *inner)
        for file in place.files_named(r"(?!metadata\.).*\.parquet")
    ]
    if not files or any(folder.folders for folder in inner):  # beside class folders, they are metadata
        return None
    splits: dict[str, list[Sample]] = {}
    names: list[str] = []
    for split, file in files:
        shard = _Shard(file)
        if names and shard.class_names not in ([], names):
            raise AlexNetError(f"{file} numbers its classes unlike the other shards. Keep one data set's only.")
        names = names or shard.class_names
        splits.setdefault(split, []).extend(shard.samples())
    return make_source("Hugging Face parquet shards", splits, hints, names)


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
                raise AlexNetError(
                    f"{file} has the columns {', '.join(schema.names)}. It needs an image and a label column."
                )
            self.image_column, self.label_column = images[0].removesuffix(".bytes"), labels[0]
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            names = info.get("features", {}).get(self.label_column, {}).get("names", [])
            self.class_names = [str(name) for name in names]

    def samples(self) -> Iterator[Sample]:
        with _opened(self.path) as table:
            rows = table.read([self.label_column, f"{self.image_column}.path"]).to_pylist()
        for position, row in enumerate(rows):
            path, label = (row.get(self.image_column) or {}).get("path"), row[self.label_column]
            name = str(path).rpartition("/")[2] if path else f"row-{position}"
            file = File(self, self.path, name, 0, self.modified, position)
            yield Sample(file, NO_LABEL if label is None else sys.intern(str(label)))

    def fetch(self, file: File) -> Content:
        return _cursor(self).image_at(file.position)

    def images(self) -> Iterator[bytes]:
        with _opened(self.path) as table:
            for batch in table.iter_batches(32, columns=[f"{self.image_column}.bytes"], use_threads=False):
                yield from ((image or {}).get("bytes") or b"" for image in batch.column(0).to_pylist())


class _Cursor:
    def __init__(self, shard: _Shard) -> None:
        self.shard, self.images, self.position = shard, shard.images(), 0

    def image_at(self, position: int) -> bytes:
        if position < self.position:
            self.images, self.position = self.shard.images(), 0
        image = next(islice(self.images, position - self.position, None), b"")
        self.position = position + 1
        return image


# Shards are read one after another, so only the latest stays open.
_cursor = lru_cache(maxsize=1)(_Cursor)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    with needing("parquet", f"Reading {path}"):
        from pyarrow import ArrowException, parquet
    try:
        with Path(path).open("rb") as stream:
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (ArrowException, OSError, ValueError, AttributeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise AlexNetError(f"{path} is truncated or damaged ({reason}). Download it again.") from error
