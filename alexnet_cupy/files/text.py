"""Keeps the names of users' files and classes as text, wherever they are written."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from alexnet_cupy.files.atomic import replacing


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows([_no_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _no_formula(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
