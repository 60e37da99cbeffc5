"""Cuts a label file into columns, and finds which hold the file names, the labels, the splits and the subjects."""

import ast
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import zip_longest
from statistics import mode
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.label_files import Cells
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, folded, means_no_label, plain, split_name, words
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.tree import IMAGE_EXTENSIONS
from alexnet_cupy.text import some

_FILE_WORDS = "(image|img|photo|picture|file)?(file|name|path|url|id)*s?"
_FORM = "(id|idx|index|names?|str|text|number|num|code)?"
LABEL = f"(true|groundtruth|gt|image|img)?(labels?|class|classes|classification|category|target|choice|truth){_FORM}"
_PERHAPS_LABEL = f"(?!pred).*(labels?|class|category|species|breed|diagnosis){_FORM}|dx|kind|tags?|y|predictionstring"
_SUBJECT = (
    "(lesion|patient|subject|video|driver|person|participant|individual|writer|specimen|slide|clip|track)"
    f"(uid|no|nr|file|{_FORM})|(case|study|series|scene|sequence|seq|session|user|group|animal|eye|plant|p)u?id"
    "|id(patient|subject|video)|subj|session|recording"
)
_NO_LABEL = (
    "unnamed|.*(fold|split|width|height|path|url|hash|date|timestamp|score|confidence).*|(guess|probability|pred).*"
    "|id|idx|index|row|set|subset|is(valid|val|train|training|test)|[xy](min|max)|size|text|caption|prompt|notes?"
    "|comments?|description|annotator|photographer|author|source|licen[cs]e|(patient|group)(id)?"
    "|(image|img|file)(id|name)?"
)
_TRUE, _FALSE = {"1", "true"}, {"0", "false"}
_EXTENSION = re.compile(rf"\.({IMAGE_EXTENSIONS.pattern})$", re.IGNORECASE)
_TOTAL = re.compile("(grand )?totals?|sum", re.IGNORECASE)
_MAX_TITLE_ROWS = 20


@dataclass(eq=False)
class Column:
    number: int  # from 1
    header: str | None  # None in a table without a header
    cells: Sequence[str]

    def __str__(self) -> str:
        return f"'{self.header[:40]}'" if self.header else str(self.number)

    @cached_property
    def values(self) -> set[str]:
        return {plain(cell) for cell in set(self.cells) if cell}

    def is_called(self, pattern: str) -> bool:
        """Matches the header's words, in lower case and joined: `Class Name` is `classname`."""
        return bool(self.header) and re.fullmatch(pattern, "".join(words(self.header or ""))) is not None

    def is_flagged(self, value: str) -> bool:
        """True if a flag's value is this column's header or number."""
        return value == str(self.number) or folded(value).lower() == folded(self.header or "").lower()

    @property
    def counts_rows(self) -> bool:
        numbers = [plain(cell) for cell in self.cells]
        return not self.header and any(numbers == [str(n + first) for n in range(len(numbers))] for first in (0, 1))


class LabelColumn(NamedTuple):
    by_line: Sequence[tuple[str, ...]]  # each line should have exactly one label
    description: str
    column: Column | None = None
    is_inferred: bool = False  # whether it was chosen only because there is no other column


def cut_into_columns(rows: Cells, is_image: Callable[[str], bool]) -> list[Column]:
    """Returns the columns below the header, if there is one. Returns none if no cell names an image."""
    if rows and _TOTAL.fullmatch(rows[-1][0]) and not any(is_image(cell) for cell in rows[-1] if not cell.isdecimal()):
        rows = rows[:-1]
    cells = list(zip_longest(*rows, fillvalue=""))
    counts = [sum(map(is_image, set(column))) for column in cells]
    if not any(counts):
        return []
    names = cells[counts.index(max(counts))]
    above = next(number for number, name in enumerate(names) if is_image(name))
    width = mode(map(len, rows))
    titles = [n for n in range(min(above, _MAX_TITLE_ROWS)) if len(rows[n]) >= width]
    titles = [n for n in titles if not any(map(_EXTENSION.search, rows[n]))]
    # Rows of missing images may come before the first that is here, and titles before the header.
    named = [n for n in titles if any(Column(0, cell, ()).is_called(_FILE_WORDS) and words(cell) for cell in rows[n])]
    unlike = [n for n in titles if not any(c[n] and c[n] in c[n + 1 :] for c in cells)]  # labels repeat, headers do not
    if (at := next(iter(named or unlike), None)) is None:
        return [Column(number, None, column) for number, column in enumerate(cells, 1)]
    return [Column(number, column[at], column[at + 1 :]) for number, column in enumerate(cells, 1)]


