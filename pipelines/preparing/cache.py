"""The prepared copy of photos that training needs. Only its owner can read it, and it lasts as long as the command.

A copy that was kept would outlive the photos, and could not be sure that they are unchanged.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import LOCK_NAME
from alexnet_cupy.files.user_cache import cache_folder
from alexnet_cupy.progress import ShowProgress

_USERS = ".users"
"""Each process that uses a copy holds this file in it."""


@contextmanager
def private_folder(name: str) -> Iterator[Path]:
    """Processes that give the same name share it, and the last of them removes it."""
    home = cache_folder("copies")
    with ExitStack() as stack:
        stack.callback(remove_unused_copies)
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            home.chmod(0o700)
            remove_unused_copies()
            with FileLock(home / LOCK_NAME):
                (home / name).mkdir(0o700, exist_ok=True)
                stack.enter_context(_holding(home / name, fcntl.LOCK_SH))
        except OSError as error:
            raise AlexNetError(
                f"Cannot write to the cache in {home}: {error.strerror}. Set XDG_CACHE_HOME, or run `prepare` yourself."
            ) from error
        yield home / name
    remove_lasting_copies()  # not before: a run that cannot continue on the photos may still need its old one


@contextmanager
def one_at_a_time(folder: Path, show_progress: ShowProgress) -> Iterator[None]:
    lock = FileLock(folder / ".turn")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            show_progress(0, None, "waiting for another replica to prepare the photos")
    try:
        yield
    finally:
        lock.release()


def remove_unused_copies() -> None:
    """Also those of commands that were killed."""
    if (home := cache_folder("copies")).exists():
        with suppress(OSError), FileLock(home / LOCK_NAME):
            for folder in filter(Path.is_dir, home.iterdir()):
                with suppress(OSError), _holding(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


def remove_lasting_copies() -> None:
    """Earlier releases kept their copies for good, where anyone could read them."""
    shutil.rmtree(cache_folder("sets"), ignore_errors=True)


@contextmanager
def _holding(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder / _USERS, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
