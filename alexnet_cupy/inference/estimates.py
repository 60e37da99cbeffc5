"""The one way to state an error, with its count and its 95% interval, and to tell whether two errors differ."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, log10, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import Adaptation, Epoch, Scored
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.inference.metrics import ErrorRates, are_uneven, mean_class_error

Z_95, Z_POWER = 1.96, 0.84
"""A lead of `Z_95` standard errors is real. A true lead of both together shows in four trials of five."""
TWO_DECIMALS_FROM = 10_000


@dataclass(frozen=True)
class Estimate:
    error: float
    images: int = 0
    """0 if an old run did not record it."""
    independent: float = 0
    """The number of unrelated images that would tell as much."""
    contenders: int = 1
    """The number of epochs that these images could have chosen as the best."""

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's. The best of several looks too good, so its upper end has Bonferroni's correction."""
        from scipy.special import betaincinv  # slow to import

        wrong, right = self.error * self.independent, (1 - self.error) * self.independent
        low = betaincinv(wrong, right + 1, 0.025) if wrong else 0
        high = betaincinv(wrong + 1, right, 1 - 0.025 / self.contenders) if right else 1
        return float(low), float(high)

    @property
    def decimals(self) -> int:
        return 2 if self.images >= TWO_DECIMALS_FROM else 1

    @property
    def percent(self) -> str:
        return f"{self.error:.{self.decimals}%}"

    @property
    def span(self) -> str:
        low, high = self.interval
        digits = 0 if high - low > 0.05 else 1
        return f"{low:.{digits}%} to {high:.{digits}%}" if self.images else "unknown"

    @property
    def brief(self) -> str:
        """For a further error on the same photos."""
        return f"{self.percent} ({self.span})" if self.images else self.percent

    def __str__(self) -> str:
        if not self.images:
            return f"{self.percent} (with no interval, since an earlier release did not record the number of photos)"
        return f"{self.percent} on {self.images:,} photo{'s' * (self.images > 1)} (95% interval {self.span})"


@dataclass(frozen=True)
class Errors:
    """A net's errors on some photos."""

    top1: float
    top5: float | None
    per_class: float | None
    """The mean error per class, if the classes are uneven."""
    scored: Scored | None
    contenders: int = 1

    @staticmethod
    def of(result: Epoch | Adaptation, classes: int, scored: Scored | None) -> "Errors":
        top5 = result.val_top5_error if has_top5(classes) else None
        return Errors(result.val_top1_error, top5, result.val_mean_class_error, scored)

    @staticmethod
    def recorded(file: WeightsFile, run: WeightsFile | None = None) -> "Errors | None":
        """Returns the errors that training measured for these weights. `run` is their run's newest checkpoint."""
        if file.adaptation:
            return Errors.of(file.adaptation, len(file.classes), file.adaptation.scored)
        if not (file.state and (epoch := file.state.newest)):
            return None
        run = run if run and run.state and run.trained_on == file.trained_on else file
        errors = Errors.of(epoch, len(file.classes), run.run_state.validation)
        return errors.chosen_in(run) if file.state.best_step == file.step else errors

    def chosen_in(self, run: WeightsFile) -> "Errors":
        """Counts the run's epochs whose errors lie within the interval of these, the best ones."""
        balance, state = run.run_settings.balance, run.run_state
        _, high = (self.by_class if balance and self.by_class else self.by_image).interval
        epochs = [*filter(None, [state.start]), *state.history]
        return replace(self, contenders=max(sum(epoch.deciding_error(balance) <= high for epoch in epochs), 1))

    def or_as_recorded(self, recorded: "Errors | None") -> "Errors":
        """On the very photos that a run validated on, it knows more: their relatives, and that they chose its best."""
        if recorded and recorded.scored and self.scored and recorded.scored.key == self.scored.key:
            return replace(self, scored=recorded.scored, contenders=recorded.contenders)
        return self

    def estimate(self, error: float, by_class: bool = False) -> Estimate:
        if not (scored := self.scored):
            return Estimate(error)
        return Estimate(error, scored.images, scored.by_class if by_class else scored.independent, self.contenders)

    @property
    def by_image(self) -> Estimate:
        return self.estimate(self.top1)

    @property
    def by_top5(self) -> Estimate | None:
        return None if self.top5 is None else self.estimate(self.top5)

    @property
    def by_class(self) -> Estimate | None:
        return None if self.per_class is None else self.estimate(self.per_class, by_class=True)

    def others(self) -> Iterator[str]:
        """Yields a sentence for each error besides the top-1, as far as it applies."""
        for name, estimate in (("top-5 error", self.by_top5), ("mean error per class", self.by_class)):
            if estimate:
                yield f"Its {name} is {estimate.brief}."


