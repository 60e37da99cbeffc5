"""The command line's results, on standard output. `alexnet_cupy.console` has what goes to standard error."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from alexnet_cupy import system
from alexnet_cupy.console import Bar, StderrHandler, log, note
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.text import printable


def mend_streams() -> None:
    """Reopens closed standard streams and escapes what they cannot encode, so that printing never fails."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:
            # This also takes the closed descriptor's number, or a library's message might land in a file of ours.
            setattr(sys, name, stream := Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=system.OUTPUT_ENCODING, errors="backslashreplace")


def say(line: str) -> None:
    with Bar.external_write_mode():
        click.echo(printable(line))


def say_table(rows: Sequence[Sequence[str]], text_fields: int = 1) -> None:
    """Prints aligned columns. The first `text_fields` align to the left, and the rest, as numbers, to the right."""
    widths = [max(map(len, field)) for field in zip(*rows, strict=True)]
    for row in rows:
        cells = [f"{cell:{'<' if i < text_fields else '>'}{widths[i]}}" for i, cell in enumerate(row)]
        say("  ".join(cells).rstrip())


class BadFiles:
    """Reports each unreadable file at once, and makes the command fail after it has handled the others."""

    def __init__(self) -> None:
        self._any = False

    def report(self, error: AlexNetError) -> None:
        note(f"Error: {error}")
        self._any = True

    def exit_if_any(self) -> None:
        if self._any:
            raise SystemExit(1)


def show_log() -> None:
    """The library logs what it is doing; the command line prints that."""
    log.handlers = [StderrHandler()]
    log.setLevel(logging.INFO)
