"""Whether two files speak of the same classes."""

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
