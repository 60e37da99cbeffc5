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

    def __init__(self, path: Path) -> None:
        self._path, self._absolute, self._identity = path, path.absolute(), (path / LOCK_NAME).stat()

    def locate(self) -> Path:
        """Returns the folder's current path. Raises if the folder or its lock file was deleted."""
        for folder in self._places():
            with suppress(OSError):
                if os.path.samestat((folder / LOCK_NAME).stat(), self._identity):
                    self._path = folder
                    return folder
        raise AlexNetError(
            f"{self._path} or its {LOCK_NAME} file was deleted while this command ran, so it has stopped writing. "
            "Run it again."
        )

    def _places(self) -> Iterator[Path]:
        yield from (self._path, self._absolute)  # the program may have changed its current folder
        yield from (Path(file.path).parent for file in psutil.Process().open_files())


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
            stack.enter_context(FileLock(path / LOCK_NAME, blocking=False))
            lock = FolderLock(path)
        except Timeout:
            raise AlexNetError(f"{if_taken}, or choose another {flag}.") from None
        except OSError as error:
            raise AlexNetError(f"{if_unusable}: {error.strerror}. Choose another {flag}.") from error
        remove_abandoned(path)
        try:
            yield lock
        except BaseException:
            if not had_lock:
                with suppress(OSError, AlexNetError):
                    (lock.locate() / LOCK_NAME).unlink()  # on Windows, filelock does that
            raise


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
