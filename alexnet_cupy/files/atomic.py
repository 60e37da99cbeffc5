"""Atomic writes: a crash, a full disk or a second writer never leaves half a file under the target's name.

Each writer locks its own temporary file, so a temporary file with no lock was abandoned.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.text import in_units

_LETTERS_KEPT = 40  # of the target's name, which may be as long as a name can be


class HeldFolder(Protocol):
    descriptor: int

    def locate(self) -> Path: ...


@contextmanager
def replacing(target: Path, lock: HeldFolder | None = None) -> Iterator[BinaryIO]:
    """Yields a temporary file beside `target`. Once the block has written it, it is synced and renamed into place.

    With a lock, the file goes into the locked folder, even if that folder has been renamed.
    """
    with _folder_of(target, lock) as folder:
        while True:
            with (
                _temporary_name(folder, target) as name,
                open(name, "x+b", opener=partial(os.open, mode=0o666, dir_fd=folder)) as stream,
            ):
                with suppress(OSError):  # on a file system without locks, no file is taken for abandoned
                    fcntl.flock(stream, fcntl.LOCK_SH)  # shared, or h5py could not open it right after its rename
                if not os.access(name, os.F_OK, dir_fd=folder):
                    continue  # another writer removed it before it was locked
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                _rename(folder, name, target, lock)
                return


def duplicate(source: Path, target: Path, lock: HeldFolder) -> None:
    """Duplicates a file within the locked folder: by a hard link, or by copying where there are no links."""
    with _folder_of(target, lock) as folder, _temporary_name(folder, target) as name:
        try:
            os.link(source.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            opener = partial(os.open, dir_fd=folder)
            with open(source.name, "rb", opener=opener) as original, replacing(target, lock) as copy:
                shutil.copyfileobj(original, copy)
        else:
            _rename(folder, name, target, lock)


def require_room(target: Path, size: int, remedy: str) -> int:
    """Returns the bytes that are free."""
    with _folder_of(target, None):  # which removes what killed writers have left
        if size > (free := shutil.disk_usage(target.parent).free):
            raise AlexNetError(
                f"{target} would take {in_units(size)}, and its disk has {in_units(free)} free. {remedy}"
            )
    return free


def remove_abandoned(folder: int, target: str | None = None) -> None:
    """Removes the unlocked temporary files of one target, or of all."""
    stem = ".+" if target is None else re.escape(target[:_LETTERS_KEPT])
    pattern = re.compile(rf"\.{stem}\.[0-9a-f]{{16}}\.partial", re.DOTALL)
    for name in filter(pattern.fullmatch, os.listdir(folder)):
        with suppress(OSError), open(name, "r+b", opener=partial(os.open, dir_fd=folder)) as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(name, dir_fd=folder)


@contextmanager
def _temporary_name(folder: int, target: Path) -> Iterator[str]:
    """Yields an unused name, and removes whatever still has that name after the block."""
    name = f".{target.name[:_LETTERS_KEPT]}.{os.urandom(8).hex()}.partial"
    try:
        yield name
    finally:
        with suppress(OSError):  # a rename leaves both names if they are links to one file
            os.unlink(name, dir_fd=folder)


@contextmanager
def _folder_of(target: Path, lock: HeldFolder | None) -> Iterator[int]:
    """Yields a file descriptor, which unlike a path still means the same folder after a rename."""
    try:
        folder = os.dup(lock.descriptor) if lock else os.open(target.parent, os.O_RDONLY)
        try:
            remove_abandoned(folder, target.name)
            yield folder
        finally:
            os.close(folder)
    except OSError as error:
        if lock:
            lock.locate()  # a folder that was deleted is the better explanation
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise AlexNetError(f"Cannot write {target}: {reason}. Make room or choose another place.") from error


def _rename(folder: int, name: str, target: Path, lock: HeldFolder | None) -> None:
    if lock:
        lock.locate()
    os.replace(name, target.name, src_dir_fd=folder, dst_dir_fd=folder)
    os.fsync(folder)
