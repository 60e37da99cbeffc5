"""Where a run begins: at its checkpoint, at the weights of `--init`, or at random."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.checkpoint.state import LrSchedule, Settings, TrainerState
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.inference.metrics import are_uneven
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.reading import ablate, read_model
from alexnet_cupy.models.schema import Activation, ModelSpec, Schedule, TrainingSpec
from alexnet_cupy.models.weights import initial_weights, mean_to_subtract
from alexnet_cupy.pipelines.dataset.split import Split, require_classes, require_fit
from alexnet_cupy.text import printable
from alexnet_cupy.training import fine_tuning
from alexnet_cupy.training.checkpointer import RunFolder
from alexnet_cupy.training.health import require_sound_groups
from alexnet_cupy.training.resuming import key_of, resumed_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The flags of `train`. None stands for the model's own default."""

    data: Path
    run: Path
    model: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    schedule: Schedule | None = None
    seed: int = 0
    steps: int | None = None
    without: Sequence[str] = ()
    activation: Activation | None = None
    init: Path | None = None
    freeze: str | None = None
    warmup: int | None = None
    balance: bool | None = None
    tensorboard: bool = False


def starting_point(request: Request, split: Split, folder: RunFolder, hardware: dict[str, str]) -> WeightsFile:
    saved = folder.checkpoint()
    # A checkpoint holds all that --init gave it, so that file is not needed again.
    pretrained = (saved or read_weights(locate(request.init))) if request.init else None
    model = _model(request, pretrained)
    frozen = fine_tuning.frozen_layers(model, request.freeze)
    settings = _settings(request, model.training, split, saved.settings if saved else None, hardware)
    if saved:
        state = resumed_state(saved, model, settings, request.run)
        folder.repair(saved)
        return replace(saved, settings=settings, state=state)

    require_classes(split)
    require_fit(model, split)
    require_sound_groups(model, settings, frozen)
    mean, weights = mean_to_subtract(model.input, split.mean), initial_weights(model, len(split.classes), settings.seed)
    start = WeightsFile(model, split.classes, split.class_names, mean, weights, sample_ranges=split.sample_ranges)
    knows_the_classes = False
    if pretrained and request.init:
        start, knows_the_classes = fine_tuning.take_layers(start, pretrained, request.init, frozen)
        if not request.lr:
            step = fine_tuning.TUNING_STEP if knows_the_classes else fine_tuning.LEARNING_STEP
            rate = fine_tuning.gentle_rate(start, frozen, _sample(split), settings, step)
            settings = settings.model_copy(update={"lr": rate})
    elif frozen:
        log.warning("Without --init, the frozen layers (%s) keep their random weights.", ", ".join(frozen))
    schedule = LrSchedule.start(
        model.training, settings.schedule, settings.lr, settings.total_steps, settings.warmup * settings.steps_per_epoch
    )
    state = TrainerState(schedule=schedule, scores_start=knows_the_classes)
    return replace(start, settings=settings, state=state).with_digests(split.digests)


def _sample(split: Split) -> NDArray[np.uint8]:
    count = min(fine_tuning.SAMPLE_IMAGES, len(split))
    return np.stack([split.image(place * len(split) // count) for place in range(count)])


def peek_model(request: Request) -> ModelSpec:
    """The devices and the photos' size depend on this, and are chosen before the run folder is opened."""
    if request.model or not request.init:
        return _model(request, None)
    last = request.run / "last.h5"
    path = last if last.exists() and not request.init.is_file() else locate(request.init)
    return read_weights(path, with_weights=False).model


def _model(request: Request, pretrained: WeightsFile | None) -> ModelSpec:
    model = pretrained.model if pretrained and not request.model else read_model(request.model or "alexnet")
    if pretrained:
        model = fine_tuning.with_preprocessing_of(pretrained, model)
    return ablate(model, request.without, request.activation)


def _settings(
    request: Request, recipe: TrainingSpec, split: Split, earlier: Settings | None, hardware: dict[str, str]
) -> Settings:
    """Leaving out a flag that shapes the rate or the balance keeps what the run has."""
    usual_rate = recipe.learning_rate / (fine_tuning.RATE_DIVISOR if request.init else 1)
    # A fine-tuning is short, and there the milestones would all fall together.
    usual_schedule = "cosine" if request.init else recipe.schedule
    epochs = request.epochs or (earlier.epochs if earlier else recipe.epochs)
    usual_warmup = earlier.warmup if earlier else min(recipe.warmup, epochs // 2)
    usual_balance = earlier.balance if earlier else are_uneven(split.labels)
    return Settings(
        data=split.fingerprint,
        train_images=len(split),
        epochs=epochs,
        batch_size=request.batch_size or recipe.batch_size,
        lr=request.lr or (earlier.lr if earlier else usual_rate),
        schedule=request.schedule or (earlier.schedule if earlier else usual_schedule),
        seed=request.seed,
        without=sorted(set(request.without)),
        activation=request.activation,
        init=printable(request.init.name) if request.init else None,
        init_key=key_of(printable(str(request.init)) if request.init else None),
        freeze=request.freeze,
        warmup=usual_warmup if request.warmup is None else request.warmup,
        balance=usual_balance if request.balance is None else request.balance,
        **hardware,  # only for the record
    )
