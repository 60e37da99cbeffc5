"""`import --classes`: the names of a net's outputs, as lines of text, as JSON or as a Python literal."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.text import decoded

MAX_FILE_BYTES, MAX_PYTHON_BYTES = 10_000_000, 2_000_000  # Python's parser needs up to 400 times the memory

_LITERAL = re.compile(r"""\s*(#.*\n\s*)*(\w+\s*=\s*)?(?P<value>(\{|[\[(]\s*["'\[(])(?s:.*))""")
_NUMBERED = (r"(?P<number>\d{1,9})[\s,:;.)]+(?P<name>.+)", r"(?P<name>.+?)[\s,:;]+(?P<number>\d{1,9})")


def read_classes(path: Path) -> list[tuple[str, str]]:
    """Returns the key and the readable name of each output, in order."""
    if not path.is_file():
        raise AlexNetError(f"There is no list of classes at {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise AlexNetError(f"{path} is not a text file of at most {MAX_FILE_BYTES / 1e6:.0f} MB. Check the path.")
    text = decoded(path.read_bytes(), path)
    try:
        entries = _from_literal(literal["value"]) if (literal := _LITERAL.match(text)) else _from_lines(text)
        if any("\0" in entry for entry in entries):
            raise ValueError("a name has a zero byte, which text in UTF-8 has not")
    except (ValueError, csv.Error) as error:
        raise AlexNetError(f"{path} is not a list of classes: {error}. Give a name on each line.") from error
    matches = [re.fullmatch(r"(n\d{8})[\s,:;]+(.+)", entry) for entry in entries]
    return [(m[1], _unquoted(m[2])) if m else (entry, entry) for entry, m in zip(entries, matches, strict=True)]


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
    lines = [",".join(next(csv.reader([line]))).rstrip(",;") for line in lines]  # without a spreadsheet's quotes
    if all(line.startswith("- ") for line in lines):
        lines = [line[2:] for line in lines]
    has_header = len(lines) > 2 and not re.search(r"\d", lines[0])
    return [_unquoted(name) for name in _unnumbered(lines[has_header:]) or lines]


def _unnumbered(lines: Sequence[str]) -> list[str] | None:
    """Returns the names in the order of their numbers, or None unless every line has a number beside its name."""
    for pattern in _NUMBERED:
        found = [match for line in lines if (match := re.fullmatch(pattern, line))]
        names = {int(match["number"]): match["name"] for match in found}
        # In "grade 1" or "2 stars" the number belongs to the name. A few names may repeat, as ImageNet's "crane" does.
        is_a_count = len(set(names.values())) > 0.9 * len(names) or (pattern is _NUMBERED[0] and 0 in names)
        if len(names) == len(lines) and is_a_count:
            with suppress(ValueError):
                return _in_order(names)
    return None


def _from_literal(text: str) -> list[str]:
    value = _parse(text)
    value = value.get("id2label", value) if isinstance(value, dict) else value  # Hugging Face's config.json
    if isinstance(value, dict) and all(str(key).isdecimal() for key in value):
        value = _in_order({int(key): name for key, name in value.items()})
    elif isinstance(value, dict) and all(isinstance(number, int) for number in value.values()):
        value = _in_order({number: name for name, number in value.items()})  # torchvision's class_to_idx
    elif isinstance(value, dict) and all(re.fullmatch(r"n\d{8}", str(key)) for key in value):
        value = list(value.items())
    if not isinstance(value, list | tuple):
        raise ValueError("it does not number its names")
    return [_as_line(entry) for entry in value]


def _parse(text: str) -> Any:
    """Parses JSON or a Python literal. Neither parser runs any code."""
    is_short = len(text) <= MAX_PYTHON_BYTES
    for parse in (json.loads, ast.literal_eval) if is_short else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text)
    limit = f"it is not JSON, and Python may have at most {MAX_PYTHON_BYTES / 1e6:.0f} MB"
    raise ValueError("it starts as JSON or Python does, but is neither" if is_short else limit)


def _as_line(entry: Any) -> str:
    """Returns an entry as a line. It is a name, or a wnid and a name as in `imagenet_class_index.json`."""
    parts = entry if isinstance(entry, list | tuple) else [entry]
    if not (parts and all(isinstance(part, str) and part.strip() for part in parts)):
        raise ValueError(f"{str(entry)[:50]} is not a name")
    return ", ".join(part.strip() for part in parts)


def _in_order(names: dict[int, Any]) -> list[Any]:
    if sorted(names) not in (list(range(len(names))), list(range(1, len(names) + 1))):
        raise ValueError("its numbers do not count up from 0")
    return [names[number] for number in sorted(names)]


def _unquoted(name: str) -> str:
    return match[2] if (match := re.fullmatch(r"""(["'])(.+)\1,?""", name.strip())) else name.strip()