def file_column(table: File, columns: list[Column], is_image: Callable[[str], bool], flag: str | None) -> Column:
    if flag:
        column = _flagged_column(table, columns, "--file-column", flag)
        if not any(is_image(cell) for cell in column.cells):
            raise AlexNetError(f"Column {column} of {table} names none of the images. Check --file-column.")
        return column
    counts = [sum(map(is_image, set(column.cells))) for column in columns]
    likely = [column for column, count in zip(columns, counts, strict=True) if 2 * count > max(counts)] or columns
    # Where the images are numbered, any column of numbers seems to name them.
    likely = [c for c in likely if any(_EXTENSION.search(cell) and is_image(cell) for cell in c.cells)] or likely
    if len(likely) > 1:
        likely = [column for column in likely if column.is_called(_FILE_WORDS)] or likely
        likely = [column for column in likely if not column.counts_rows] or likely
        likely = [column for column in likely if not column.is_called("id")] or likely
    if len({tuple(_EXTENSION.sub("", re.split(r"[/\\]", cell)[-1]) for cell in c.cells) for c in likely}) > 1:
        raise AlexNetError(
            f"In {table}, columns {likely[0]} and {likely[1]} both name images. "
            "Say which to read with --file-column, and which has the classes with --label-column."
        )
    return likely[0]


def label_column(table: File, columns: list[Column], classes: Collection[str], flag: str | None) -> LabelColumn:
    """Finds the labels by their header or by the training `classes`. `columns` excludes the file names."""
    if flag:
        return _read_labels(table, columns, _flagged_column(table, columns, "--label-column", flag))
    if one_hot := _one_hot(table, columns):
        return one_hot
    known = {folded(key) for key in classes if not key.isdecimal()}
    named = [column for column in columns if column.is_called(LABEL)]
    fitting = [c for c in columns if known and 2 * sum(folded(cell) in known for cell in c.cells) > len(c.cells)]
    fitting = [column for column in fitting if not column.is_called("(guess|pred).*")]
    likely = [column for column in named if column in fitting] or named + fitting
    if all(column.is_called("category.*") and column not in fitting for column in likely):
        likely = [column for column in columns if column.is_called(_PERHAPS_LABEL)]
    if likely and all(_determines(likely[0], column) and _determines(column, likely[0]) for column in likely[1:]):
        return _read_labels(table, columns, min(likely, key=lambda c: all(map(str.isdecimal, c.values))))  # names first

    rest = [c for c in columns if c.values and not (c.is_called(_NO_LABEL) or _splits_in(c))]
    rest = [c for c in rest if not c.is_called(_SUBJECT) or (not classes and len(rest) == 1)]
    rest = [column for column in rest if not column.counts_rows] or rest
    if len(rest) > 1 and rest[0].header is None:
        spans = {str(number) for number in range(len(classes))}
        rest = [column for column in rest if column.values in (spans, set(map(plain, classes)))]
    if len(rest) == 1 and not likely:
        return _read_labels(table, columns, rest[0])._replace(is_inferred=True)
    raise AlexNetError(
        f"Cannot tell which column of {table} has the classes, of {some(map(str, likely or columns), 12)}. "
        "Name it with --label-column, and the files' with --file-column if need be."
    )


def split_column(table: File, columns: list[Column]) -> list[str | None] | None:
    """Returns each line's split, or None if no column holds splits."""
    is_one_hot = _one_hot(table, columns) is not None  # then `train` is a class
    for column in (c for c in columns if not (is_one_hot and c.is_called("train|test|valid"))):
        if splits := _splits_in(column):
            return [splits.get(cell) for cell in column.cells]
        is_set = column.is_called(".*set|usage") and any(map(split_name, column.values))
        if is_set or (column.values and column.is_called(".*split|partition")):
            raise AlexNetError(f"Column {column} of {table} has other values than train, val and test. Correct it.")
    return None


