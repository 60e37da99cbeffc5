"""Top-1 and top-5 error (section 2), and the mean error per class for uneven classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Labels = NDArray[np.int32]

UNEVEN_RATIO = 2
"""Classes are uneven above this ratio of the largest to the smallest. ILSVRC-2012's ratio is 1.8."""


def are_uneven(labels: Labels) -> bool:
    counts = np.unique_counts(labels).counts
    return bool(counts.max() > UNEVEN_RATIO * counts.min())


def describe_unevenness(labels: Labels, names: Sequence[str]) -> str:
    present, counts = np.unique_counts(labels)
    most, fewest = (f"{counts[place]:,} of '{names[present[place]]}'" for place in (counts.argmax(), counts.argmin()))
    return f"The classes are uneven: the training images have {most} and {fewest}."


def mean_class_error(labels: Labels, missed_labels: ArrayLike) -> float:
    """Returns the mean of the classes' error rates, over the classes that have images."""
    counts = np.bincount(labels)
    misses = np.bincount(np.array(missed_labels, np.int64), minlength=len(counts))
    return float(np.mean(misses[counts > 0] / counts[counts > 0]))


def top_predictions(probabilities: NDArray[np.float32], count: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Returns each image's likeliest classes and their probabilities. A tie goes to the first, as in training."""
    predictions = argsort_smallest(-probabilities, count)
    return predictions, np.take_along_axis(probabilities, predictions, axis=1)


def argsort_smallest(rows: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Returns the first `count` indices of each row's stable argsort, without sorting the rest."""
    count = min(count, rows.shape[1])
    indices = np.empty((len(rows), count), np.int64)
    for number, row in enumerate(rows):
        candidates = np.flatnonzero(~(row > np.partition(row, count - 1)[count - 1]))  # `<=` would drop NaNs
        indices[number] = candidates[np.argsort(row[candidates], kind="stable")[:count]]
    return indices


@dataclass(frozen=True)
class ErrorRates:
    labels: NDArray[Any]
    predictions: NDArray[Any]
    """(images, at most 5), the best first."""

    def error(self, top: int) -> float:
        return float(self.misses(top).mean())

    def class_errors(self, top: int, classes: int) -> NDArray[np.float64]:
        """Returns each class's error rate, which is NaN for a class with no images."""
        with np.errstate(invalid="ignore"):
            return np.bincount(self.labels, self.misses(top), classes) / np.bincount(self.labels, None, classes)

    def misses(self, top: int) -> NDArray[np.bool_]:
        return np.asarray((self.predictions[:, :top] != self.labels[:, None]).all(axis=1))
