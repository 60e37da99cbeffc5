"""The learning rate, as a function of the step (section 5)."""

from math import ceil, cos, pi
from typing import Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt

from alexnet_cupy.models.schema import Schedule, TrainingSpec

NEVER = 2**62


class RateSchedule(BaseModel):
    """Everything is in absolute steps, so lengthening a run can never raise its rate."""

    model_config = ConfigDict(allow_inf_nan=False)

    kind: Schedule
    rate: NonNegativeFloat
    """The rate at step `since`."""
    since: NonNegativeInt = 0
    end: NonNegativeInt
    milestones: list[NonNegativeInt] = []
    """The steps at which the rate is divided. The plateau schedule adds them as it goes."""
    plateau_history: list[float] = []
    """The validation errors since the last milestone."""
    warmup: NonNegativeInt = 0
    """Over this many first steps the rate climbs in a straight line to its full value."""

    @classmethod
    def start(cls, recipe: TrainingSpec, kind: Schedule, rate: float, steps: int, warmup: int = 0) -> Self:
        """The recipe's milestones keep their places in a run of any length."""
        milestones = [ceil(min(epoch * steps / recipe.epochs, NEVER)) for epoch in recipe.milestones]
        return cls(kind=kind, rate=rate, end=steps, milestones=milestones if kind == "steps" else [], warmup=warmup)

    def at(self, step: int, recipe: TrainingSpec) -> float:
        return self._full_rate(step, recipe) * min((step + 1) / max(self.warmup, 1), 1)

    def _full_rate(self, step: int, recipe: TrainingSpec) -> float:
        if self.kind == "cosine":
            return self.rate * (1 + cos(pi * (step - self.since) / max(self.end - self.since, 1))) / 2
        return self.rate * recipe.rate_divisor ** -sum(self.since < m <= step for m in self.milestones)

    def validated(self, step: int, error: float, recipe: TrainingSpec) -> None:
        """The paper's rule: divide the rate when the validation error stops improving."""
        if self.kind != "plateau" or step < self.warmup:
            return
        history = self.plateau_history
        history.append(error)
        epochs_since_best = len(history) - 1 - history.index(min(history))
        if epochs_since_best >= recipe.plateau_patience and len(self.milestones) < recipe.plateau_drops:
            self.milestones.append(step)
            history.clear()

    def set_rate(self, step: int, rate: float) -> None:
        self.since, self.rate = step, rate

    def extend(self, step: int, end: int, recipe: TrainingSpec) -> None:
        if self.kind == "cosine":  # a new, longer descent from where the old one had got to
            self.set_rate(step, self._full_rate(max(min(step, self.end - 1), self.since), recipe))
        self.end = end
