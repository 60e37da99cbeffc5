"""Reads the images of shards without going through HDF5. A record is one image's bytes: a JPEG, or raw pixels."""

import errno
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from math import inf
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy import system
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5

Records = Sequence[bytes | memoryview]

# ImageNet's 157 training shards all stay open, within macOS's usual limit of 256 files.
MAX_OPEN_FILES = 192
READS_PER_TASK = 16
STRAY_PAGE_FAULTS = 64


@dataclass
class RecordFile:
    """A file in which record i is the bytes from `offsets[i]` to `offsets[i + 1]`."""

    path: Path
    offsets: NDArray[np.int64]
    crc32: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.crc32)

    def damage(self, number: int, row: int, symptom: str) -> AlexNetError:
        """Returns the error for a bad record, which is `number` in its split and `row` in this file."""
        raise NotImplementedError


def position_in_file(file: h5py.File, name: str, shape: tuple[int, ...]) -> int:
    """Returns the offset at which the bytes of a dataset start."""
    dataset = hdf5.dataset(file, name, shape, "u")
    position: int | None = dataset.id.get_offset()
    if dataset.size and (position is None or dataset.dtype != np.uint8):
        raise ValueError(f"{name} is not one contiguous run of bytes")
    return position or 0


class RecordReader:
    """Reads the records of several files, numbered across the files. Any number of threads may read at once."""

    def __init__(self, files: Sequence[RecordFile], find_fault: Callable[[bytes], str | None] = lambda _: None) -> None:
        self._files, self._find_fault = files, find_fault
        self._file_numbers = np.repeat(np.arange(len(files), dtype=np.int32), [len(file) for file in files])
        self._starts = np.concatenate([file.offsets[:-1] for file in files])
        self._ends = np.concatenate([file.offsets[1:] for file in files])
        self._sizes = [int(file.offsets[-1]) for file in files]
        self._crc32 = np.concatenate([file.crc32 for file in files])
        self._is_checked = np.zeros(len(self._starts), np.bool_)
        # A map takes a second descriptor, and any slice of it holds that open.
        self._may_map = len(files) <= min(MAX_OPEN_FILES, system.max_open_files() // 4)
        self._page_faults, self._outgrows_memory = inf, False
        self._open = lru_cache(MAX_OPEN_FILES)(lambda number: system.SharedFile(files[number].path))

    def read(self, number: int) -> bytes:
        """Returns a record, after checking it."""
        start, end = int(self._starts[number]), int(self._ends[number])
        try:
            data = self._open(int(self._file_numbers[number])).read(start, end)
        except OSError as error:
            raise self.damage(number, f"cannot be read ({error.strerror})") from error
        if zlib.crc32(data) != self._crc32[number]:
            raise self.damage(number, "fails its checksum")
        if fault := self._find_fault(data):
            raise self.damage(number, fault)
        return data

    def fetch(self, numbers: NDArray[np.int64], threads: Executor) -> Callable[[], Records]:
        """Starts reading many records, and returns a function that waits for them.

        Each is read and checked on first use, and is a slice of a memory map after that. Several threads read,
        because a cold disk or NFS answers many requests as fast as one.
        """
        is_mapped = self._is_checked[numbers] & self._may_map
        try:
            mapped = self._slices(numbers[is_mapped])
        except OSError:  # some file systems and limits allow no maps; if the file is at fault, reading will say so
            self._may_map = False
            return self.fetch(numbers, threads)
        if not (rest := numbers[~is_mapped].tolist()):
            return mapped
        tasks = [rest[first : first + READS_PER_TASK] for first in range(0, len(rest), READS_PER_TASK)]
        read = chain.from_iterable(threads.map(lambda task: [*map(self.read, task)], tasks))

        @cache
        def wait() -> Records:
            sources = read, iter(mapped())
            records: Records = [next(sources[source]) for source in is_mapped.tolist()]
            self._is_checked[numbers] = True
            return records

        return wait

    def damage(self, number: int, symptom: str) -> AlexNetError:
        file = self._file_numbers[number]
        row = number % len(self._starts) - int(self._file_numbers.searchsorted(file))
        return self._files[int(file)].damage(number, row, symptom)

    def _slices(self, numbers: NDArray[np.int64]) -> Callable[[], Records]:
        """Like `fetch`, from the memory maps. If the set outgrows memory, the pages are prefetched all at once.

        While the set stays in memory, prefetching would only cost time.
        """
        faults = system.count_page_faults()
        self._outgrows_memory |= faults - self._page_faults > STRAY_PAGE_FAULTS and len(numbers) > 0
        self._page_faults = faults

        files, starts, ends = (column[numbers].tolist() for column in (self._file_numbers, self._starts, self._ends))
        maps = {}
        for file in set(files):
            opened = self._open(file)
            if opened.size() < self._sizes[file]:
                raise self.damage(numbers[files.index(file)], "is in a file that has been cut short")
            maps[file] = opened.map
        prefetched = list(zip(numbers, files, starts, ends, strict=True)) if self._outgrows_memory else []
        for _, file, start, end in prefetched:
            maps[file].prefetch(start, end)

        def wait() -> Records:
            for number, file, start, end in prefetched:
                if not maps[file].load(start, end):
                    raise self.damage(number, f"cannot be read ({os.strerror(errno.EIO)})")
            return [maps[file].bytes[start:end] for file, start, end in zip(files, starts, ends, strict=True)]

        return wait
