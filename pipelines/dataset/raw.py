"""Writes and reads the decoded pixels that `prepare --raw` stores beside each shard, for GPUs that outrun a decoder."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.console import ShowProgress, log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import atomic, hdf5
from alexnet_cupy.pipelines.dataset.images import read_ahead
from alexnet_cupy.pipelines.dataset.records import RecordFile, RecordReader, position_in_file
from alexnet_cupy.pipelines.dataset.split import Corners, Shard, Split, open_split, windows
from alexnet_cupy.text import in_units

KIND = "raw shard"
RAW_SPLITS = ("train", "val")  # the splits that `train` reads
CHUNK_BYTES = 32 << 20
IMAGES_PER_TASK = 16


def require_room(out: Path, images_by_shard: Mapping[Path, int], size: int, announce: Callable[[str], None]) -> int:
    """Refuses a disk that is too full. Returns the bytes that are still to be written."""
    image_bytes = size * size * 3
    needed = image_bytes * sum(images for path, images in images_by_shard.items() if not _raw_path(path).exists())
    free = atomic.require_room(out / "*.raw.h5", needed, "Make room, or leave out --raw.")
    announce(f"The raw pixels take {in_units(sum(images_by_shard.values()) * image_bytes)}; {in_units(free)} are free.")
    return needed


def write_raw(
    out: Path, workers: int, show_progress: ShowProgress, announce: Callable[[str], None] = lambda line: None
) -> None:
    """Writes the raw pixels of each shard that has none. The caller holds the folder's lock."""
    splits = [open_split(out, name) for name in RAW_SPLITS]
    size, total = splits[0].size, sum(map(len, splits))
    require_room(out, {shard.path: len(shard) for split in splits for shard in split.shards}, size, announce)
    done, chunk_size = 0, max(CHUNK_BYTES // (size * size * 3), 1)
    for split in splits:
        for shard, end in zip(split.shards, accumulate(map(len, split.shards)), strict=True):
            if _raw_path(shard.path).exists():
                _open_raw(shard, size)  # a file that is not ours is refused, never replaced
                done += len(shard)
                continue
            rows = (range(first, min(first + chunk_size, end)) for first in range(end - len(shard), end, chunk_size))
            with (
                ThreadPoolExecutor(workers) as threads,
                closing(read_ahead(np.stack(list(threads.map(split.image, some))) for some in rows)) as chunks,
                hdf5.create(_raw_path(shard.path), KIND) as file,
            ):
                file.attrs["shard"] = hdf5.encode_text(shard.digest())
                pixels = file.create_dataset("pixels", (len(shard), size, size, 3), np.uint8)
                checksums: list[int] = []
                for chunk in chunks:
                    done += len(chunk)
                    show_progress(done, total, "raw pixels")
                    pixels[len(checksums) : len(checksums) + len(chunk)] = chunk
                    checksums += [zlib.crc32(image) for image in chunk]
                hdf5.write_array(file, "crc32", np.array(checksums, np.uint32))


def has_raw(splits: Sequence[Split]) -> bool:
    found = [_raw_path(shard.path).exists() for split in splits for shard in split.shards]
    if any(found) and not all(found):
        log.warning(
            f"Only {sum(found)} of {len(found)} shards in {splits[0].folder} have raw pixels, so the JPEGs will be "
            "decoded. `prepare --raw` adds the rest."
        )
    return all(found)


class RawPixels:
    """Copies the given rows of a split into an array of images, as `decoder` does, but without decoding."""

    def __init__(self, split: Split, threads: Executor) -> None:
        self._reader, self._threads = RecordReader([_open_raw(shard, split.size) for shard in split.shards]), threads
        self._shape = (split.size, split.size, 3)

    def __call__(self, rows: NDArray[np.int64], images: NDArray[np.uint8], corners: Corners = None) -> None:
        records, parts = self._reader.fetch(rows, self._threads)(), windows(images, corners)

        def copy(first: int) -> None:  # NumPy lets other threads run while it copies
            for i in range(first, min(first + IMAGES_PER_TASK, len(rows))):
                images[i] = np.ndarray(self._shape, np.uint8, records[i])[parts[i]]

        list(self._threads.map(copy, range(0, len(rows), IMAGES_PER_TASK)))


class _RawShard(RecordFile):
    def damage(self, number: int, row: int, symptom: str) -> AlexNetError:
        return _damage(self.path, f"image {number} {symptom}")


def _open_raw(shard: Shard, size: int) -> _RawShard:
    path = _raw_path(shard.path)
    try:
        with hdf5.read(path, KIND) as file:
            if hdf5.read_text(file, "shard") != shard.digest():
                raise ValueError(f"it was not made from {shard.path.name}")
            position = position_in_file(file, "pixels", (len(shard), size, size, 3))
            checksums = np.asarray(hdf5.dataset(file, "crc32", (len(shard),), "iu")[()], np.int64)
    except hdf5.DamagedFileError as error:
        raise _damage(path, " ".join(str(error.__cause__).split())[:200]) from error
    return _RawShard(path, position + np.arange(len(shard) + 1) * size * size * 3, checksums)


def _raw_path(shard: Path) -> Path:
    return shard.with_suffix(".raw.h5")


def _damage(path: Path, symptom: str) -> AlexNetError:
    return hdf5.DamagedFileError(
        f"{path} is damaged: {symptom}. Delete it and run `alexnet-cupy prepare --raw --out {path.parent}`."
    )
