"""Files that are still being written. Each writer has its own, and locks it: one with no lock was abandoned."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

_LETTERS_KEPT = 40  # of the target's name, which may be as long as a name can be


def draft_name(target: str) -> str:
    return f".{target[:_LETTERS_KEPT]}.{os.urandom(8).hex()}.partial"


@contextmanager
def new_draft(folder: int, target: str) -> Iterator[tuple[str, BinaryIO]]:
    """Its name and its stream. It is removed afterwards, unless it has been renamed."""
    while True:
        name = draft_name(target)
        try:
            with open(name, "x+b", opener=partial(os.open, mode=0o666, dir_fd=folder)) as stream:
                with suppress(OSError):  # where nothing can be locked, nothing is taken for abandoned
                    fcntl.flock(stream, fcntl.LOCK_SH)  # shared, or h5py could not open it right after its rename
                if os.access(name, os.F_OK, dir_fd=folder):  # another writer may have come before the lock
                    yield name, stream
                    return
        finally:
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)


def remove_abandoned_drafts(folder: int, target: str | None = None) -> None:
    """Those of one file, or of any. Early releases left `.NAME.partial`."""
    own = r"\..+\.[0-9a-f]{16}" if target is None else rf"\.{re.escape(target[:_LETTERS_KEPT])}\.[0-9a-f]{{16}}"
    early = r"\..+\.h5" if target is None else re.escape(f".{target}")
    for name in filter(re.compile(rf"({own}|{early})\.partial", re.DOTALL).fullmatch, os.listdir(folder)):
        with suppress(OSError), open(name, "r+b", opener=partial(os.open, dir_fd=folder)) as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(name, dir_fd=folder)