@dataclass(frozen=True)
class Outcomes(ErrorRates):
    """A net's predictions for some photos, one by one."""

    classes: int
    """The number of the net's outputs."""
    groups: NDArray[np.int64]
    photos: NDArray[np.uint64]
    """A number that stands for each photo, in whichever set or folder it is."""

    def among(self, chosen: NDArray[Any]) -> "Outcomes":
        labels, predictions = self.labels[chosen], self.predictions[chosen]
        return Outcomes(labels, predictions, self.classes, self.groups[chosen], self.photos[chosen])

    @property
    def errors(self) -> Errors:
        top5 = self.error(5) if has_top5(self.classes) else None
        per_class = mean_class_error(self.labels, self.labels[self.misses(1)]) if are_uneven(self.labels) else None
        return Errors(self.error(1), top5, per_class, count_scored(self.labels, self.groups, self.photos))


def recorded_errors(file: WeightsFile, path: Path) -> Errors | None:
    """As `Errors.recorded`, for a file that may lie in its run folder."""
    return Errors.recorded(file, RunFolder(path if path.is_dir() else path.parent).progress() if file.state else None)


def count_scored(labels: NDArray[Any], groups: NDArray[np.int64], photos: NDArray[np.uint64]) -> Scored:
    """Related photos may all be right or all wrong, so a group tells no more than one photo (Kish's effective size)."""
    independent, by_class = (1 / np.square(_sums(groups, _shares(labels, each))).sum() for each in (False, True))
    key = hashlib.sha256(np.sort(photos).astype("<u8").tobytes()).hexdigest()[:16]
    return Scored(images=len(labels), independent=independent, by_class=by_class, key=key)


class Lead(NamedTuple):
    """By how much one net's error is below another's, on the same photos. This is McNemar's test."""

    size: float
    variance: float
    """If the nets were equally good."""
    unit: float
    """The share of one photo, or one group, on which they disagree."""

    @staticmethod
    def paired(best: Outcomes, other: Outcomes, by_class: bool) -> "Lead":
        shares = _shares(best.labels, by_class)
        gains = _sums(best.groups, shares * other.misses(1) - shares * best.misses(1))
        variance = float(np.square(gains).sum())
        return Lead(float(gains.sum()), variance, variance and variance / np.abs(gains).sum())

    @staticmethod
    def unpaired(best: Estimate, other: Estimate) -> "Lead":
        """Assumes the worst: that the nets get other photos wrong."""
        disagreement = min(best.error + other.error, 2 - best.error - other.error)
        unit = 1 / min(best.independent or 1, other.independent or 1)
        return Lead(other.error - best.error, disagreement * unit, unit)

    @property
    def is_real(self) -> bool:
        return self.size - self.unit > Z_95 * sqrt(self.variance)

    def photos_to_show(self, size: float, images: int) -> int:
        """Returns how many photos like these `images` it takes to show a true lead of that size, to two digits."""
        needed = (Z_95 + Z_POWER) ** 2 * max(self.variance * images, size) / size**2 + 2 / size
        step = 10 ** max(int(log10(needed)) - 1, 0)
        return int(ceil(needed / step) * step)


def _shares(labels: NDArray[Any], by_class: bool) -> NDArray[np.float64]:
    """Returns each photo's share of the error, or of the mean error per class."""
    weights = 1 / np.bincount(labels)[labels] if by_class else np.ones(len(labels))
    return np.asarray(weights / weights.sum())


def _sums(groups: NDArray[np.int64], values: NDArray[np.float64]) -> NDArray[Any]:
    return np.bincount(np.unique_inverse(groups).inverse_indices, values)
