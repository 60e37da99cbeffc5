"""Writing a file so that a crash, a full disk or a second writer never leaves half of it under its name.

Each writer has its own temporary file and locks it, so one with no lock was abandoned.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from alexnet_cupy.errors import AlexNetError

if TYPE_CHECKING:  # `--help` would wait for it
    from alexnet_cupy.files.locking import FolderLock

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


@contextmanager
def replacing(target: Path, lock: FolderLock | None = None) -> Iterator[BinaryIO]:
    """Yield a new file beside `target`; once the block has written it, sync it and rename it into place.

    With a lock, it goes into the locked folder, wherever that is by now.
    """
    with _folder_of(target, lock) as folder, new_draft(folder, target.name) as (draft, stream):
        yield stream
        stream.flush()
        _sync(stream.fileno())
        _rename(folder, draft, target.name, lock)


def duplicate(source: Path, target: Path, lock: FolderLock) -> None:
    """Within the locked folder: by a second name, or by a copy where the file system has no links."""
    with _folder_of(target, lock) as folder:
        draft = draft_name(target.name)
        try:
            os.link(source.name, draft, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            opener = partial(os.open, dir_fd=folder)
            with open(source.name, "rb", opener=opener) as original, replacing(target, lock) as copy:
                shutil.copyfileobj(original, copy)
        else:
            _rename(folder, draft, target.name, lock)
        finally:
            with suppress(OSError):  # a rename does nothing if both names are of one file already
                os.unlink(draft, dir_fd=folder)


def make_room_for(target: Path) -> None:
    """Remove what killed writers of `target` have left, as writing it will."""
    with _folder_of(target, None):
        pass


@contextmanager
def _folder_of(target: Path, lock: FolderLock | None) -> Iterator[int]:
    """A descriptor, which unlike a path still means the same folder if someone renames it."""
    try:
        folder = os.dup(lock.descriptor) if lock else os.open(target.parent, os.O_RDONLY)
        try:
            remove_abandoned_drafts(folder, target.name)
            yield folder
        finally:
            os.close(folder)
    except OSError as error:
        if lock:
            lock.locate()  # a folder that was deleted is the better explanation
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise AlexNetError(f"Cannot write {target}: {reason}. Make room or choose another place.") from error


def _rename(folder: int, draft: str, name: str, lock: FolderLock | None) -> None:
    if lock:
        lock.locate()
    os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    _sync(folder)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
