"""Notices the two ways in which training AlexNet goes wrong: it blows up, or it never starts."""

import logging
from collections import deque
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.batch import Scores
from alexnet_cupy.errors import AlexNetError

log = logging.getLogger(__name__)

RECENT_STEPS = 100
FEW_IMAGES = 32
"""Among fewer, one confident mistake could pass for a wild loss."""


class DivergenceError(AlexNetError):
    """Its message is only the symptom. `recovery.py` finds the remedy."""


class LossWatch:
    def __init__(self, labels: NDArray[np.int32], smoothing: float = 0) -> None:
        """`labels` has each class as often as training shows it."""
        counts = np.bincount(labels)
        shares = counts[counts > 0] / len(labels)
        shares = (1 - smoothing) * shares + smoothing / len(shares)
        # The loss of a network that ignores the image: ln(classes), if they are balanced.
        self._chance = float(-(shares * np.log(shares)).sum())
        # A healthy AlexNet also stays there for a while, and for longer with more classes.
        self._grace_steps = 2 * RECENT_STEPS + 2 * len(shares)
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self._has_warned = False

    @property
    def smoothed(self) -> float | None:
        return fmean(list(self._recent)[-20:]) if self._recent else None

    def is_wild(self, scores: Scores, first_loss: float) -> bool:
        """Not finite, or far worse than any guess and than the run's start. Weights seldom come back from there."""
        return not scores.loss / max(scores.images, FEW_IMAGES) < 10 * (max(self._chance, first_loss) + 1)

    def note(self, step: int, loss: float) -> None:
        """Warns, once, of a loss that stays at chance."""
        self._recent.append(loss)
        is_due = step >= self._grace_steps and len(self._recent) == RECENT_STEPS and not self._has_warned
        if is_due and fmean(self._recent) > 0.99 * self._chance:
            self._has_warned = True
            log.warning(
                "After %s steps the loss is %.2f, no better than guessing (%.2f). The usual causes: a rate so high "
                "that the ReLUs have died, or too low (try a tenth of --lr, or ten times, in a new --run); weights "
                "that start too small, as alexnet-paper's do; or labels that do not belong to the images.",
                f"{step:,}",
                fmean(self._recent),
                self._chance,
            )
