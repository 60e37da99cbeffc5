"""Text for people: results on standard output, progress and warnings on standard error."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import click

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import printable
from alexnet_cupy.progress import ShowProgress

SECONDS_BETWEEN_PLAIN_LINES = 15


def mend_streams() -> None:
    """Whatever the terminal is like, it must not end the work."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:
            # This also takes the closed descriptor's number, or a library's message might land in a file of ours.
            setattr(sys, name, stream := Path(os.devnull).open(mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def say(line: str) -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    # Looked up on each call: a progress bar replaces sys.stderr, to keep lines above itself.
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:  # its reader has gone, or its disk is full
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def say_table(rows: Sequence[Sequence[str]], text_fields: int = 1) -> None:
    """The fields after those are numbers, and align to the right."""
    widths = [max(map(len, field)) for field in zip(*rows, strict=True)]
    for row in rows:
        cells = [f"{cell:{'<' if i < text_fields else '>'}{widths[i]}}" for i, cell in enumerate(row)]
        say("  ".join(cells).rstrip())


class BadFiles:
    """Each is reported as it is met, and the command fails once it has dealt with the rest."""

    def __init__(self) -> None:
        self._any = False

    def report(self, error: AlexNetError) -> None:
        note(f"Error: {error}")
        self._any = True

    def exit_if_any(self) -> None:
        if self._any:
            raise SystemExit(1)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note({logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "") + record.getMessage())


def show_log() -> None:
    """The library logs what it is doing; the command line prints that."""
    logger = logging.getLogger("alexnet_cupy")
    logger.handlers = [_Notes()]
    logger.setLevel(logging.INFO)


@contextmanager
def progress(title: str) -> Iterator[ShowProgress]:
    """A progress bar on a terminal; in a log file, a plain line now and then."""
    if not sys.stderr.isatty():
        yield _PlainProgress(title)
        return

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


preparing = partial(progress, "Preparing")
fetching = partial(progress, "Fetching")


class _PlainProgress:
    def __init__(self, title: str) -> None:
        self.title = title
        self.last: tuple[float, int] | None = None

    def __call__(self, done: int, total: int | None, status: str) -> None:
        now = time.monotonic()
        if self.last is None:
            self.last = now, done
        then, done_then = self.last
        if now - then < SECONDS_BETWEEN_PLAIN_LINES:
            return
        parts = [f"{self.title} {done:,}" + (f"/{total:,}" if total else ""), status]
        if total and done > done_then:
            parts.append(f"{timedelta(seconds=round((total - done) * (now - then) / (done - done_then)))} left")
        note("  ".join(filter(None, parts)))
        self.last = now, done
