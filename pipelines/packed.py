"""Reading a prepared set."""

import io
import os
import struct
import weakref
import zlib
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy import hdf5
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines import shard
from alexnet_cupy.pipelines.index import read_index

# ImageNet's 157 training shards all stay open, within macOS's usual limit of 256 files.
MAX_OPEN_SHARDS = 192

_REMEDY = "Copy it again, or delete it and run the same `alexnet-cupy prepare` again."


def open_split(folder: str | os.PathLike[str], split: str) -> "Split":
    """One split ("train", "val" or "test") of the set that `alexnet-cupy prepare` wrote to `folder`."""
    return Split(Path(folder), split)


def split_names(folder: str | os.PathLike[str]) -> list[str]:
    return list(read_index(Path(folder)).shards)


def require_fit(model: ModelSpec, split: "Split") -> None:
    if (size := model.input.size) != split.size:
        raise AlexNetError(
            f"{model.name} takes {size}-pixel images, but {split.folder} holds {split.size}-pixel ones. "
            f"Run prepare with --size {size} and another --out, or choose another model."
        )
    if model.input.resize != "shorter-side":
        raise AlexNetError(
            f"{model.name} takes squashed photos, but {split.folder} holds central squares. "
            'Set resize = "shorter-side".'
        )


class Split:
    """Labelled square images. The public part is `len()`, `classes`, `names`, `labels` and `image`."""

    def __init__(self, folder: Path, split: str) -> None:
        index = read_index(folder)
        if split not in index.shards:
            raise AlexNetError(f"{folder} has no split '{split}'. Choose from: {', '.join(index.shards)}.")
        self.folder, self.classes, self.class_names = folder, index.classes, index.class_names
        self.mean, self.eigenvalues, self.eigenvectors = index.mean, index.eigenvalues, index.eigenvectors
        self.size = len(index.mean)
        self.fingerprint = index.fingerprint

        self._shards = [
            _open_shard(folder.absolute() / shard.file_name(split, number), digest, len(self.classes))
            for number, digest in enumerate(index.shards[split])
        ]
        self._firsts = [0, *accumulate(len(part.table.labels) for part in self._shards)]
        if len(self) == 0:
            raise AlexNetError(f"The split '{split}' of {folder} has no images. Prepare the set again.")
        self.labels: NDArray[np.int32] = np.concatenate([part.table.labels for part in self._shards], dtype=np.int32)
        self._reader = lru_cache(MAX_OPEN_SHARDS)(_Reader)
        # JPEG's frame header for a baseline, 8-bit, three-channel image of this size.
        self._frame_header = struct.pack(">HHBHHB", 0xFFC0, 17, 8, self.size, self.size, 3)

    def __len__(self) -> int:
        return self._firsts[-1]

    @cached_property
    def names(self) -> list[str]:
        """The images' file names in the source. Read on first use, since training never needs them."""
        return [name for part in self._shards for name in part.names()]

    def image(self, i: int) -> NDArray[np.uint8]:
        """Image `i` as (size, size, 3) RGB."""
        try:
            with Image.open(io.BytesIO(self.jpeg(i)), formats=["JPEG"]) as image:
                if image.size == (self.size, self.size) and image.mode == "RGB":
                    return np.array(image)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise self._damage(i, "does not decode") from error
        raise self._damage(i, "has the wrong shape")

    def jpeg(self, i: int) -> bytes:
        """Image `i` as stored, checked. Any number of threads may call this at once."""
        part, row = self._locate(i)
        start, end = part.table.offsets[row : row + 2].tolist()
        try:
            data = self._reader(part.path).read(part.position + start, end - start)
        except OSError as error:
            raise self._damage(i, f"cannot be read ({error.strerror})") from error
        if zlib.crc32(data) != part.table.crc32[row]:
            raise self._damage(i, "fails its checksum")
        if self._frame_header not in data:
            raise self._damage(i, f"is not a {self.size}x{self.size} baseline RGB JPEG")
        return data

    def _locate(self, i: int) -> tuple["_Shard", int]:
        if not -len(self) <= i < len(self):
            raise IndexError(f"There is no image {i} among {len(self)}.")
        i = int(i) % len(self)
        number = bisect_right(self._firsts, i) - 1
        return self._shards[number], i - self._firsts[number]

    def _damage(self, i: int, symptom: str) -> AlexNetError:
        part, row = self._locate(i)
        try:
            name = f" ({part.names()[row]})"
        except AlexNetError:
            name = ""
        return hdf5.DamagedFileError(f"{part.path} is damaged: image {i}{name} {symptom}. {_REMEDY}")


class _Shard(NamedTuple):
    path: Path
    table: shard.Table
    position: int

    def names(self) -> list[str]:
        with hdf5.read(self.path, shard.KIND) as file:
            return hdf5.read_texts(file, "names", len(self.table.labels))


def _open_shard(path: Path, digest: str, class_count: int) -> _Shard:
    if not path.exists():
        raise AlexNetError(f"{path} is missing. Copy it again, or run the same `alexnet-cupy prepare` again.")
    with hdf5.read(path, shard.KIND) as file:
        table = shard.read_table(file)
        position = shard.jpegs_position(file, table)
        if ((table.labels < 0) | (table.labels >= class_count)).any():
            raise ValueError("a label is not one of the classes")
    if table.digest() != digest:
        raise AlexNetError(f"{path} does not belong to this prepared set. {_REMEDY}")
    return _Shard(path, table, position)


class _Reader:
    """An open file that closes once the cache and every reading thread have let go of it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, position: int, count: int) -> bytes:
        # Unlike a memory map, this lets other threads run while the disk seeks.
        return os.pread(self.descriptor, count, position)
