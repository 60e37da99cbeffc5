"""Lines on standard error. The library logs what it is doing, and these print that."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from alexnet_cupy.files.text import printable

_logger = logging.getLogger("alexnet_cupy")


def note(line: str) -> None:
    # Looked up on each call: a progress bar replaces sys.stderr, to keep lines above itself.
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:  # its reader has gone, or its disk is full
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note({logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "") + record.getMessage())


class _GuestNotes(Notes):
    """In someone else's program: what its own handlers would have had, they still get. The rest is printed."""

    def __init__(self) -> None:
        super().__init__()
        self._callers, self._counting = 0, Lock()

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers and record.levelno >= logging.root.level:
            logging.root.callHandlers(record)
        else:
            super().emit(record)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """For the block, which threads may share; unless the program has set up this package's logger itself."""
        with self._counting:
            if not (_logger.handlers or _logger.level) and _logger.propagate:
                _logger.addHandler(self)
                _logger.setLevel(logging.INFO)
                _logger.propagate = False
            self._callers += 1
        try:
            yield
        finally:
            with self._counting:
                self._callers -= 1
                if not self._callers and self in _logger.handlers:
                    _logger.removeHandler(self)
                    _logger.setLevel(logging.NOTSET)
                    _logger.propagate = True


notes_shown = _GuestNotes().shown
