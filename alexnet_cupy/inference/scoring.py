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

    def interval(self, groups: NDArray[np.int64]) -> tuple[float, float]:
        """Clopper and Pearson's, of 95%, for the top-1 error. Copies, which share a group, count as one image."""
        from scipy.special import betaincinv  # slow to import

        images = len(groups) ** 2 / np.square(np.unique_counts(groups).counts).sum()
        wrong, right = self.error(1) * images, (1 - self.error(1)) * images
        return betaincinv(wrong, right + 1, 0.025) if wrong else 0, betaincinv(wrong + 1, right, 0.975) if right else 1

    def _misses(self, top: int) -> NDArray[np.bool_]:
        return np.asarray((self.guesses[:, :top] != self.labels[:, None]).all(axis=1))
