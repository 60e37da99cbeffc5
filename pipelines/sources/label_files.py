"""Finds the files that may be tables about the images, and parses them into cells of text."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from alexnet_cupy.errors import AlexNetError, one_line, requiring_extra
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, is_annotations, split_name, words
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import ImageTable
from alexnet_cupy.pipelines.sources.tree import Folder

Cells = list[list[str]]  # line by line

_UNSUPPORTED = {"mat": "MATLAB", "xlsx?|ods": "spreadsheet", "np[yz]": "NumPy", "pkl": "pickle", "dcm": "DICOM"}
_TABLES = r"(?!(skipped|copies)\.csv).*\.([ct]sv|jsonl|ndjson|mat|xlsx?|ods)|metadata\.parquet|labels\.json"
_TABLE_FOLDERS = (
    r"meta(data)?|ann|anno\w*|labels?|(ground)?truth|\w*splits?|\w*lists?|partitions?|(image)?sets|csvs?|txt"
)
_FILLER = r"lists?|ids?|labels?|anno\w*|ind\w*|idx|names?|and|images?|imgs?|data|sets?|files?|fold"
_SPLITS = r"((train(ing)?|val(id|idation)?|test(ing)?|dev|eval)(list)?)+"
_MAX_LISTS = 120  # a folder with more has one annotation file for each image
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 4_000_000, 10_000, 20_000_000


def find_label_files(folders: Iterable[Folder], apart_from: File | None, table: ImageTable) -> list[File]:
    """Returns the candidates in these folders and in subfolders like `meta/`. Their content decides later."""
    found: dict[str, File] = {}
    for folder in folders:
        aside = [f for f in folder.folders if re.fullmatch(_TABLE_FOLDERS, ["", *words(f.name)][-1])]
        for place in (folder, *(inner for subfolder in aside for inner in subfolder.walk())):
            lists = [f for f in place.files_named(r".*\.txt") if split_name(f.stem) or is_annotations(f.stem)]
            lists += filter(is_named_for_splits, place.files_named(r".*\.(txt|lst|json|np[yz]|pkl)"))
            for file in place.files_named(_TABLES) + (lists if len(lists) <= _MAX_LISTS else []):
                found[os.path.abspath(str(file))] = file  # noqa: PTH100 (Path.absolute keeps "..")
    files = [file for path, file in found.items() if path != os.path.abspath(str(apart_from))]  # noqa: PTH100
    unread = [file for file in files if unsupported_format(file) and not is_named_for_splits(file)]
    side_files = _side_files(unread, table) if unread else set()
    return [file for file in files if file not in side_files]


def _side_files(files: list[File], table: ImageTable) -> set[File]:
    """Finds those that come one for each photo or class: named as a photo, or alike but for a class or a number."""
    stems, classes = {row.file.stem for row in table.rows}, table.classes()
    varying = re.compile("|".join([*map(re.escape, sorted(classes, key=len, reverse=True)), r"\d+"]), re.IGNORECASE)
    counts = Counter(shapes := [varying.sub("", file.name) for file in files])
    is_series = [counts[shape] >= max(len(classes) / 2, 2) for shape in shapes]
    return {file for file, in_series in zip(files, is_series, strict=True) if in_series or file.stem in stems}


def is_named_for_splits(file: File) -> bool:
    """True of `TestImages.txt` and `split_pets.json`, but not of `training_log.csv`."""
    parts = [word for word in words(file.stem) if not re.fullmatch(_FILLER, word)]
    is_plain = bool(parts) and all(re.fullmatch(_SPLITS, word) for word in parts)
    return is_plain or any(re.fullmatch("splits?|partitions?", word) for word in parts)


def is_named_for_labels(file: File) -> bool:
    return any(re.fullmatch("labels?|annotations?|metadata|solutions?|answers|truth|gt", w) for w in words(file.stem))


def split_of_file(file: File) -> str | None:
    """Returns the split that a file like `vallist.txt` is named after. CelebA's `list_eval_partition` has all."""
    name = split_name(file.stem.replace("list", " "))
    return name.split if name and name.split in SPLIT_NAMES and "partition" not in name.rest else None


def are_companions(first: File, second: File) -> bool:
    """True if the names differ only in their split, as `breed_train.csv` and `breed_val.csv` do."""
    one, other = split_name(first.stem), split_name(second.stem)
    return bool(one and other and one.rest == other.rest and one.split != other.split)


