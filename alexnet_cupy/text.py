"""Helpers for text that people read or type: decoding, escaping, listing and comparing names, and writing sizes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from unicodedata import normalize

from alexnet_cupy.errors import AlexNetError


def decoded(data: bytes, file: object) -> str:
    """Returns the text of a user's file. Only UTF-8 is read, since a guess at another encoding could change a name."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        remedy = 'Save it again as such: in a spreadsheet, as "CSV UTF-8".'
        raise AlexNetError(f"{file} is not text in UTF-8. {remedy}") from error


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot send commands to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def storable(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, as the project's files store them."""
    return text.encode(errors="backslashreplace").decode()


def composed(text: str) -> str:
    """Returns the Unicode NFC form. macOS writes "é" as an "e" and a separate accent."""
    return normalize("NFC", text)


def some(names: Iterable[str], shown: int = 5) -> str:
    """Lists the first few names, and counts the rest."""
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown:,} more" if len(listed) > shown else "")


def in_units(size: int) -> str:
    """Returns a number of bytes as, for example, "131.7 kB"."""
    power = min((len(str(size)) - 1) // 3, 5)
    return f"{size / 1000**power:,.1f} {' kMGTP'[power]}B" if power else f"{size} bytes"


def class_order(classes: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Returns the index in `classes` of each of the `wanted` classes, or None if they are not the same classes."""
    if list(classes) == list(wanted):
        return list(range(len(classes)))
    index_of = {composed(key): index for index, key in enumerate(classes)}
    if len(index_of) == len(classes) and sorted(index_of) == sorted(map(composed, wanted)):
        return [index_of[composed(key)] for key in wanted]
    return None


def describe_difference(first: Sequence[str], second: Sequence[str]) -> str:
    counts = f"{len(first):,} and {len(second):,}"
    strays = sorted(set(first) ^ set(second))
    return f"{counts}; only the {'first' if strays[0] in first else 'second'} has '{strays[0]}'" if strays else counts


def short_names(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """Shortens "tench, Tinca tinca" to "tench". A folder's name stays whole, as does a name that would clash."""
    firsts = [name if name == key else name.partition(", ")[0] for key, name in zip(keys, names, strict=True)]
    counts = Counter(firsts)
    return [first if counts[first] == 1 else name for first, name in zip(firsts, names, strict=True)]


def find_class(requested: str, keys: Sequence[str], names: Sequence[str]) -> int:
    """Finds a class by its key, its name or one of its synonyms, ignoring case."""
    if storable(requested) in keys:
        return keys.index(storable(requested))
    wanted = _plain(requested)
    spellings = [set(map(_plain, (key, name, *name.split(", ")))) for key, name in zip(keys, names, strict=True)]
    labels = [label for label, of_class in enumerate(spellings) if wanted in of_class]
    if len(labels) > 1:
        choices = some(f"{keys[label]} ({names[label]})" for label in labels)
        raise AlexNetError(f"Several classes are called '{requested}'. Give one's key: {choices}.")
    if not labels:
        known = sorted(set().union(*spellings))
        near = [spelling for spelling in known if wanted in spelling.split()] or get_close_matches(wanted, known)
        remedy = f"The nearest are: {some(near)}" if near else f"It has: {some(names, 10)}"
        raise AlexNetError(f"The net has no class '{requested}'. {remedy}.")
    return labels[0]


def _plain(name: str) -> str:
    return composed(storable(name)).casefold()
