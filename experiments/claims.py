"""The paper's claims. Each says that a quantity is lower in one setting than in another."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from experiments import arms, figure1
from experiments.effects import Effect, paired_difference, paired_ratio, single_difference, single_ratio
from experiments.lab import Lab
from experiments.runs import Run


@dataclass(frozen=True)
class Side:
    label: str
    runs: list[Run]
    values: list[float]
    """One for each seed."""


@dataclass(frozen=True)
class Quantity:
    name: str
    read: Callable[[Run], float]

    def of(self, label: str, runs: list[Run]) -> Side:
        return Side(label, runs, list(map(self.read, runs)))


_Setting = Callable[[Lab, Quantity], Side]


@dataclass(frozen=True)
class Claim:
    experiment: str
    statement: str
    published: str
    published_size: float | None
    quantity: Quantity
    lower: _Setting
    higher: _Setting
    compare: Callable[[Sequence[float], Sequence[float]], Effect] = paired_difference

    def measure(self, lab: Lab) -> "Finding":
        lower, higher = self.lower(lab, self.quantity), self.higher(lab, self.quantity)
        return Finding(self, lower, higher, self.compare(lower.values, higher.values))


@dataclass(frozen=True)
class Finding:
    claim: Claim
    lower: Side
    higher: Side
    effect: Effect

    @property
    def verdict(self) -> str:
        return self.effect.verdict(self.claim.published_size)


def _epochs_to(error: float) -> Quantity:
    def read(run: Run) -> float:
        return run.epochs_to(error) or sys.exit(f"{run.folder} never reached {error:.0%} training error.")

    return Quantity(f"epochs to {error:.0%} training error", read)


TEST = Quantity("test error", lambda run: 100 * run.scores["test"])
TEN_CROPS = Quantity("test error", lambda run: 100 * run.scores["ten_crops"])
TRAINING = Quantity("training error", lambda run: 100 * run.scores["train"])
OVERFITTING = Quantity("test less training error", lambda run: TEST.read(run) - TRAINING.read(run))
EARLY = Quantity(
    f"training error in epochs 1 to {arms.ZERO_BIASES.epochs}",
    lambda run: 100 * fmean(run.curve("train_top1_error")[: arms.ZERO_BIASES.epochs]),
)
COLOUR_GAP = Quantity("gap in colour's share", lambda run: run.colour_gaps()[-1])


def _arm(label: str, arm: arms.Arm, instead: Quantity | None = None) -> _Setting:
    return lambda lab, quantity: (instead or quantity).of(label, lab.runs(arm))


def _activation(name: str, lab: Lab, quantity: Quantity) -> Side:
    return quantity.of(name, [figure1.finished_run(name, lab)])


def _ensemble(lab: Lab, _: Quantity) -> Side:
    return Side("three nets", [], [100 * lab.ensemble_error(arms.BASELINE)] * len(arms.BASELINE.seeds))


def _colour_split(statement: str, filters: int, meeting_at: str) -> Claim:
    """Few filters divide unevenly by chance, which the control measures. The 70 is Berkeley's net: 82% against 12%."""
    control, split = (_arm(f"{filters}, {layer}", arms.colour_net(filters, layer)) for layer in ("conv2", meeting_at))
    return Claim("colour", statement, "70", 70, COLOUR_GAP, control, split)


_WITH = _arm("with", arms.BASELINE)
_without = partial(_arm, "without")

# fmt: off
CLAIMS = (
    Claim("relu", "3.1: ReLU learns faster than tanh", "6 times", 6,
          _epochs_to(figure1.TARGET), partial(_activation, "relu"), partial(_activation, "tanh"), single_ratio),
    Claim("width", "3.2: Two columns beat the half net", "1.7", 1.7,
          TEST, _arm("two columns", arms.BASELINE), _arm("half", arms.HALF)),
    Claim("lrn", "3.3: Normalisation lowers the error", "1.4", 1.4,
          TEST, _WITH, _without(arms.NO_LRN)),
    Claim("cifar", "3.3: `cifar-11` beats `cifar-13`", "2", 2,
          TEN_CROPS, _arm("cifar-11", arms.CIFAR_11), _arm("cifar-13", arms.CIFAR_13), single_difference),
    Claim("cifar", "3.3: Normalisation is why", "2", 2,
          TEN_CROPS, _arm("with", arms.CIFAR_11_SHORT), _without(arms.CIFAR_11_NO_LRN), single_difference),
    Claim("overlap", "3.4: Overlapping pooling lowers the error", "0.4", 0.4,
          TEST, _WITH, _without(arms.NO_OVERLAP)),
    Claim("overlap", "3.4: It also overfits less", "slightly", None,
          OVERFITTING, _WITH, _without(arms.NO_OVERLAP)),
    Claim("crops", "4.1: Crops and mirrors curb overfitting", "substantially", None,
          OVERFITTING, _WITH, _without(arms.NO_CROPS)),
    Claim("lighting", "4.1: Lighting noise lowers the error", "over 1", 1,
          TEST, _WITH, _without(arms.NO_LIGHTING)),
    Claim("ten-crops", "4.1: Ten crops beat the centre one", "1.5", 1.5,
          TEST, _arm("ten crops", arms.BASELINE, TEN_CROPS), _arm("centre", arms.BASELINE)),
    Claim("dropout", "4.2: Dropout curbs overfitting", "substantially", None,
          OVERFITTING, _WITH, _without(arms.NO_DROPOUT)),
    Claim("dropout", "4.2: Dropout takes more steps", "2 times", 2,
          _epochs_to(0.4), _without(arms.NO_DROPOUT), _WITH, paired_ratio),
    Claim("decay", "5: Weight decay lowers the training error", "no figure", None,
          TRAINING, _WITH, _without(arms.NO_DECAY)),
    Claim("biases", "5: Biases of 1 speed up the start", "no figure", None,
          EARLY, _arm("biases of 1", arms.BASELINE), _arm("of 0", arms.ZERO_BIASES)),
    Claim("ensemble", "6: An ensemble beats one net", "2.6, with five", 2.6,
          TEN_CROPS, _ensemble, _arm("one net", arms.BASELINE)),
    _colour_split("6.1: One column takes the colour", 64, "conv3"),
    _colour_split("6.1: The same, if they meet a layer later", 64, "fc4"),
    _colour_split("6.1: That, with 32 filters for 64", 32, "fc4"),
    _colour_split("6.1: That, with 16", 16, "fc4"),
    Claim("depth", "7: Each middle convolution is needed", "about 2", 2,
          TEST, _arm("with conv4", arms.BASELINE), _without(arms.NO_CONV4)),
)
# fmt: on
