"""What a checkpoint stores besides the weights: the settings, the learning rate schedule and the progress so far."""

from math import ceil, cos, pi
from pathlib import PurePath
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from alexnet_cupy.batch import Scores
from alexnet_cupy.config import Ablation, Hyperparameters, Schedule
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import TrainingSpec

NEVER = 2**62
OF_PHOTOS = "photos-"
"""Starts the fingerprint of photos, as opposed to a prepared set's."""


class _Record(BaseModel):
    """Stored as JSON. A new field needs a default, so that older files still open."""

    model_config = ConfigDict(allow_inf_nan=False)


class LrSchedule(_Record):
    """The learning rate as a function of the step (section 5). Making a run longer never raises it."""

    kind: Schedule
    rate: NonNegativeFloat
    """The learning rate at step `since`."""
    since: NonNegativeInt = 0
    end: NonNegativeInt
    milestones: list[NonNegativeInt] = []
    """The steps at which the learning rate is divided. The plateau schedule adds them as it goes."""
    plateau_history: list[float] = []
    """The validation errors since the last milestone."""
    warmup: NonNegativeInt = 0
    """Over this many first steps the learning rate rises linearly to its full value."""

    @classmethod
    def start(cls, recipe: TrainingSpec, kind: Schedule, rate: float, steps: int, warmup: int = 0) -> Self:
        """Stretches the recipe's milestones to the length of the run."""
        paper = TrainingSpec()  # its milestones are out of its 90 epochs, unless a file both gives and reaches them
        is_own = "milestones" in recipe.model_fields_set and recipe.epochs > paper.milestones[0]
        epochs = recipe.epochs if is_own or recipe.milestones != paper.milestones else paper.epochs
        milestones = [ceil(min(epoch * steps / epochs, NEVER)) for epoch in recipe.milestones]
        return cls(kind=kind, rate=rate, end=steps, milestones=milestones if kind == "steps" else [], warmup=warmup)

    def at(self, step: int, recipe: TrainingSpec) -> float:
        return self._after_warmup(step, recipe) * min((step + 1) / max(self.warmup, 1), 1)

    def _after_warmup(self, step: int, recipe: TrainingSpec) -> float:
        if self.kind == "cosine":
            return self.rate * (1 + cos(pi * (step - self.since) / max(self.end - self.since, 1))) / 2
        return self.rate * recipe.rate_divisor ** -sum(self.since < m <= step for m in self.milestones)

    def validated(self, step: int, error: float, recipe: TrainingSpec) -> None:
        """The paper's rule: divide the learning rate when the validation error stops improving."""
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
            self.set_lr(step, self._after_warmup(max(min(step, self.end - 1), self.since), recipe))
        self.end = end


def file_name(path: str | None) -> str | None:
    """Drops the folders from a path, since their names may be private."""
    return path and PurePath(path).name


class Settings(_Record, Hyperparameters):
    """A run's hyperparameters with every default filled in, and the data and hardware that it used."""

    batch_size: PositiveInt
    epochs: PositiveInt
    lr: PositiveFloat
    schedule: Schedule
    warmup: NonNegativeInt = 0
    balance: bool = False
    without: list[Ablation]

    data: str
    """The data's fingerprint."""
    train_images: PositiveInt
    init: str | None = None
    """The name of the --init file. Older checkpoints hold its whole path."""
    init_key: str | None = None
    """A digest of that path, which tells two files of one name apart."""
    devices: str
    precision: str
    loader: str
    keep_epochs: list[int] | Literal["all"] = []

    @property
    def departures(self) -> list[str]:
        """Phrases that say how the flags made the run differ from its model's file."""
        others = {"with": self.activation, "from": file_name(self.init), "frozen up to": self.freeze}
        phrases = [f"{how} {what}" for how, what in others.items() if what] + ["balanced"] * self.balance
        return [f"without {idea}" for idea in self.without] + phrases

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.train_images, self.batch_size)

    def images_at(self, step: int) -> int:
        """Returns the size of that step's batch. An epoch's last batch may be short."""
        return min(self.batch_size, self.train_images - step % self.steps_per_epoch * self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def kept_epochs(self) -> range | list[int]:
        return range(self.epochs + 1) if self.keep_epochs == "all" else self.keep_epochs

    def last_step(self, limit: int | None) -> int:
        return self.total_steps if limit is None else min(limit, self.total_steps)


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
    elapsed_seconds: float | None = None
    """The whole run's time so far, with validation and saving. Older checkpoints lack it."""
    val_mean_class_error: float | None = None
    """None, and left out of the line, unless the classes are uneven or the run balances them."""

    def deciding_error(self, balance: bool) -> float:
        """Returns the error by which `best.h5` is chosen."""
        return self.val_mean_class_error if balance and self.val_mean_class_error is not None else self.val_top1_error


class Scored(_Record):
    """The photos that an error was measured on."""

    images: PositiveInt
    independent: PositiveFloat
    """The number of unrelated photos that would tell as much."""
    by_class: PositiveFloat
    """The same, for the mean error per class."""
    key: str
    """A hash of the photos, whatever their order."""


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
    elapsed_seconds: NonNegativeFloat = 0
    scores_start: bool = False
    """True until the net of --init, if it knows the classes, has been validated."""
    start: Epoch | None = None
    """That net's validation result, as epoch 0."""
    validation: Scored | None = None

    @property
    def newest(self) -> Epoch | None:
        return self.history[-1] if self.history else self.start

    def frozen(self) -> "TrainerState":
        """Returns a copy that further training does not change. Finished epochs are shared, since they never do."""
        changing = {"schedule": self.schedule.model_copy(deep=True), "current": self.current.model_copy()}
        return self.model_copy(update={"history": list(self.history), **changing})


class Adaptation(_Record):
    """What `adapt` did, in place of a run's settings and state."""

    data: str
    """The data's fingerprint."""
    train_images: PositiveInt
    origin: str
    penalty: PositiveFloat
    val_top1_error: float
    """By cross-validation, as are the next two, which are as in `Epoch`."""
    val_top5_error: float | None = None
    val_mean_class_error: float | None = None
    scored: Scored | None = None
    val_outcomes: list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]] = []
    """Each scored photo's label, prediction and group, in the order of the photos' digests."""
