"""Which of a table's columns holds the classes. Its header or the training classes must show it."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, plain_split
from alexnet_cupy.pipelines.sources.tables.columns import Column, by_flag, listed
from alexnet_cupy.pipelines.sources.tables.image_index import plain

_FORM = "(id|idx|index|names?|str|text|number|num|code)?"
_LABEL = f"(true|groundtruth|gt|image|img)?(labels?|class|classes|classification|category|target|choice|truth){_FORM}"
_PERHAPS_LABEL = f"(?!pred).*(labels?|class|category|species|breed|diagnosis){_FORM}|dx|kind|tags?|y|predictionstring"
_NO_LABEL = (
    "unnamed|.*(fold|split|width|height|path|url|hash|date|timestamp|score|confidence).*|(guess|probability|pred).*"
    "|id|idx|index|row|set|subset|is(valid|val|train|training|test)|[xy](min|max)|size|text|caption|prompt|notes?"
    "|comments?|description|annotator|source|licen[cs]e|patient(id)?|group(id)?|(image|img|file)(id|name)?"
)
_TRUE, _FALSE = {"1", "true"}, {"0", "false"}


class LabelColumn(NamedTuple):
    labels: Sequence[tuple[str, ...]]
    """Each row's. It should have one."""
    description: str
    is_called_label: bool = True
    bare_header: str | None = None
    """Its header, if only the lack of any other column speaks for it."""


def label_column(table: File, columns: list[Column], classes: Sequence[str], flag: str | None) -> LabelColumn:
    """`columns` are all but the files'."""
    if flag:
        return _read(table, by_flag(table, columns, "--label-column", flag))
    if one_hot := _one_hot(table, columns):
        return one_hot
    known = {plain(key) for key in classes if not key.isdecimal()}
    named = [column for column in columns if column.is_called(_LABEL)]
    fitting = [c for c in columns if 2 * sum(plain(cell) in known for cell in c.cells) > len(c.cells)] if known else []
    fitting = [column for column in fitting if not column.is_called("(guess|pred).*")]
    likely = [column for column in named if column in fitting] or named + fitting
    if all(column.is_called("category.*") and column not in fitting for column in likely):
        likely = [column for column in columns if column.is_called(_PERHAPS_LABEL)]
    if likely and all(_divide_alike(likely[0], column) for column in likely[1:]):
        return _read(
            table, min(likely, key=lambda column: all(map(str.isdecimal, column.values)))
        )  # names before numbers

    rest = [c for c in columns if c.values and not (c.is_called(_NO_LABEL) or split_column([c]))]
    rest = [column for column in rest if not column.counts_rows] or rest
    if len(rest) > 1 and rest[0].header is None:
        spans = {str(number) for number in range(len(classes))}
        rest = [column for column in rest if column.values in (spans, set(map(plain, classes)))]
    if len(rest) == 1 and not likely:
        return _read(table, rest[0])._replace(bare_header=rest[0].header)
    raise AlexNetError(
        f"Cannot tell which column of {table} has the classes: it has {listed(likely or columns)} beside the files. "
        "Name it with --label-column, and the files' with --file-column if need be."
    )


def split_column(columns: list[Column]) -> tuple[Column, dict[str, str | None]] | None:
    """With the split that each of its cells means."""
    for column in columns:
        values = {value.lower() for value in column.values} - {"unassigned"}
        if column.is_called("is(val|valid)") and values <= _TRUE | _FALSE:  # fastai's
            return column, {cell: "val" if plain(cell).lower() in _TRUE else "train" for cell in set(column.cells)}
        if values and not column.is_called(_LABEL) and all(plain_split(value) in SPLIT_NAMES for value in values):
            return column, {cell: plain_split(cell) for cell in set(column.cells)}
    return None


def _read(table: File, column: Column) -> LabelColumn:
    if not column.values:
        raise AlexNetError(f"Column {column} of {table} is empty. Fill it, or name another with --label-column.")
    labels = {cell: _labels_in(cell) for cell in set(column.cells)}
    return LabelColumn([labels[cell] for cell in column.cells], f"column {column}", column.is_called("labels?"))


def _labels_in(cell: str) -> tuple[str, ...]:
    """Tools that allow several labels write a list, even of one."""
    if re.fullmatch(r"\[.*\]|\{.*\}", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                value = parse(cell)
                items = value.get("choices", [cell]) if isinstance(value, dict) else value
                return tuple(dict.fromkeys(plain(str(item)) for item in items))
    return (plain(cell),) if cell else ()


def _one_hot(table: File, columns: list[Column]) -> LabelColumn | None:
    """A column of 0 and 1 for each class, as Roboflow writes."""
    binary = [c for c in columns if c.header and c.values and {v.lower() for v in c.values} <= _TRUE | _FALSE]
    named = [column for column in columns if column.is_called(_LABEL)]
    if table.stem != "_classes" and (len(named) == 1 or any(column not in binary for column in named)):
        return None
    for own in (binary, [column for column in binary if not column.is_called(_NO_LABEL)]):
        labels: list[tuple[str, ...]] = [() for _ in own[0].cells] if own else []
        for column in own:
            ones = {cell for cell in set(column.cells) if plain(cell).lower() in _TRUE}
            for row in (row for row, cell in enumerate(column.cells) if cell in ones):
                labels[row] += (plain(column.header or ""),)
        if len(own) > 1 and (table.stem == "_classes" or sum(len(row) == 1 for row in labels) > 0.9 * len(labels)):
            return LabelColumn(labels, f"the one-hot columns {listed(own)}")
    return None


def _divide_alike(first: Column, second: Column) -> bool:
    """As a class's number and its name do."""
    return len(set(zip(first.cells, second.cells, strict=True))) == len(set(first.cells)) == len(set(second.cells))
