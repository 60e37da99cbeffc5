"""Reading a prepared set."""

import io
import os
import struct
from bisect import bisect_right
from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.images import Digests
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset import shard
from alexnet_cupy.pipelines.dataset.manifest import read_manifest
from alexnet_cupy.pipelines.dataset.records import DamagedRecordError, RecordFile, Records
from alexnet_cupy.text import short_names

_REMEDY = "Copy it again, or delete it and run the same `alexnet-cupy prepare` again."
BENCHMARK_OVERLAP = 0.02
"""A public benchmark may have up to this share of its validation or test images in training too."""


class Squares(Protocol):
    folder: Path
    size: int

    @property
    def resize(self) -> str: ...


def open_split(folder: str | os.PathLike[str], split: str) -> "Split":
    """One split ("train", "val" or "test") of the set that `alexnet-cupy prepare` wrote to `folder`."""
    return Split(Path(folder), split)


def split_names(folder: str | os.PathLike[str]) -> list[str]:
    return list(read_manifest(Path(folder)).shards)


def require_classes(split: "Split") -> None:
    if len(split.classes) < 2:
        raise AlexNetError(
            f"--data has a single class, '{split.classes[0]}', so there is nothing to learn. "
            "It needs two or more: a folder for each, or a table of labels."
        )


def require_fit(model: ModelSpec, split: Squares) -> None:
    if (size := model.input.size) != split.size:
        raise AlexNetError(
            f"{model.name} takes {size}-pixel images, but {split.folder} holds {split.size}-pixel ones. "
            f"Run prepare with --size {size} and another --out, or choose another model."
        )
    if model.input.resize != split.resize:
        raise AlexNetError(
            f'{model.name} takes squashed photos, but --data gives central squares. Set resize = "shorter-side".'
        )