def subject_column(table: File, columns: list[Column], flag: str | None) -> Column | None:
    """Finds the column of subjects. Of nested ones, such as patients and their lesions, it takes the widest."""
    if flag:
        return None if flag == "none" else next((c for c in columns if c.is_flagged(flag)), None)
    likely = [column for column in columns if column.is_called(_SUBJECT) and 1 < len(column.values) < len(column.cells)]
    widest = next((column for column in likely if all(_determines(other, column) for other in likely)), None)
    if likely and not widest:
        raise AlexNetError(f"In {table}, {some(map(str, likely))} may each be the subject. Give --group-by.")
    return widest


def _flagged_column(table: File, columns: list[Column], flag: str, value: str) -> Column:
    if same := [column for column in columns if column.is_flagged(value)]:
        return max(same, key=lambda column: (column.header == value, str(column.number) != value))
    raise AlexNetError(f"{table} has no column '{value}' for {flag}. It has {some(map(str, columns), 12)}.")


def _splits_in(column: Column) -> dict[str, str]:
    """Returns the split that each cell means, or nothing if some cell means no split."""
    cells = {cell for cell in set(column.cells) if not means_no_label(cell) and cell.lower() != "unassigned"}
    named = split_name(column.header or "")
    is_flag = named and named.split in SPLIT_NAMES and set(named.rest) <= {"is"}
    if named and is_flag and all(plain(cell).lower() in _TRUE | _FALSE for cell in cells):
        other = "test" if named.split == "train" else "train"  # as fastai's is_valid
        return {cell: named.split if plain(cell).lower() in _TRUE else other for cell in cells}
    names = {} if column.is_called(LABEL) else {c: split_name(c.replace("trainval", "train")) for c in [*cells][:12]}
    splits = {cell: name.split for cell, name in names.items() if name and set(name.rest) <= {"public", "private"}}
    return splits if splits.keys() == cells and set(splits.values()) <= SPLIT_NAMES.keys() else {}


def _read_labels(table: File, columns: list[Column], column: Column) -> LabelColumn:
    if not column.values:
        raise AlexNetError(f"Column {column} of {table} is empty. Fill it, or name another with --label-column.")
    # A second label that was not quoted spills into a column with no header. Kaggle separates tags by spaces.
    spill = [c.cells for c in columns if (c.number, c.header) == (column.number + 1, "") and c.values & column.values]
    parse = cache(lambda cell: tuple(cell.split()) if column.is_called("tags") and " " in cell else _labels_in(cell))
    labels = [sum(map(parse, cells), ()) for cells in zip(column.cells, *spill, strict=True)]
    return LabelColumn(labels, f"column {column}", column)


def _labels_in(cell: str) -> tuple[str, ...]:
    """Returns a cell's labels. Tools that allow several labels write a list, even for one."""
    if re.fullmatch(r"\[.*\]|\{.*\}", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                value = parse(cell)
                items = value.get("choices", [cell]) if isinstance(value, dict) else value
                return tuple(dict.fromkeys(plain(str(item)) for item in items))
    return () if means_no_label(cell) else (plain(cell),)


def _one_hot(table: File, columns: list[Column]) -> LabelColumn | None:
    """Reads one-hot labels: a column of 0 and 1 for each class, as Roboflow writes."""
    binary = [c for c in columns if c.header and c.values and {v.lower() for v in c.values} <= _TRUE | _FALSE]
    named = [column for column in columns if column.is_called(LABEL)]
    if table.stem != "_classes" and (len(named) == 1 or any(column not in binary for column in named)):
        return None
    for candidates in (binary, [column for column in binary if not column.is_called(_NO_LABEL)]):
        labels: list[tuple[str, ...]] = [() for _ in candidates[0].cells] if candidates else []
        for column in candidates:
            ones = {cell for cell in set(column.cells) if plain(cell).lower() in _TRUE}
            for row in (row for row, cell in enumerate(column.cells) if cell in ones):
                labels[row] += (plain(column.header or ""),)
        if len(candidates) > 1 and (
            table.stem == "_classes" or sum(len(row) == 1 for row in labels) > 0.9 * len(labels)
        ):
            labels = [tuple(label for label in row if not means_no_label(label)) for row in labels]
            return LabelColumn(labels, f"the one-hot columns {some(map(str, candidates), 12)}")
    return None


def _determines(finer: Column, coarser: Column) -> bool:
    """True if lines that are equal in the first column are also equal in the second."""
    pairs = {(one, other) for one, other in zip(finer.cells, coarser.cells, strict=True) if one and other}
    return len(pairs) == len(dict(pairs))
