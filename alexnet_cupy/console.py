"""Progress bars and log messages on standard error, for the command line and for Python."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock, RLock
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from alexnet_cupy.text import printable

ShowProgress = Callable[[int, int | None, str], None]
"""Takes the work done, the total if it is known, and a short status."""
SECONDS_BETWEEN_LOG_LINES = 15

log = logging.getLogger("alexnet_cupy")


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread


Bar.set_lock(RLock())  # tqdm's own lock would fix the calling program's multiprocessing start method


@contextmanager
def progress(title: str) -> Iterator[ShowProgress]:
    """A bar on a terminal or in a notebook, and a line now and then in a log file. Shown only if INFO messages are."""
    style: dict[str, Any] = {"dynamic_ncols": True, "mininterval": 0.25}
    if not (is_live := sys.stderr.isatty() or "ipykernel" in sys.modules):
        lines = SimpleNamespace(write=lambda text: note(text.strip()) if text.strip() else None)
        style = {"file": lines, "position": 0, **dict.fromkeys(("delay", "mininterval"), SECONDS_BETWEEN_LOG_LINES)}
    bar: Bar | None = None

    def show(done: int, total: int | None, status: str) -> None:
        nonlocal bar
        # Each stage gets a new bar, so that earlier or resumed work does not count as speed.
        if bar is None or total != bar.total:
            stack.close()
            amount = " {percentage:.0f}% |{bar:12}|" * is_live + " {n:,}/{total:,}" if total else " {n:,}" * bool(done)
            form = title + amount + ", {remaining} left" * bool(total) + "{postfix}"
            bar = Bar(total=total, initial=done, bar_format=form, leave=False, miniters=0, smoothing=0, **style)
            stack.enter_context(bar)
        bar.set_postfix_str(printable(status), refresh=False)
        bar.update(done - bar.n)

    with ExitStack() as stack:
        yield show if log.isEnabledFor(logging.INFO) else lambda *_: None


def note(line: str) -> None:
    try:
        Bar.write(printable(line), sys.stderr)
        sys.stderr.flush()
    except OSError:  # its reader has gone, or its disk is full
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def as_line(record: logging.LogRecord) -> str:
    return {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "") + record.getMessage()


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(as_line(record))


class _LibraryHandler(StderrHandler):
    """The handler inside a user's program. It passes on the records that the program logs, and prints the rest."""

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
        """Installs the handler for the block, unless the program has configured our logger. Threads may share it."""
        with self._counting:
            if not (log.handlers or log.level) and log.propagate:
                log.addHandler(self)
                log.setLevel(logging.INFO)
                log.propagate = False
            self._callers += 1
        try:
            yield
        finally:
            with self._counting:
                self._callers -= 1
                if not self._callers and self in log.handlers:
                    log.removeHandler(self)
                    log.setLevel(logging.NOTSET)
                    log.propagate = True


log_shown = _LibraryHandler().shown