class Split:
    """Labelled square images. The public part is `len()`, `classes`, `names`, `labels` and `image`."""

    resize = "shorter-side"

    def __init__(self, folder: Path, split: str) -> None:
        manifest = read_manifest(folder)
        if split not in manifest.shards:
            raise AlexNetError(f"{folder} has no split '{split}'. Choose from: {', '.join(manifest.shards)}.")
        self.folder, self.classes, self.class_names = folder, manifest.classes, manifest.class_names
        self.mean, self.eigenvalues, self.eigenvectors = manifest.mean, manifest.eigenvalues, manifest.eigenvectors
        self.name, self.size = split, len(manifest.mean)
        self.fingerprint, self.sample_ranges = manifest.fingerprint, manifest.sample_ranges

        self.shards = [
            _open_shard(folder.absolute() / shard.file_name(split, number), digest, len(self.classes))
            for number, digest in enumerate(manifest.shards[split])
        ]
        self._firsts = [0, *accumulate(len(part.table.labels) for part in self.shards)]
        if len(self) == 0:
            raise AlexNetError(f"The split '{split}' of {folder} has no images. Prepare the set again.")
        self.labels: NDArray[np.int32] = np.concatenate([part.table.labels for part in self.shards], dtype=np.int32)
        files = [RecordFile(part.path, part.position + part.table.offsets, part.table.crc32) for part in self.shards]
        self._jpegs = Records(files, partial(_find_wrong_frame, self.size, manifest.is_lossless))

    def __len__(self) -> int:
        return self._firsts[-1]

    @cached_property
    def names(self) -> list[str]:
        """The images' file names in the source. Read on first use, since training never needs them."""
        return [name for part in self.shards for name in part.names()]

    @cached_property
    def short_names(self) -> list[str]:
        return short_names(self.classes, self.class_names)

    @cached_property
    def paths(self) -> list[str]:
        """Within the source. Of a set that does not store them, the names."""
        return [path for part in self.shards for path in part.names("paths")]

    @cached_property
    def digests(self) -> Digests:
        """Of the source's photos; 0 where one is not known.

        `prepare` leaves a published set's few copies in both splits. They get 0 here, so that its validation images
        are scored whole, as others score them.
        """
        digests = self.column("digests")
        if self.name != "train" and digests.any():
            with suppress(AlexNetError):  # a machine that only scores may lack the training shards
                shared = np.isin(digests, Split(self.folder, "train").digests)
                digests[shared & (shared.mean() <= BENCHMARK_OVERLAP)] = 0
        return digests

    def column(self, name: str) -> NDArray[np.uint64]:
        return np.concatenate([part.column(name) for part in self.shards])

    def image(self, i: int) -> NDArray[np.uint8]:
        """Image `i` as (size, size, 3) RGB."""
        try:
            with Image.open(io.BytesIO(self.jpeg(i)), formats=["JPEG", "PNG"]) as image:
                if image.size == (self.size, self.size) and image.mode == "RGB":
                    return np.array(image)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise self._damage(i, "does not decode") from error
        raise self._damage(i, "has the wrong shape")

    def jpeg(self, i: int) -> bytes:
        """Image `i` as stored, checked. Any number of threads may call this at once."""
        self.locate(i)
        try:
            return self._jpegs.read(i)
        except DamagedRecordError as error:
            raise self._damage(i, error.symptom) from error

    def jpegs(self, rows: NDArray[np.int64], threads: Executor) -> list[bytes | memoryview]:
        """For training, which comes back to each image many times: it is checked only on the first."""
        try:
            return self._jpegs.fetch(rows, threads)
        except DamagedRecordError as error:
            raise self._damage(error.number, error.symptom) from error

    def rows_of(self, shard_number: int) -> range:
        return range(*self._firsts[shard_number : shard_number + 2])

    def locate(self, i: int) -> tuple["Shard", int]:
        if not -len(self) <= i < len(self):
            raise IndexError(f"There is no image {i} among {len(self)}.")
        i = int(i) % len(self)
        number = bisect_right(self._firsts, i) - 1
        return self.shards[number], i - self._firsts[number]

    def _damage(self, i: int, symptom: str) -> AlexNetError:
        part, row = self.locate(i)
        try:
            name = f" ({part.names()[row]})"
        except AlexNetError:
            name = ""
        return hdf5.DamagedFileError(f"{part.path} is damaged: image {i}{name} {symptom}. {_REMEDY}")


class Shard(NamedTuple):
    path: Path
    table: shard.Table
    position: int

    def names(self, kind: str = "names") -> list[str]:
        with hdf5.read(self.path, shard.KIND) as file:
            return hdf5.read_texts(file, kind if kind in file else "names", len(self.table.labels))

    def column(self, name: str) -> NDArray[np.uint64]:
        with hdf5.read(self.path, shard.KIND) as file:
            return shard.read_column(file, name)


def _open_shard(path: Path, digest: str, class_count: int) -> Shard:
    if not path.exists():
        raise AlexNetError(f"{path} is missing. Copy it again, or run the same `alexnet-cupy prepare` again.")
    with hdf5.read(path, shard.KIND) as file:
        table = shard.read_table(file)
        position = shard.jpegs_position(file, table)
        if ((table.labels < 0) | (table.labels >= class_count)).any():
            raise ValueError("a label is not one of the classes")
    if table.digest() != digest:
        raise AlexNetError(f"{path} does not belong to this prepared set. {_REMEDY}")
    return Shard(path, table, position)


def _find_wrong_frame(size: int, is_lossless: bool, data: bytes) -> str | None:
    """By the header of an 8-bit, three-channel image of this size."""
    if is_lossless:
        header = struct.pack(">4sIIBB", b"IHDR", size, size, 8, 2)
        return None if data[12:26] == header else f"is not a {size}x{size} RGB PNG"
    header = struct.pack(">HHBHHB", 0xFFC0, 17, 8, size, size, 3)
    return None if header in data else f"is not a {size}x{size} baseline RGB JPEG"
