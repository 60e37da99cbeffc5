"""Windows. See `posix.py` for what each name means."""

import sys

assert sys.platform == "win32"  # or mypy would check the rest against other systems

import ctypes
import glob
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

# Files

OPEN_FILES_ARE_FIXED = True
CACHE_VARIABLE = "WIN_PD_OVERRIDE_LOCAL_APPDATA"  # which platformdirs reads


def mark_in_use(stream: BinaryIO) -> None:
    """Being open is enough."""


def remove_unless_in_use(path: Path) -> None:
    path.unlink()


def sync_folder(folder: Path) -> None:
    """Python cannot open a folder here. NTFS keeps renames in its journal."""


def max_open_files() -> int:
    return 0  # `SharedFile` keeps none


def count_page_faults() -> int:
    return 0


class SharedFile:
    """It is open only during each read, and is never mapped. Otherwise a set could not be mended or removed."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()

    def read(self, start: int, end: int) -> bytes:
        with self._path.open("rb") as stream:
            stream.seek(start)
            return stream.read(end - start)

    def size(self) -> int:
        return self._path.stat().st_size

    @property
    def map(self) -> Any:
        raise OSError("files are not mapped on Windows")


# Processes

STOP_SIGNALS = (signal.SIGBREAK,)  # Ctrl-Break
HANG_UP = ()
MAX_WORKER_PROCESSES = 61  # ProcessPoolExecutor's limit
HAS_MPI = False


def register_at_fork(**hooks: object) -> None:
    """Nothing forks."""


@contextmanager
def children_ignoring_ctrl_c() -> Iterator[None]:
    """A new process inherits this setting. A Ctrl-C that comes during the block is lost, so keep it short."""
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
    try:
        yield
    finally:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


# The shell

OUTPUT_ENCODING: str | None = "utf-8"  # a file or a pipe would get a code page, which lacks most letters


def quote(word: str) -> str:
    """cmd.exe knows only double quotes."""
    return word if re.fullmatch(r"[\w.:/\\=+-]+", word) else f'"{word}"'


def expand_wildcards(word: str) -> list[str]:
    """No name here has * or ? in it, but brackets are common."""
    start, mark, rest = word.partition('"')
    if start and mark and (rest.startswith(" -") or Path(start).is_dir()):  # it was typed as "My Photos\"
        raise ValueError(f'Windows reads \\" as a quote that is part of the name. Remove the \\ after {start}.')
    if not re.search(r"[*?]", word):
        return [word]
    found = sorted(glob.glob(word.replace("[", "[[]")))  # noqa: PTH207
    if not found and re.search(r"\*\.|[\\/]\*", word):  # other words may be no paths, such as a class's name
        raise ValueError(f"No file matches {word}. Check the path.")
    return found or [word]
