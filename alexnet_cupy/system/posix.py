"""Linux and macOS."""

import sys

assert sys.platform != "win32"  # or mypy would check the rest against Windows

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import shlex
import signal
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

# Files

OPEN_FILES_ARE_FIXED = False
"""Whether a file that is open can be neither replaced, renamed nor deleted."""
CACHE_VARIABLE = "XDG_CACHE_HOME"


def mark_in_use(stream: BinaryIO) -> None:
    """Keeps the file from `remove_unless_in_use` until the stream is closed, or its process dies."""
    with suppress(OSError):  # on a file system without locks, no file is taken for unused
        fcntl.flock(stream, fcntl.LOCK_SH)  # shared, or h5py could not open it meanwhile


def remove_unless_in_use(path: Path) -> None:
    """Raises OSError if it is in use."""
    with path.open("r+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def sync_folder(folder: Path) -> None:
    """Makes a rename in the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def max_open_files() -> int:
    return os.sysconf("SC_OPEN_MAX")


def count_page_faults() -> int:
    """Counts those that had to wait for the disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


class SharedFile:
    """A file that any number of threads read at once. It closes when nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)

    def size(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_END)

    @cached_property
    def map(self) -> "_MemoryMap":
        """Raises OSError if the file cannot be mapped."""
        return _MemoryMap(self._descriptor)


# Unlike mmap's own method, this lets other threads run while it waits for the disk.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_POPULATE_READ = 22  # from Linux 5.14; other systems refuse it, and fetch each page when it is touched


class _MemoryMap:
    def __init__(self, descriptor: int) -> None:
        from numpy import frombuffer, uint8  # `--help` imports this module

        self._pages = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        self._pages.madvise(mmap.MADV_RANDOM)  # or each fault would read far more than one record
        self.bytes, self._address = memoryview(self._pages), frombuffer(self._pages, uint8).ctypes.data

    def prefetch(self, start: int, end: int) -> None:
        first = start - start % mmap.PAGESIZE
        self._pages.madvise(mmap.MADV_WILLNEED, first, end - first)

    def load(self, start: int, end: int) -> bool:
        """Waits for the pages. Returns False if the disk fails, when touching them would kill the process."""
        first = start - start % mmap.PAGESIZE
        return not (_madvise(self._address + first, end - first, _POPULATE_READ) and ctypes.get_errno() == errno.EFAULT)


# Processes

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""Besides Ctrl-C, these ask a run to save and stop."""
HANG_UP = (signal.SIGHUP,)
MAX_WORKER_PROCESSES = sys.maxsize
HAS_MPI = True

register_at_fork = os.register_at_fork


@contextmanager
def children_ignoring_ctrl_c() -> Iterator[None]:
    """A process that starts in the block never receives Ctrl-C."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


# The shell

OUTPUT_ENCODING: str | None = None
"""None is the locale's."""

quote = shlex.quote


def expand_wildcards(word: str) -> list[str]:
    """Raises ValueError if the word cannot be what the user meant."""
    return [word]  # the shell has done it
