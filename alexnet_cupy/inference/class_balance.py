"""Uneven classes, where the plain error says little about the rare ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int32]

UNEVEN_RATIO = 2
"""Of the largest class to the smallest. ILSVRC-2012's is 1.8."""


def are_uneven(labels: Labels) -> bool:
    counts = np.unique_counts(labels).counts
    return bool(counts.max() > UNEVEN_RATIO * counts.min())


def describe_unevenness(labels: Labels, names: Sequence[str]) -> str:
    present, counts = np.unique_counts(labels)
    most, fewest = (f"{counts[place]:,} of '{names[present[place]]}'" for place in (counts.argmax(), counts.argmin()))
    return f"The classes are uneven: the training images have {most} and {fewest}."


def mean_class_error(labels: Labels, missed_labels: Sequence[int]) -> float:
    """Each class that has images counts the same."""
    counts = np.bincount(labels)
    misses = np.bincount(np.array(missed_labels, np.int64), minlength=len(counts))
    return float(np.mean(misses[counts > 0] / counts[counts > 0]))
