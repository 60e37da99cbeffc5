"""Names of files and classes: keeping them as text wherever they are written, and comparing lists of them."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize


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


def class_order(own: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each of the `wanted` classes stands among `own`. None unless they are the same classes."""
    if list(own) == list(wanted):
        return list(range(len(own)))
    own, wanted = ([normalize("NFC", key) for key in keys] for keys in (own, wanted))  # macOS takes accents apart
    places = {key: place for place, key in enumerate(own)}
    if len(places) == len(own) and sorted(own) == sorted(wanted):
        return [places[key] for key in wanted]
    return None


def describe_difference(first: Sequence[str], second: Sequence[str]) -> str:
    counts = f"{len(first):,} and {len(second):,}"
    strays = sorted(set(first) ^ set(second))
    return f"{counts}; only the {'first' if strays[0] in first else 'second'} has '{strays[0]}'" if strays else counts


def short_names(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """ImageNet's names run on: "tench, Tinca tinca". A folder's stays whole, as does one that would be another's."""
    firsts = [name if name == key else name.partition(", ")[0] for key, name in zip(keys, names, strict=True)]
    counts = Counter(firsts)
    return [first if counts[first] == 1 else name for first, name in zip(firsts, names, strict=True)]
