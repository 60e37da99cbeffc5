"""Runs of bytes, each with a checksum, that lie end to end in several files: JPEGs, or raw images."""

import ctypes
import errno
import mmap
import os
import resource
import weakref
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import cached_property, lru_cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# ImageNet's 157 training shards all stay open, within macOS's usual limit of 256 files.
MAX_OPEN_FILES = 192
READS_PER_TASK = 16
STRAY_PAGE_FAULTS = 64

# Unlike mmap's own method, this lets other threads run while it waits for the disk.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_POPULATE_READ = 22  # from Linux 5.14; other systems refuse it, and fetch each page when it is touched


class RecordFile(NamedTuple):
    path: Path
    offsets: NDArray[np.int64]
    """From the file's start. Record i ends where i + 1 begins."""
    crc32: NDArray[np.int64]


class DamagedRecordError(Exception):
    def __init__(self, number: int, symptom: str) -> None:
        self.number, self.symptom = number, symptom


class Records:
    """Any number of threads may read at once."""

    def __init__(self, files: Sequence[RecordFile], find_fault: Callable[[bytes], str | None] = lambda _: None) -> None:
        self._files, self._find_fault = files, find_fault
        self._file_numbers = np.repeat(np.arange(len(files), dtype=np.int32), [len(file.crc32) for file in files])
        self._starts = np.concatenate([file.offsets[:-1] for file in files])
        self._ends = np.concatenate([file.offsets[1:] for file in files])
        self._crc32 = np.concatenate([file.crc32 for file in files])
        self._is_checked = np.zeros(len(self._starts), np.bool_)
        # A map takes a second descriptor, and any slice of it holds that open.
        self._may_map = len(files) <= min(MAX_OPEN_FILES, os.sysconf("SC_OPEN_MAX") // 4)
        self._page_faults, self._outgrows_memory = inf, False
        self._open = lru_cache(MAX_OPEN_FILES)(lambda number: _OpenFile(files[number].path))

    def read(self, number: int) -> bytes:
        """Checked."""
        start, end = int(self._starts[number]), int(self._ends[number])
        try:
            opened = self._open(int(self._file_numbers[number]))  # held, or another thread might see it closed
            data = os.pread(opened.descriptor, end - start, start)
        except OSError as error:
            raise DamagedRecordError(number, f"cannot be read ({error.strerror})") from error
        if fault := "fails its checksum" if zlib.crc32(data) != self._crc32[number] else self._find_fault(data):
            raise DamagedRecordError(number, fault)
        return data

    def fetch(self, numbers: NDArray[np.int64], threads: Executor) -> list[bytes | memoryview]:
        """A record is read and checked on its first use. From then on it is a slice of a memory map.

        Several threads read, because a cold disk or NFS answers many requests as fast as one.
        """
        is_mapped = self._is_checked[numbers] & self._may_map
        try:
            slices = iter(self._slices(numbers[is_mapped]))
        except OSError:  # some file systems and limits allow no maps; if the file is at fault, reading will say so
            self._may_map = False
            return self.fetch(numbers, threads)
        rest = numbers[~is_mapped].tolist()
        tasks = [rest[first : first + READS_PER_TASK] for first in range(0, len(rest), READS_PER_TASK)]
        read = (data for task in threads.map(lambda task: [*map(self.read, task)], tasks) for data in task)
        records = [next(slices) if mapped else next(read) for mapped in is_mapped.tolist()]
        self._is_checked[numbers] = True
        return records

    def _slices(self, numbers: NDArray[np.int64]) -> list[memoryview]:
        """Once pages turn out to come from the disk, they are loaded here: all asked for, then all waited for.

        While the set stays in memory, that would only cost time.
        """
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        self._outgrows_memory |= faults - self._page_faults > STRAY_PAGE_FAULTS and len(numbers) > 0
        self._page_faults = faults

        places = (values[numbers].tolist() for values in (self._file_numbers, self._starts, self._ends))
        wanted, maps = list(zip(numbers.tolist(), *places, strict=True)), dict[int, _Map]()
        for number, file, _, _ in wanted:
            if file not in maps:
                maps[file] = self._map(file, number)
        if self._outgrows_memory:
            for _, file, start, end in wanted:
                maps[file].prefetch(start, end)
            for number, file, start, end in wanted:
                if not maps[file].load(start, end):
                    raise DamagedRecordError(number, f"cannot be read ({os.strerror(errno.EIO)})")
        return [maps[file].bytes[start:end] for _, file, start, end in wanted]

    def _map(self, file: int, number: int) -> "_Map":
        opened = self._open(file)
        if os.fstat(opened.descriptor).st_size < self._files[file].offsets[-1]:
            raise DamagedRecordError(number, "is in a file that has been cut short")
        return opened.map


class _OpenFile:
    """It closes once the cache and every reader have let go of it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    @cached_property
    def map(self) -> "_Map":
        return _Map(self.descriptor)


class _Map:
    def __init__(self, descriptor: int) -> None:
        self._pages = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        self._pages.madvise(mmap.MADV_RANDOM)  # or each fault would read far more than one record
        self.bytes, self._address = memoryview(self._pages), np.frombuffer(self._pages, np.uint8).ctypes.data

    def prefetch(self, start: int, end: int) -> None:
        first = start - start % mmap.PAGESIZE
        self._pages.madvise(mmap.MADV_WILLNEED, first, end - first)

    def load(self, start: int, end: int) -> bool:
        """False if the disk fails, where merely touching the pages would kill the process."""
        first = start - start % mmap.PAGESIZE
        return not (_madvise(self._address + first, end - first, _POPULATE_READ) and ctypes.get_errno() == errno.EFAULT)
