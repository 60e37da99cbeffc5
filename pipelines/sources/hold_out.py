"""A validation split for a source that has none. Its images are given by their places among the samples."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.source import Sample

DEFAULT_FRACTION = 0.1
_SEED = 0


def hold_out(samples: list[Sample], fraction: float) -> set[int]:
    """Take the same fraction of each class: at least one image, and never the last."""
    held: set[int] = set()
    for places in _in_order_of_lots(samples).values():
        held.update(places[: min(max(round(fraction * len(places)), 1), len(places) - 1)])
    if not held:
        raise AlexNetError("No class has an image to spare for validation. Give each at least two.")
    return held


def keep_together(samples: list[Sample], held: set[int], copies: Iterable[Sequence[int]]) -> set[int]:
    """Draw as many again, but a group of copies whole or not at all. If nothing can be drawn so, `held` stands."""
    group_of = {place: group for group in copies for place in group}
    if all((place in held) == (group[0] in held) for place, group in group_of.items()):
        return held
    members, due = _in_order_of_lots(samples), Counter(samples[place].key for place in held)
    drawn, taken, tried = set[int](), Counter[str](), set[int]()

    def take(place: int, most: Counter[str]) -> None:
        group = group_of.get(place, [place])
        if group[0] not in tried:
            tried.add(group[0])
            counts = Counter(samples[member].key for member in group)
            if all(taken[key] + count <= most[key] for key, count in counts.items()):
                drawn.update(group)
                taken.update(counts)

    for places in members.values():
        for place in places:
            take(place, due)
    # A class whose groups are all larger than its share gives one of them.
    tried = {group_of.get(place, [place])[0] for place in drawn}
    all_but_one = Counter({key: len(places) - 1 for key, places in members.items()})
    for key, places in members.items():
        for place in places:
            if taken[key]:
                break
            take(place, all_but_one)
    return drawn or held


def _in_order_of_lots(samples: list[Sample]) -> dict[str, list[int]]:
    members: defaultdict[str, list[int]] = defaultdict(list)
    for place, sample in enumerate(samples):
        members[sample.key].append(place)
    return {key: sorted(places, key=lambda place: _lot(samples[place])) for key, places in members.items()}


def _lot(sample: Sample) -> bytes:
    """Drawn from the name, so that adding photos later moves few of the others across the split."""
    return hashlib.sha256(ascii((_SEED, sample.key, sample.file.name)).encode()).digest()
