"""Progress, in the form that suits where it is read."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from html import escape
from importlib import import_module
from math import inf
from threading import current_thread, main_thread

from alexnet_cupy.console.notes import note
from alexnet_cupy.files.text import printable
from alexnet_cupy.progress import ShowProgress

SECONDS_BETWEEN_PLAIN_LINES = 15
SECONDS_BETWEEN_NOTEBOOK_BARS = 0.5


def progress(title: str) -> AbstractContextManager[ShowProgress]:
    """A bar on a terminal or in a notebook; in a log file, a plain line now and then."""
    if "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _notebook_bar(title)
    # A terminal's bar takes over sys.stderr, which threads would hand back in the wrong order.
    if sys.stderr.isatty() and current_thread() is main_thread():
        return _terminal_bar(title)
    return nullcontext(_PlainProgress(title))


preparing = partial(progress, "Preparing")
fetching = partial(progress, "Fetching")


@contextmanager
def _terminal_bar(title: str) -> Iterator[ShowProgress]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn(title, markup=False),
        bars.BarColumn(bar_width=None),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=None)
        started = False

        def show(done: int, total: int | None, status: str) -> None:
            nonlocal started
            if not started:  # work done before a resume must not count as speed
                bar.reset(task, completed=done)
                started = True
            bar.update(task, completed=done, total=total, description=printable(status))

        yield show


@contextmanager
def _notebook_bar(title: str) -> Iterator[ShowProgress]:
    """The browser's own, since rich's would need widgets to be installed."""
    place = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    shown_at = -inf

    def show(done: int, total: int | None, status: str) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > SECONDS_BETWEEN_NOTEBOOK_BARS:
            shown_at, amount = time.monotonic(), f' value="{done}" max="{total}"' if total else ""
            bar = f"{title} <progress{amount}></progress> {escape(printable(status))}"
            place.update({"text/html": bar, "text/plain": f"{title} {done:,}"}, raw=True)

    try:
        yield show
    finally:
        place.update({"text/plain": ""}, raw=True)


class _PlainProgress:
    def __init__(self, title: str) -> None:
        self.title = title
        self.last: tuple[float, int] | None = None
        self.total: int | None = None

    def __call__(self, done: int, total: int | None, status: str) -> None:
        now = time.monotonic()
        if self.last is None or total != self.total:  # a new stage has its own speed
            self.last, self.total = (now, done), total
        then, done_then = self.last
        if now - then < SECONDS_BETWEEN_PLAIN_LINES:
            return
        parts = [f"{self.title} {done:,}" + (f"/{total:,}" if total else ""), status]
        if total and done > done_then:
            parts.append(f"{timedelta(seconds=round((total - done) * (now - then) / (done - done_then)))} left")
        note("  ".join(filter(None, parts)))
        self.last = now, done
