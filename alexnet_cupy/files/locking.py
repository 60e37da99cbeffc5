"""Lets one command at a time write to a folder. The system releases the lock when its holder dies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import remove_abandoned
from alexnet_cupy.files.outputs import require_no_loop

LOCK_NAME = ".lock"


class FolderLock:
    """A lock that follows its folder. After `mv run old`, the name `run` may belong to another command."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self.descriptor = path, descriptor
        self._identity = os.stat(LOCK_NAME, dir_fd=descriptor)

    def locate(self) -> Path:
        """Returns the folder's current path. Raises if the folder or its lock file was deleted."""
        if not self._is_lock(LOCK_NAME, self.descriptor):
            raise AlexNetError(
                f"{self._path} or its {LOCK_NAME} file was deleted while this command ran, so it has stopped writing. "
                "Run it again."
            )
        if not self._is_lock(self._path / LOCK_NAME):
            opened = (Path(file.path) for file in psutil.Process().open_files())
            self._path = next((path.parent for path in opened if self._is_lock(path)), self._path)
        return self._path

    def _is_lock(self, path: str | Path, folder: int | None = None) -> bool:
        try:
            return os.path.samestat(os.stat(path, dir_fd=folder), self._identity)
        except OSError:
            return False


@contextmanager
def locked_folder(path: Path, flag: str, *, if_taken: str, if_unusable: str) -> Iterator[FolderLock]:
    """Creates the folder and locks it. The two texts start the error messages, which end by naming `flag`.

    If the block fails before it has written anything, the folders and the lock file made here are removed.
    """
    require_no_loop(path, flag)
    missing = list(takewhile(lambda folder: not os.path.lexists(folder), (path, *path.parents)))
    had_lock = os.path.lexists(path / LOCK_NAME)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, missing)
        try:
            for folder in reversed(missing):  # `parents=True` recurses
                folder.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            stack.enter_context(FileLock(path / LOCK_NAME, blocking=False))
            lock = FolderLock(path, descriptor)
        except Timeout:
            raise AlexNetError(f"{if_taken}, or choose another {flag}.") from None
        except OSError as error:
            raise AlexNetError(f"{if_unusable}: {error.strerror}. Choose another {flag}.") from error
        remove_abandoned(descriptor)
        try:
            yield lock
        except BaseException:
            if not had_lock:
                with suppress(OSError, AlexNetError):
                    lock.locate()
                    os.unlink(LOCK_NAME, dir_fd=descriptor)
            raise


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
