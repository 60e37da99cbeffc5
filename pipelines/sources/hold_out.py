"""A validation split for a source that has none."""

import hashlib
from collections import defaultdict

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.source import Sample

DEFAULT_FRACTION = 0.1
_SEED = 0


def hold_out(samples: list[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Take the same fraction of each class: at least one image, and never the last."""
    members: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        members[sample.key].append(sample)
    held: set[Sample] = set()
    for group in members.values():
        count = min(max(round(fraction * len(group)), 1), len(group) - 1)
        held.update(sorted(group, key=_lot)[:count])
    if not held:
        raise AlexNetError("No class has an image to spare for validation. Give each at least two.")
    return [s for s in samples if s not in held], [s for s in samples if s in held]


def _lot(sample: Sample) -> bytes:
    """Drawn from the name, so that adding photos later moves few of the others across the split."""
    return hashlib.sha256(ascii((_SEED, sample.key, sample.file.name)).encode()).digest()
