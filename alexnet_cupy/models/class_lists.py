"""Whether two files speak of the same classes, and what to call those in a picture."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize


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
