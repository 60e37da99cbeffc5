"""A validation split for a source that has none. Its images are given by their places among the samples."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from alexnet_cupy.pipelines.sources.source import Sample

DEFAULT_FRACTION = 0.1
_SEED = 0


def hold_out(
    samples: list[Sample], fraction: float, groups: Iterable[Sequence[int]] = (), dropped: Collection[int] = ()
) -> set[int]:
    """The same fraction of each class: at least one image, never the last, and a group whole or not at all."""
    members: defaultdict[str, list[int]] = defaultdict(list)
    for place, sample in enumerate(samples):
        if place not in dropped:
            members[sample.key].append(place)
    for places in members.values():
        places.sort(key=lambda place: _lot(samples[place]))
    due = {key: min(max(round(fraction * len(own)), 1), len(own) - 1) for key, own in members.items()}
    held = {place for key, places in members.items() for place in places[: due[key]]}
    kept = ([place for place in group if place not in dropped] for group in groups)
    group_of = {place: group for group in kept for place in group}
    if all((place in held) == (group[0] in held) for place, group in group_of.items()):
        return held

    drawn, taken, tried = set[int](), Counter[str](), set[int]()

    def take(place: int, most: dict[str, int]) -> None:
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
    all_but_one = {key: len(places) - 1 for key, places in members.items()}
    for key, places in members.items():
        for place in places:
            if taken[key]:
                break
            take(place, all_but_one)
    return drawn


def _lot(sample: Sample) -> bytes:
    """Drawn from the name, so that adding photos later moves few of the others across the split."""
    return hashlib.sha256(ascii((_SEED, sample.key, sample.file.name)).encode()).digest()
