"""The decoded pixels that `prepare --raw` stores beside each shard, for cards that outrun any decoder."""

import logging
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.pipelines.dataset.records import DamagedRecordError, RecordFile, Records
from alexnet_cupy.pipelines.dataset.split import Shard, Split

log = logging.getLogger(__name__)

KIND = "raw shard"
SPLITS = ("train", "val")
"""Those that `train` reads."""
IMAGES_PER_TASK = 16


def raw_path(shard: Path) -> Path:
    return shard.with_suffix(".raw.h5")


def write_raw(shard: Shard, size: int, chunks: Iterable[NDArray[np.uint8]]) -> None:
    """`chunks` holds the shard's images, in order."""
    with hdf5.create(raw_path(shard.path), KIND) as file:
        file.attrs["shard"] = hdf5.encode_text(shard.table.digest())
        pixels = file.create_dataset("pixels", (len(shard.table.labels), size, size, 3), np.uint8)
        checksums: list[int] = []
        for chunk in chunks:
            pixels[len(checksums) : len(checksums) + len(chunk)] = chunk
            checksums += [zlib.crc32(image) for image in chunk]
        hdf5.write_array(file, "crc32", np.array(checksums, np.uint32))


def open_raw(shard: Shard, size: int) -> RecordFile:
    path, count = raw_path(shard.path), len(shard.table.labels)
    try:
        with hdf5.read(path, KIND) as file:
            if hdf5.read_text(file, "shard") != shard.table.digest():
                raise ValueError(f"it was not made from {shard.path.name}")
            pixels = hdf5.dataset(file, "pixels", (count, size, size, 3), "u")
            position = pixels.id.get_offset()
            if count and (position is None or pixels.dtype != np.uint8):
                raise ValueError("pixels is not one contiguous run of bytes")
            checksums = np.asarray(hdf5.dataset(file, "crc32", (count,), "iu")[()], np.int64)
    except hdf5.DamagedFileError as error:
        raise _damage(path, " ".join(str(error.__cause__).split())[:200]) from error
    return RecordFile(path, (position or 0) + np.arange(count + 1) * size * size * 3, checksums)


def has_raw(splits: Sequence[Split]) -> bool:
    found = [raw_path(shard.path).exists() for split in splits for shard in split.shards]
    if any(found) and not all(found):
        log.warning(
            "Only %d of %d shards in %s have raw pixels, so the JPEGs will be decoded. `prepare --raw` adds the rest.",
            *(sum(found), len(found), splits[0].folder),
        )
    return all(found)


class RawPixels:
    def __init__(self, split: Split, threads: Executor) -> None:
        self._split, self._threads = split, threads
        self._records = Records([open_raw(shard, split.size) for shard in split.shards])

    def __call__(self, rows: NDArray[np.int64], images: NDArray[np.uint8]) -> None:
        """Gather those rows. NumPy lets other threads run while it copies."""
        try:
            records = self._records.fetch(rows, self._threads)
        except DamagedRecordError as error:
            shard, _ = self._split.locate(error.number)
            raise _damage(raw_path(shard.path), f"image {error.number} {error.symptom}") from error
        targets = images.reshape(len(rows), -1)

        def copy(first: int) -> None:
            for place in range(first, min(first + IMAGES_PER_TASK, len(rows))):
                targets[place] = np.frombuffer(records[place], np.uint8)

        list(self._threads.map(copy, range(0, len(rows), IMAGES_PER_TASK)))


def _damage(path: Path, symptom: str) -> AlexNetError:
    return hdf5.DamagedFileError(
        f"{path} is damaged: {symptom}. Delete it and run `alexnet-cupy prepare --raw --out {path.parent}`."
    )
