"""Refuses a class that mostly repeats other classes' photos, such as a folder of favourites. No net can learn it."""

from collections import Counter, defaultdict

from alexnet_cupy.errors import LayoutError
from alexnet_cupy.pipelines.dataset.similarity import Numbers
from alexnet_cupy.text import some

LEAST_REPEATS = 3


class RepeatsError(LayoutError):
    """Each of `ways_out` lists some of the `classes`, without which none repeats."""

    classes: list[str]
    ways_out: list[list[str]]


def require_own_photos(classes: list[str], sizes: Numbers, labels: Numbers, exact: Numbers, alike: Numbers) -> None:
    """`labels` are those of the suspect images. Copies share a number in `exact`, and near duplicates in `alike`."""
    for pictures in (exact, alike):
        repeats = _Repeats(sizes, labels, pictures)
        ways_out = [repeats.way_out(blames_origin) for blames_origin in (False, True)]
        # If they only look alike and no two classes would be left, the task is to tell versions apart, as with blur.
        if ways_out[0] and (pictures is exact or len(classes) - min(map(len, ways_out)) > 1):
            names = some(repr(classes[label]) for label in repeats.repeating(set()))
            advice = "" if pictures is exact else " If they only look alike, give --group-by none."
            error = RepeatsError(
                f"Most photos of {names} are also in another class, and a photo can have only one.{advice}"
            )
            error.classes, error.ways_out = classes, [[classes[label] for label in sorted(way)] for way in ways_out]
            raise error


class _Repeats:
    def __init__(self, sizes: Numbers, labels: Numbers, pictures: Numbers) -> None:
        self._sizes, holders = sizes, defaultdict[int, list[int]](list)
        for picture, label in zip(pictures.tolist(), labels.tolist(), strict=True):
            holders[picture].append(label)
        # For each class, the number of its photos that each set of other classes holds.
        self._shared = defaultdict[int, Counter[frozenset[int]]](Counter)
        for own in holders.values():
            if len(own) <= 3 * len(distinct := frozenset(own)):  # more are a fixed camera's frames, not copies
                for label in own:
                    self._shared[label][distinct - {label}] += 1

    def repeating(self, gone: set[int]) -> list[int]:
        """Returns the classes that still repeat others once these are gone, the smallest first."""
        counts = {c: sum(n for others, n in shared.items() if others - gone) for c, shared in self._shared.items()}
        found = [c for c, n in counts.items() if c not in gone and n >= LEAST_REPEATS and 2 * n > self._sizes[c]]
        return sorted(found, key=lambda label: (self._sizes[label], label))

    def way_out(self, blames_origin: bool) -> set[int]:
        """Leaves out one class after another: the largest that repeats, or the one that the smallest repeats."""
        gone = set[int]()
        while repeating := self.repeating(gone):
            origins = max(self._shared[repeating[0]].items(), key=lambda item: item[1] * bool(item[0] - gone))[0]
            gone |= origins if blames_origin else {repeating[-1]}
        return gone
