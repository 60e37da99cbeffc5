"""Top-1 and top-5 error (section 2): how often the right label is not among the first guesses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.inference.class_balance import mean_class_error


def best_guesses(probabilities: NDArray[np.float32], count: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each image's likeliest classes, and their probabilities. Among equals the first class wins, as in training."""
    guesses = places_of_smallest(-probabilities, count)
    return guesses, np.take_along_axis(probabilities, guesses, axis=1)


def places_of_smallest(rows: NDArray[Any], count: int) -> NDArray[np.int64]:
    """The start of each row's stable sort, without the work of sorting the rest."""
    count = min(count, rows.shape[1])
    places = np.empty((len(rows), count), np.int64)
    for row, own in zip(rows, places, strict=True):
        candidates = np.flatnonzero(~(row > np.partition(row, count - 1)[count - 1]))  # `<=` would drop NaNs
        own[:] = candidates[np.argsort(row[candidates], kind="stable")[:count]]
    return places


@dataclass(frozen=True)
class Scorecard:
    labels: NDArray[Any]
    guesses: NDArray[Any]
    """(images, at most 5), the best first."""

    def error(self, top: int) -> float:
        return float(self._misses(top).mean())

    def class_errors(self, top: int, classes: int) -> NDArray[np.float64]:
        """NaN for a class with no images."""
        with np.errstate(invalid="ignore"):
            return np.bincount(self.labels, self._misses(top), classes) / np.bincount(self.labels, None, classes)

    @property
    def mean_class_error(self) -> float:
        return mean_class_error(self.labels, self.labels[self._misses(1)].tolist())

    def _misses(self, top: int) -> NDArray[np.bool_]:
        return np.asarray((self.guesses[:, :top] != self.labels[:, None]).all(axis=1))
