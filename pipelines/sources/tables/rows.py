"""A table's cells as text, from CSV, TSV, JSON Lines, parquet or lines parted by spaces."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import needing
from alexnet_cupy.pipelines.sources.files import File

Rows = list[list[str]]


def read_rows(file: File) -> Rows:
    """Without empty rows and trailing empty cells."""
    try:
        rows = _from_records(_read_parquet(file)) if file.extension == "parquet" else _from_text(_read_text(file))
    except (csv.Error, ValueError, OSError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise AlexNetError(f"{file} cannot be read as a table ({reason}). Correct it.") from error
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _read_text(file: File) -> str:
    try:
        text = file.read().decode("utf-8-sig")
        if "\0" in text:  # as in UTF-16
            raise UnicodeError
    except UnicodeError as error:
        raise AlexNetError(
            f'{file} is not text in UTF-8. Save it again in that encoding: in a spreadsheet, as "CSV UTF-8".'
        ) from error
    return text


def _read_parquet(file: File) -> list[Any]:
    with needing("parquet", f"Reading {file}"):
        from pyarrow import parquet
    return list(parquet.ParquetFile(io.BytesIO(file.read())).read().to_pylist())


def _from_text(text: str) -> Rows:
    lines = [line.strip(" ") for line in re.split(r"\r\n?|\n", text) if line.strip()]
    if re.match(r'\s*\[\s*\{\s*"', text):
        return _from_records(json.loads(text))
    if re.match(r'\s*\{\s*"', text):
        return _from_records([_parse_line(line, number) for number, line in enumerate(lines, 1)])
    counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in "\t;,"}
    if counts[delimiter := max(counts, key=counts.__getitem__)] <= len(lines) / 2:
        return _from_spaces([line.strip() for line in lines])
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _parse_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"row {number} is not JSON: {error.msg}") from error


def _from_records(records: Sequence[Any]) -> Rows:
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("not every row is an object")
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > 10_000:
        raise ValueError("it has more than 10,000 columns")
    return [keys, *([_as_cell(record.get(key)) for key in keys] for record in records)]


def _as_cell(value: Any) -> str:
    return (
        ""
        if value is None
        else json.dumps(value, default=str)
        if isinstance(value, list | dict)
        else str(value).replace("\0", "").strip()
    )


def _from_spaces(lines: list[str]) -> Rows:
    """File names and class names may hold spaces themselves, so a line is cut further only if all cut alike."""
    rows = [_name_and_rest(line) for line in lines]
    cut = [row[:1] + " ".join(row[1:]).split() for row in rows]
    are_numbers = all(re.fullmatch(r"-?[\d.]+", cell) for row in cut[1:] for cell in row[1:])
    has_header = len({len(row) for row in cut}) == 1 and any(
        re.fullmatch("label|class", c, re.IGNORECASE) for c in cut[0]
    )
    return cut if are_numbers or (has_header and "." not in cut[0][0]) else rows


def _name_and_rest(line: str) -> list[str]:
    if re.fullmatch(r".+\.(jpe?g|png)", line, re.IGNORECASE) and line.count(".") == 1:
        return [line]
    cells = re.fullmatch(r"(.+?\.[a-zA-Z]{3,4})\s+(.+)", line)
    return [cell.strip('"') for cell in (cells.groups() if cells else line.split(maxsplit=1))]
