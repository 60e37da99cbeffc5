"""Atomic writes: a crash, a full disk or a second writer never leaves half a file under the target's name.

Each writer marks its own temporary file as in use, so a temporary file with no mark was abandoned.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from alexnet_cupy import system
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.text import in_units

Result = TypeVar("Result")

SECONDS_TO_WAIT, SECONDS_BEFORE_WARNING = 10.0, 3.0
"""On Windows, for another program to close a file."""
_LETTERS_KEPT = 40  # of the target's name, which may be as long as a name can be


class HeldFolder(Protocol):
    def locate(self) -> Path: ...


class FileInUseError(AlexNetError):
    """On Windows, a file cannot be replaced while any program has it open."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is open in another program. Close it there, and repeat the command."


@contextmanager
def replacing(target: Path, lock: HeldFolder | None = None, is_patient: bool = False) -> Iterator[BinaryIO]:
    """Yields a temporary file beside `target`. Once the block has written it, it is synced and renamed into place.

    With a lock, the file goes into the locked folder, even if that folder has been renamed.
    A patient writer waits for as long as the target is in use.
    """
    with _folder_of(target, lock) as folder:
        while True:
            with _temporary_name(folder, target) as name, (folder() / name).open("x+b") as stream:
                system.mark_in_use(stream)
                if not (folder() / name).exists():
                    continue  # another writer removed it before it was marked
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                if system.OPEN_FILES_ARE_FIXED:
                    stream.close()
                _rename(folder, name, target, is_patient)
                return


def duplicate(source: Path, target: Path, lock: HeldFolder) -> None:
    """Duplicates a file within the locked folder: by a hard link, or by copying where there are no links."""
    with _folder_of(target, lock) as folder, _temporary_name(folder, target) as name:
        wait_until_closed(source, is_patient=True)  # or the link would be in use too
        try:
            os.link(folder() / source.name, folder() / name)
        except OSError:
            with (folder() / source.name).open("rb") as original, replacing(target, lock, is_patient=True) as copy:
                shutil.copyfileobj(original, copy)
        else:
            _rename(folder, name, target, is_patient=True)


def require_room(target: Path, size: int, remedy: str) -> int:
    """Returns the bytes that are free."""
    with _folder_of(target, None):  # which removes what killed writers have left
        if size > (free := shutil.disk_usage(target.parent).free):
            raise AlexNetError(
                f"{target} would take {in_units(size)}, and its disk has {in_units(free)} free. {remedy}"
            )
    return free


def remove_abandoned(folder: Path, target: str | None = None) -> None:
    """Removes the unmarked temporary files of one target, or of all."""
    stem = ".+" if target is None else re.escape(target[:_LETTERS_KEPT])
    pattern = re.compile(rf"\.{stem}\.[0-9a-f]{{16}}\.partial", re.DOTALL)
    for name in filter(pattern.fullmatch, os.listdir(folder)):  # noqa: PTH208 (a Path for each name is slow)
        with suppress(OSError):
            system.remove_unless_in_use(folder / name)


def once_closed(path: Path, action: Callable[[], Result], is_patient: bool = False) -> Result:
    """Repeats an action on a file until no other program is in its way. Such a program may be a virus scanner."""
    start, has_warned = time.monotonic(), False
    while True:
        try:
            return action()
        except PermissionError as error:
            if not system.OPEN_FILES_ARE_FIXED or path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
                raise
            if (waited := time.monotonic() - start) > (inf if is_patient else SECONDS_TO_WAIT):
                raise FileInUseError(path) from error
            if is_patient and waited > SECONDS_BEFORE_WARNING and not has_warned:
                log.warning("Waiting to replace %s, which another program has open. Close it there.", path)
                has_warned = True
            time.sleep(0.02)


def wait_until_closed(path: Path, is_patient: bool = False) -> None:
    """Finds out early whether a file can be replaced."""
    if system.OPEN_FILES_ARE_FIXED and path.exists():
        once_closed(path, lambda: path.rename(path), is_patient)


@contextmanager
def _temporary_name(folder: Callable[[], Path], target: Path) -> Iterator[str]:
    """Yields an unused name, and removes whatever still has that name after the block."""
    name = f".{target.name[:_LETTERS_KEPT]}.{os.urandom(8).hex()}.partial"
    try:
        yield name
    finally:
        with suppress(OSError, AlexNetError):  # a rename leaves both names if they are links to one file
            (folder() / name).unlink()


@contextmanager
def _folder_of(target: Path, lock: HeldFolder | None) -> Iterator[Callable[[], Path]]:
    """Yields a function that says where the folder is now."""
    try:
        parent = target.parent.absolute()  # the program may change its current folder meanwhile
        folder = lock.locate if lock else lambda: parent
        remove_abandoned(folder(), target.name)
        yield folder
    except OSError as error:
        if lock:
            lock.locate()  # a folder that was deleted is the better explanation
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise AlexNetError(f"Cannot write {target}: {reason}. Make room or choose another place.") from error


def _rename(folder: Callable[[], Path], name: str, target: Path, is_patient: bool) -> None:
    once_closed(target, lambda: (folder() / name).replace(folder() / target.name), is_patient)
    system.sync_folder(folder())
