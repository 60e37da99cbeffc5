"""Keeps the names of users' files and classes as text, wherever they are written."""

import codecs
import csv
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from alexnet_cupy.files.atomic import replacing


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


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with replacing(path) as draft:
        writer = csv.writer(codecs.getwriter("utf-8")(draft))
        writer.writerow(header)
        writer.writerows([_no_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _no_formula(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
