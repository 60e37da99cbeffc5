"""The files near the images that may be tables about them, and their cells as text."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from alexnet_cupy.errors import AlexNetError, one_line, requiring_extra
from alexnet_cupy.pipelines.sources.names import is_annotations, split_name, words
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.tree import Folder

Rows = list[list[str]]

_UNREAD_FORMATS = {"mat": "MATLAB", "xlsx?|ods": "spreadsheet", "np[yz]": "NumPy", "pkl": "pickle", "dcm": "DICOM"}
_TABLES = r"(?!(skipped|copies)\.csv).*\.([ct]sv|jsonl|ndjson|mat|xlsx?|ods)|metadata\.parquet|labels\.json"
_TABLE_FOLDERS = (
    r"meta(data)?|ann|anno\w*|labels?|(ground)?truth|\w*splits?|\w*lists?|partitions?|(image)?sets|csvs?|txt"
)
_FILLER = r"lists?|ids?|labels?|anno\w*|ind\w*|idx|names?|and|images?|imgs?|data|sets?|files?|fold"
_SPLITS = r"((train(ing)?|val(id|idation)?|test(ing)?|dev|eval)(list)?)+"
_MOST_LISTS = 120  # more than that are one for each image


def find_label_files(folders: Iterable[Folder], apart_from: File | None) -> list[File]:
    """In these folders, and in those like `meta/` within them. A file's content decides whether it is one."""
    found: dict[str, File] = {}
    for folder in folders:
        aside = [f for f in folder.folders if re.fullmatch(_TABLE_FOLDERS, ["", *words(f.name)][-1])]
        for place in (folder, *(inner for own in aside for inner in own.walk())):
            lists = [f for f in place.files_named(r".*\.txt") if split_name(f.stem) or is_annotations(f.stem)]
            lists += filter(is_named_for_splits, place.files_named(r".*\.(txt|lst|json|np[yz]|pkl)"))
            for file in place.files_named(_TABLES) + lists * (len(lists) <= _MOST_LISTS):
                found[os.path.abspath(str(file))] = file  # noqa: PTH100 (Path's own keeps "..")
    return [file for path, file in found.items() if path != os.path.abspath(str(apart_from))]  # noqa: PTH100


def is_named_for_splits(file: File) -> bool:
    """Such as `TestImages.txt` or `split_pets.json`, but not `training_log.csv`."""
    own = [word for word in words(file.stem) if not re.fullmatch(_FILLER, word)]
    is_plain = bool(own) and all(re.fullmatch(_SPLITS, word) for word in own)
    return is_plain or any(re.fullmatch("splits?|partitions?", word) for word in own)


def is_named_for_labels(file: File) -> bool:
    return any(re.fullmatch("labels?|annotations?|metadata|solutions?|answers|truth|gt", w) for w in words(file.stem))


def unread_format(file: File) -> str | None:
    return next((f"a {kind} file" for own, kind in _UNREAD_FORMATS.items() if re.fullmatch(own, file.extension)), None)


def read_rows(file: File) -> Rows:
    """From CSV, TSV, JSON Lines, parquet or lines parted by spaces. Without empty rows and trailing empty cells."""
    if kind := unread_format(file):
        raise AlexNetError(f"{file} is {kind}, which is not read. Export it as a CSV table with the files' names.")
    try:
        rows = _from_records(_read_parquet(file)) if file.extension == "parquet" else _from_text(_read_text(file))
    except (csv.Error, ValueError, OSError, RecursionError) as error:
        raise AlexNetError(f"{file} cannot be read as a table ({one_line(error)}). Correct it.") from error
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _read_text(file: File) -> str:
    with suppress(UnicodeError):
        if "\0" not in (text := file.read().decode("utf-8-sig")):  # UTF-16 has those
            return text
    raise AlexNetError(f'{file} is not text in UTF-8. Save it again as such: in a spreadsheet, as "CSV UTF-8".')


def _read_parquet(file: File) -> list[Any]:
    with requiring_extra("parquet", f"Reading {file}"):
        from pyarrow import parquet
    return list(parquet.ParquetFile(io.BytesIO(file.read())).read().to_pylist())


def _from_text(text: str) -> Rows:
    lines = [line.strip(" ") for line in re.split(r"\r\n?|\n", text) if line.strip()]
    if re.match(r'\s*\[\s*(\{\s*)?"', text):
        return _from_records([{"file": own} if isinstance(own, str) else own for own in json.loads(text)])
    if re.match(r'\s*\{\s*"', text):
        return _from_records(json.loads("[" + ",\n".join(lines) + "]"))
    counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in "\t;,"}
    if counts[delimiter := max(counts, key=counts.__getitem__)] <= len(lines) / 2:
        return _from_spaces([line.strip() for line in lines])
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _from_records(records: Sequence[Any]) -> Rows:
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("not every row is an object")
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > 10_000:
        raise ValueError("it has more than 10,000 columns")
    return [keys, *([_as_cell(record.get(key)) for key in keys] for record in records)]


def _as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).replace("\0", "").strip()


def _from_spaces(lines: list[str]) -> Rows:
    """File names and class names may hold spaces themselves, so a line is cut further only if all cut alike."""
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
