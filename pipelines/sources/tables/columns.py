"""A table's columns, and the one among them that names the images, which its content shows."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from statistics import mode

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import words
from alexnet_cupy.pipelines.sources.tables.image_index import ImageIndex, plain
from alexnet_cupy.pipelines.sources.tables.rows import Rows
from alexnet_cupy.pipelines.sources.tree import IMAGE_EXTENSIONS

_FILE_WORDS = "(image|img|photo|picture|file)?(file|name|path|url|id)*s?"
_EXTENSION = re.compile(rf"\.({IMAGE_EXTENSIONS.pattern})$", re.IGNORECASE)
_TOTAL = re.compile("(grand )?totals?|sum", re.IGNORECASE)
_MOST_TITLE_ROWS = 20


class Column:
    def __init__(self, number: int, header: str | None, cells: Sequence[str]) -> None:
        """`header` is None in a table that has none."""
        self.number, self.header, self.cells = number, header, cells

    def __str__(self) -> str:
        return f"'{self.header[:40]}'" if self.header else str(self.number)

    @cached_property
    def values(self) -> set[str]:
        return {plain(cell) for cell in set(self.cells) if cell}

    def is_called(self, pattern: str) -> bool:
        """The pattern is of its header's words in small letters, with nothing between them."""
        return bool(self.header) and re.fullmatch(pattern, "".join(words(self.header or ""))) is not None

    @property
    def counts_rows(self) -> bool:
        numbers = [plain(cell) for cell in self.cells]
        return not self.header and any(numbers == [str(n + first) for n in range(len(numbers))] for first in (0, 1))


def cut_into_columns(rows: Rows, index: ImageIndex) -> list[Column]:
    """Below the header, if there is one. Nothing, if no cell names an image."""
    if rows and _TOTAL.fullmatch(rows[-1][0]) and not any(cell in index for cell in rows[-1] if not cell.isdecimal()):
        rows = rows[:-1]
    cells = list(zip_longest(*rows, fillvalue=""))
    counts = [sum(cell in index for cell in set(column)) for column in cells]
    if not any(counts):
        return []
    names = cells[counts.index(max(counts))]
    above = next(number for number, name in enumerate(names) if name in index)
    width = mode(map(len, rows))
    titles = [
        number
        for number, row in enumerate(rows[: min(above, _MOST_TITLE_ROWS)])
        if len(row) >= width and not any(map(_EXTENSION.search, row))
    ]
    # Rows of missing images may come before the first that is here, and titles before the header.
    named = [n for n in titles if any(Column(0, cell, ()).is_called(_FILE_WORDS) and words(cell) for cell in rows[n])]
    at = next(iter(named or [n for n in titles if not _is_like_the_rest(n, cells)]), None)
    if at is None:
        return [Column(number, None, column) for number, column in enumerate(cells, 1)]
    return [Column(number, column[at], column[at + 1 :]) for number, column in enumerate(cells, 1)]


def file_column(table: File, columns: list[Column], index: ImageIndex, flag: str | None) -> Column:
    if flag:
        column = by_flag(table, columns, "--file-column", flag)
        if not any(cell in index for cell in column.cells):
            raise AlexNetError(f"Column {column} of {table} names none of the images. Check --file-column.")
        return column
    counts = [sum(cell in index for cell in set(column.cells)) for column in columns]
    likely = [column for column, count in zip(columns, counts, strict=True) if 2 * count > max(counts)] or columns
    # Where the images are numbered, any column of numbers seems to name them.
    likely = [c for c in likely if any(_EXTENSION.search(cell) and cell in index for cell in c.cells)] or likely
    if len(likely) > 1:
        likely = [column for column in likely if column.is_called(_FILE_WORDS)] or likely
        likely = [column for column in likely if not column.counts_rows] or likely
        likely = [column for column in likely if not column.is_called("id")] or likely
    if len(likely) > 1 and len({tuple(tuple(index.find(cell).images) for cell in c.cells) for c in likely}) > 1:
        raise AlexNetError(
            f"In {table}, columns {likely[0]} and {likely[1]} both name images. "
            "Say which to read with --file-column, and which has the classes with --label-column."
        )
    return likely[0]


def by_flag(table: File, columns: list[Column], flag: str, value: str) -> Column:
    """By its header or, failing that, its number from 1."""
    for spell in (str, lambda text: plain(text.strip()).casefold()):
        if same := [column for column in columns if column.header and spell(column.header) == spell(value)]:
            return same[0]
    if value in (numbered := {str(column.number): column for column in columns}):
        return numbered[value]
    raise AlexNetError(f"{table} has no column '{value}' for {flag}. It has {listed(columns)}.")


def listed(columns: list[Column]) -> str:
    return ", ".join(map(str, columns[:12])) + (", ..." if len(columns) > 12 else "")


def _is_like_the_rest(row: int, columns: Sequence[Sequence[str]]) -> bool:
    """Labels repeat, and headers do not."""
    return any(column[row] and column[row] in column[row + 1 :] for column in columns)
