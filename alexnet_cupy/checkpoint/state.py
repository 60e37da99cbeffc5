"""What a checkpoint stores besides the weights: the settings, the learning rate schedule and the progress so far."""

from math import ceil, cos, pi
from pathlib import PurePath
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from alexnet_cupy.batch import Scores
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.later_keys import WithLaterKeys
from alexnet_cupy.models.schema import Schedule, TrainingSpec

NEVER = 2**62


class LrSchedule(BaseModel):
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

    def set_lr(self, step: int, rate: float) -> None:
        self.since, self.rate = step, rate

    def extend(self, step: int, end: int, recipe: TrainingSpec) -> None:
        if self.kind == "cosine":  # a new, longer descent from where the old one had got to
            self.set_lr(step, self._full_rate(max(min(step, self.end - 1), self.since), recipe))
        self.end = end


def file_name(path: str | None) -> str | None:
    """A folder's name may be private."""
    return path and PurePath(path).name


class _Record(WithLaterKeys):
    model_config = ConfigDict(allow_inf_nan=False)


class Settings(_Record):
    """The flags of `train`, with the model's defaults filled in."""

    data: str
    """The prepared set's fingerprint."""
    train_images: PositiveInt
    epochs: PositiveInt
    batch_size: PositiveInt
    lr: PositiveFloat
    schedule: Schedule
    seed: NonNegativeInt
    without: list[str]
    activation: str | None
    init: str | None = None
    """The file's name, without its folder. Earlier releases stored its path."""
    init_key: str | None = None
    """A digest of that path, which tells two files of one name apart."""
    freeze: str | None = None
    warmup: NonNegativeInt = 0
    balance: bool = False
    devices: str
    precision: str
    loader: str

    later_keys = ("balance", "init_key")

    @property
    def departures(self) -> list[str]:
        """How the flags made the run differ from its model's file, in words."""
        others = {"with": self.activation, "from": file_name(self.init), "frozen up to": self.freeze}
        phrases = [f"{how} {what}" for how, what in others.items() if what] + ["balanced"] * self.balance
        return [f"without {idea}" for idea in self.without] + phrases

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.train_images, self.batch_size)

    def images_at(self, step: int) -> int:
        """An epoch's last batch is short."""
        return min(self.batch_size, self.train_images - step % self.steps_per_epoch * self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class Epoch(_Record):
    """A line of `metrics.jsonl`."""

    epoch: int
    step: int
    lr: float
    train_loss: float
    train_top1_error: float
    train_top5_error: float
    val_loss: float
    val_top1_error: float
    val_top5_error: float
    images_per_second: float
    data_wait_fraction: float
    val_mean_class_error: float | None = None
    """Only where the classes are uneven, or sampled evenly."""

    later_keys = ("val_mean_class_error",)

    def deciding_error(self, balance: bool) -> float:
        """The one that picks `best.h5`."""
        return self.val_mean_class_error if balance and self.val_mean_class_error is not None else self.val_top1_error


class EpochSoFar(_Record):
    scores: Scores = Scores()
    seconds: NonNegativeFloat = 0
    data_wait_seconds: NonNegativeFloat = 0


class TrainerState(_Record):
    schedule: LrSchedule
    history: list[Epoch] = Field(default_factory=list)
    current: EpochSoFar = EpochSoFar()
    best_error: float | None = None
    best_step: int | None = None
    loss_scale: PositiveFloat | None = None
    loss_scale_good_steps: NonNegativeInt = 0
    first_loss: float = 0
    scores_start: bool = False
    """Whether the run began with a net that knows the classes."""
    start: Epoch | None = None
    """That net's validation, as epoch 0."""

    @property
    def newest(self) -> Epoch | None:
        return self.history[-1] if self.history else self.start

    def frozen(self) -> "TrainerState":
        """A copy that further training leaves alone. Finished epochs never change, so it shares them."""
        changing = {"schedule": self.schedule.model_copy(deep=True), "current": self.current.model_copy()}
        return self.model_copy(update={"history": list(self.history), **changing})


class Adaptation(_Record):
    """What `adapt` did, in place of a run's settings and state."""

    data: str
    """The prepared set's fingerprint."""
    train_images: PositiveInt
    origin: str
    penalty: PositiveFloat
    val_top1_error: float
