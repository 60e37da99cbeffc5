"""`run.log`: what `train` or `adapt` said, with the time of each line."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import BinaryIO

from alexnet_cupy.console import as_line
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import LOG_TITLE, is_ours
from alexnet_cupy.text import printable


class RunLog(logging.Handler):
    """Lines wait in memory until `open`, so that a command that is refused leaves the folder as it was."""

    def __init__(self) -> None:
        super().__init__()
        self._thread, self._waiting = get_ident(), ""
        self.file: BinaryIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if get_ident() == self._thread:  # another thread may be training another run
            self.add(as_line(record))

    def add(self, *lines: str) -> None:
        self._waiting += "".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {printable(line)}\n" for line in lines)
        if self.file:
            with suppress(OSError):  # a full disk is reported by the next save
                self.file.write(self._waiting.encode())
            self._waiting = ""

    def open(self, lock: FolderLock) -> None:
        if not os.path.lexists(path := lock.locate() / "run.log"):
            with replacing(path, lock) as file:
                file.write(LOG_TITLE)
        if is_ours(path):  # the user's shell may be sending the output to that name
            self.file = path.open("ab", buffering=0)
        self.add()


@contextmanager
def recording() -> Iterator[RunLog]:
    logger, run_log = logging.getLogger("alexnet_cupy"), RunLog()
    # Python prints warnings by itself only while there is no handler at all.
    handlers = [run_log] if logger.hasHandlers() else [run_log, logging.lastResort or run_log]
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield run_log
    except AlexNetError as error:
        run_log.add(f"Error: {error}")
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        if run_log.file:
            run_log.file.close()
