"""From measurements to a verdict. The rule is the same for every claim, and was fixed before the runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean, stdev

from scipy import stats

# The paper predicts each effect's sign, so a 90% interval is a one-sided test at 5%.
CONFIDENCE = 0.9
TEST_IMAGES = 10_000


@dataclass(frozen=True)
class Effect:
    size: float
    low: float
    high: float
    is_ratio: bool = False

    def verdict(self, published: float | None) -> str:
        """Reproduced in its direction: the size on another data set is bound to differ."""
        nothing = 1 if self.is_ratio else 0
        if self.low > nothing:
            return "reproduced"
        if self.high < (nothing if published is None else published):
            return "not reproduced"
        return "too small to tell"

    def __str__(self) -> str:
        size, low, high = (f"{round(number, 1) + 0.0:.1f}" for number in (self.size, self.low, self.high))  # no -0.0
        return f"{size}{' times' * self.is_ratio} ({low} to {high})"


def paired_difference(lower: Sequence[float], higher: Sequence[float]) -> Effect:
    """Student's interval. Runs with one seed share their order and crops, so part of their luck cancels."""
    differences = [b - a for a, b in zip(lower, higher, strict=True)]
    mean, count = fmean(differences), len(differences)
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * stdev(differences) / sqrt(count)
    return Effect(mean, mean - margin, mean + margin)


def paired_ratio(lower: Sequence[float], higher: Sequence[float]) -> Effect:
    logs = paired_difference(list(map(log, lower)), list(map(log, higher)))
    return Effect(exp(logs.size), exp(logs.low), exp(logs.high), is_ratio=True)


def single_difference(lower: Sequence[float], higher: Sequence[float]) -> Effect:
    """Of two test errors in percent. One seed has no spread, so the interval is that of sampling the test images."""
    (a,), (b,) = lower, higher
    margin = float(stats.norm.ppf((1 + CONFIDENCE) / 2)) * sqrt((a * (100 - a) + b * (100 - b)) / TEST_IMAGES)
    return Effect(b - a, b - a - margin, b - a + margin)


def single_ratio(lower: Sequence[float], higher: Sequence[float]) -> Effect:
    """Of two counts of epochs, from one seed. The range is only that of counting whole epochs."""
    (a,), (b,) = lower, higher
    return Effect(b / a, (b - 1) / a, b / max(a - 1, 1), is_ratio=True)
