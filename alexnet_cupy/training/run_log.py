"""`run.log`: what `train` or `adapt` said, with the time of each line."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import get_ident

from alexnet_cupy.config import StrPath
from alexnet_cupy.console import as_line, log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import LOG_TITLE, is_ours
from alexnet_cupy.text import printable

FILE_NAME = "run.log"


class RunLog(logging.Handler):
    """Lines wait in memory until `writing`, so that a command that is refused leaves the folder as it was."""

    def __init__(self, private: Iterable[Path]) -> None:
        super().__init__()
        outside = [folder for folder in private if folder.root or ".." in folder.parts[:-1]]
        spellings = {start for folder in outside for start in (f"{folder}{os.sep}", f"{folder.as_posix()}/")}
        self._private = sorted(spellings, key=len, reverse=True)
        self._thread, self._waiting = get_ident(), ""
        self._folder: FolderLock | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if get_ident() == self._thread:  # another thread may be training another run
            self.add(as_line(record))

    def add(self, *lines: str) -> None:
        for line in lines:
            for folder in self._private:
                line = line.replace(folder, "…/")
            self._waiting += f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {printable(line)}\n"
        if self._folder:
            # A full disk or a lost lock is reported by the next save.
            with suppress(OSError, AlexNetError), (self._folder.locate() / FILE_NAME).open("ab") as file:
                file.write(LOG_TITLE * (not file.tell()) + self._waiting.encode())
            self._waiting = ""

    @contextmanager
    def writing(self, lock: FolderLock) -> Iterator[None]:
        """Leaves another's file of that name alone: the user's shell may be sending the output there."""
        if not os.path.lexists(path := lock.locate() / FILE_NAME) or is_ours(path):
            self._folder = lock
        try:
            self.add()
            yield
        except AlexNetError as error:
            self.add(f"Error: {error}")
            raise
        finally:
            self._folder = None


@contextmanager
def recording(*paths: StrPath | None) -> Iterator[RunLog]:
    """Run folders get shared, so the log leaves out the folders above the command's `paths`, and the user's own."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a container's unknown user)
    run_log = RunLog([Path.cwd(), home, *(Path(path).parent for path in paths if path)])
    # Python prints warnings by itself only while there is no handler at all.
    handlers = [run_log] if log.hasHandlers() else [run_log, logging.lastResort or run_log]
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield run_log
    finally:
        for handler in handlers:
            log.removeHandler(handler)
