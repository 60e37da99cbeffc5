"""Keeps the names of users' files and classes as text, wherever they are written."""

import codecs
import csv
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.outputs import is_ours, require_replaceable

Row = Sequence[str | float]


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def storable(text: str) -> str:
    """As the project's files hold it. A file's name may have bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def composed(text: str) -> str:
    """One spelling for "é", which macOS writes as an "e" and an accent."""
    return unicodedata.normalize("NFC", text)


def some(names: Iterable[str], shown: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown:,} more" if len(listed) > shown else "")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    with replacing(path) as draft:
        _write_rows(draft, chain([header], rows))


def write_listing(path: Path, header: Sequence[str], rows: Sequence[Row]) -> None:
    """A table in `prepare`'s folder, which is there only if it has rows."""
    if rows:
        require_replaceable(path, "--out")
        write_csv(path, header, rows)
    elif is_ours(path):
        path.unlink()


@contextmanager
def growing_csv(path: Path, header: Sequence[str]) -> Iterator[Callable[[Iterable[Row]], None]]:
    """Yields a function that adds rows. They are in the file once it returns, however the command ends.

    An earlier file stays until the first rows come.
    """
    with ExitStack() as stack:
        stream: BinaryIO | None = None

        def add(rows: Iterable[Row]) -> None:
            nonlocal stream
            if stream:
                _write_rows(stream, rows)
                return
            with replacing(path) as draft:
                _write_rows(draft, chain([header], rows))
                stream = stack.enter_context(os.fdopen(os.dup(draft.fileno()), "ab"))

        yield add


def _write_rows(stream: BinaryIO, rows: Iterable[Row]) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(stream))
    for row in rows:
        writer.writerow([_no_formula(cell) if isinstance(cell, str) else cell for cell in row])
    stream.flush()


def _no_formula(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