def unsupported_format(file: File) -> str | None:
    return next(
        (f"a {kind} file" for pattern, kind in _UNSUPPORTED.items() if re.fullmatch(pattern, file.extension)), None
    )


def read_cells(file: File) -> Cells:
    """Parses CSV, TSV, JSON, parquet or space-separated text. Drops empty rows and trailing empty cells."""
    if kind := unsupported_format(file):
        raise AlexNetError(f"{file} is {kind}, which is not read. Export it as a CSV table with the files' names.")
    try:
        rows = _from_records(_read_parquet(file)) if file.extension == "parquet" else _from_text(file.text())
        for row in rows:
            while row and not row[-1]:
                row.pop()
        rows = [row for row in rows if row]
        _require_size(len(rows), max(map(len, rows), default=0))
    except (csv.Error, ValueError, OSError, RecursionError) as error:
        raise AlexNetError(f"{file} cannot be read as a table ({one_line(error)}). Correct it.") from error
    return rows


def _require_size(rows: int, columns: int, cells: int = 0) -> None:
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS or max(rows * columns, cells) > _MAX_CELLS:
        raise ValueError(f"the limits are {_MAX_ROWS:,} rows, {_MAX_COLUMNS:,} columns and {_MAX_CELLS:,} cells")


def _read_parquet(file: File) -> list[Any]:
    with requiring_extra("parquet", f"Reading {file}"):
        from pyarrow import parquet
    table = parquet.ParquetFile(io.BytesIO(file.read()))
    _require_size(table.metadata.num_rows, table.metadata.num_columns)
    return list(table.read().to_pylist())


def _from_text(text: str) -> Cells:
    """Counts before it parses, since a cell takes far more memory than its text."""
    lines = max(map(text.count, "\r\n"))
    if start := re.match(r'\s*(\[\s*\{?|\{)\s*"', text):
        _require_size(max(lines, *map(text.count, "[{")), 0, text.count(","))
        items = json.loads(text if "[" in start[0] else "[" + ",\n".join(_lines(text)) + "]")
        return _from_records([{"file": item} if isinstance(item, str) else item for item in items])
    delimiter = _delimiter(text[:100_000])
    _require_size(lines, 0, lines + text.count(delimiter))
    _require_size(0, max((line.count(delimiter) for line in _lines(text)), default=0))
    if delimiter == " ":
        return _from_spaces(list(_lines(text)))
    return [[cell.strip() for cell in row] for row in _parse(text, delimiter)]


def _delimiter(sample: str) -> str:
    """Of the marks that cut most rows, takes the one that explains the quotes, or else cuts the most."""
    misfits = {" ": (len(sample) + 1, 0.0)}
    for mark in "\t;,":
        rows = [row for row in _parse(sample, mark) if row not in ([], [""])]
        if 2 * (cut := sum(len(row) > 1 for row in rows)) > len(rows):
            misfits[mark] = sum(cell.count('"') for row in rows for cell in row), -cut / len(rows)
    return min(misfits, key=misfits.__getitem__)


def _parse(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def _lines(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, io.StringIO(text, newline=None)))


def _from_records(records: Sequence[Any]) -> Cells:
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("not every row is an object")
    keys = list(dict.fromkeys(key for record in records for key in record))
    _require_size(len(records), len(keys))
    return [keys, *([_as_cell(record.get(key)) for key in keys] for record in records)]


def _as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).replace("\0", "").strip()


def _from_spaces(lines: list[str]) -> Cells:
    """Names may contain spaces, so a line is cut only once, unless numbers or a header show more columns."""
    rows = [_name_and_rest(line) for line in lines]
    cut = [row[:1] + " ".join(row[1:]).split() for row in rows]
    are_numbers = all(re.fullmatch(r"-?[\d.]+", cell) for row in cut[1:] for cell in row[1:])
    has_header = len(set(map(len, cut))) == 1 and bool({"label", "class"} & set(map(str.lower, cut[0])))
    return cut if are_numbers or (has_header and "." not in cut[0][0]) else rows


def _name_and_rest(line: str) -> list[str]:
    if re.fullmatch(r".+\.(jpe?g|png)", line, re.IGNORECASE) and line.count(".") == 1:
        return [line]
    cells = re.fullmatch(r"(.+?\.[a-zA-Z]{3,4})\s+(.+)", line)
    return [cell.strip('"') for cell in (cells.groups() if cells else line.split(maxsplit=1))]
