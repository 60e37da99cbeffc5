"""Where a run begins: at its checkpoint, at the weights of `--init`, or at random weights."""

import zlib
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import count
from os import fspath
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import OF_PHOTOS, LrSchedule, Settings, TrainerState, file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.config import Hyperparameters, TrainConfig
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.inference.metrics import are_uneven
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.reading import ablate, read_model, with_fit, with_mirrors
from alexnet_cupy.models.schema import ModelSpec, TrainingSpec
from alexnet_cupy.models.weights import initial_weights, mean_to_subtract
from alexnet_cupy.pipelines.dataset.images import require_classes
from alexnet_cupy.pipelines.dataset.mirrors import mirrors_harm
from alexnet_cupy.pipelines.dataset.photos import is_photos
from alexnet_cupy.pipelines.dataset.split import Split
from alexnet_cupy.system import quote
from alexnet_cupy.text import class_order, printable, some
from alexnet_cupy.training import fine_tuning
from alexnet_cupy.training.checkpointer import Checkpointer
from alexnet_cupy.training.health import require_sound_groups

MAY_CHANGE = ("devices", "precision", "loader", "lr", "epochs", "keep_epochs")
"""The settings that may differ when a run is resumed."""
REMEMBERED = {"epochs", "lr", "schedule", "warmup", "balance", "mirrors", "keep_epochs"}
"""If one of these flags is left out on resuming, the run keeps its value."""


def starting_point(
    config: TrainConfig, splits: list[Split], checkpointer: Checkpointer, hardware: dict[str, str], gpu_id: int | None
) -> WeightsFile:
    """Returns the weights to train, with the run's settings and state."""
    saved, split = checkpointer.latest(), splits[0]
    # A checkpoint holds all that --init gave it, so that file is not needed again.
    pretrained = (saved or read_weights(locate(Path(config.init)))) if config.init else None
    model = model_to_train(config, saved or pretrained)
    settings = _settings(config, model.training, split, saved.settings if saved else None, hardware)
    if not saved:
        checkpointer.plan_kept_epochs(start := _new_run(config, model, settings, split, pretrained, gpu_id))
        return start
    if saved.trained_on != split.fingerprint and saved.model == model and is_photos(Path(config.data)):
        raise AlexNetError(_describe_changed_photos(config, saved, splits))
    state = _resumed_state(saved, model, settings, Path(config.run))
    checkpointer.plan_kept_epochs(start := replace(saved, settings=settings, state=state))
    checkpointer.repair(start)
    return start


def peek(config: TrainConfig) -> WeightsFile | None:
    """Returns the header of the run so far, or else that of `--init`, without locking the run folder."""
    saved = RunFolder(Path(config.run)).progress()
    return saved or (read_weights(locate(Path(config.init)), with_weights=False) if config.init else None)


def model_to_train(config: TrainConfig, origin: WeightsFile | None) -> ModelSpec:
    """Under any `--model`, a net goes on seeing whole photos, or no mirror images, unless a flag says otherwise."""
    if config.mirrors and "mirrors" in config.ablations:
        raise AlexNetError("--mirrors and --without mirrors contradict each other. Give one of them.")
    pretrained = origin if config.init else None
    model = pretrained.model if pretrained and not config.model else read_model(fspath(config.model or "alexnet"))
    if pretrained:
        model = fine_tuning.with_preprocessing_of(pretrained, model)
    if origin and origin.preprocessing.fit == "whole":
        model = with_fit(model, "whole")
    if config.mirrors is not None or (origin and not origin.model.training.mirrors):
        model = with_mirrors(model, bool(config.mirrors))
    return ablate(with_fit(model, config.fit), config.ablations, config.activation)


def list_photos(splits: list[Split]) -> dict[str, int]:
    """Returns a hash of each photo and its class, by its path."""
    rows = (zip(split.paths, split.digests.tolist(), split.labels, strict=True) for split in splits)
    classes = splits[0].classes
    return {path: zlib.crc32(ascii((digest, classes[label])).encode()) for own in rows for path, digest, label in own}


def _describe_changed_photos(config: TrainConfig, saved: WeightsFile, splits: list[Split]) -> str:
    run, now, training = Path(config.run), list_photos(splits), splits[0]
    if before := RunFolder(run).photos():
        edited = {path for path in now.keys() & before.keys() if now[path] != before[path]}
        changes = {"new": now.keys() - before.keys(), "gone": before.keys() - now.keys(), "changed": edited}
    else:
        is_new = ~np.isin(training.digests, saved.digests)
        changes = {"new to it": {training.paths[row] for row in np.flatnonzero(is_new)}}
    named = "; ".join(f"{how}: {some(sorted(paths))}" for how, paths in changes.items() if paths)

    settings, checkpoint = saved.run_settings, RunFolder(run).newest_first()[0]
    next_run = next(path for n in count(2) if not (path := Path(f"{run if run.name else run / 'run'}-{n}")).exists())
    epochs = settings.epochs - len(saved.run_state.history) or settings.epochs
    words: list[object] = ["--data", config.data, "--init", checkpoint, "--run", next_run, "--epochs", epochs]
    words += ["--batch-size", settings.batch_size, *["--freeze", str(settings.freeze)] * bool(settings.freeze)]
    words += ["--lr", config.lr] if config.lr else []
    words += [] if config.balance is None else ["--balance" if config.balance else "--no-balance"]
    words += ["--sample-range", *config.sample_range] if config.sample_range else []
    return (
        f"The run in {run} cannot continue, because its photos have changed{f' ({named})' * bool(named)}. "
        f"Undo that, or go on from its weights: `alexnet-cupy train {' '.join(quote(str(word)) for word in words)}`."
    )


def _settings(
    config: TrainConfig, recipe: TrainingSpec, split: Split, earlier: Settings | None, hardware: dict[str, str]
) -> Settings:
    defaults = {
        "batch_size": recipe.batch_size,
        "epochs": recipe.epochs,
        "lr": recipe.learning_rate / (fine_tuning.LR_DIVISOR if config.init else 1),
        "schedule": "cosine" if config.init else recipe.schedule,  # fine-tuning is too short for milestones
        "warmup": min(recipe.warmup, (config.epochs or recipe.epochs) // 2),
        "balance": are_uneven(split.labels),
    }
    remembered = earlier.model_dump(include=REMEMBERED) if earlier else {}
    given = {name: value for name, value in config.group(Hyperparameters).items() if value is not None}
    given |= {} if config.keep_epochs is None else {"keep_epochs": config.keep_epochs}
    init = printable(Path(config.init).as_posix()) if config.init else None
    facts = {"data": split.fingerprint, "train_images": len(split), "init": file_name(init), "init_key": _key_of(init)}
    return Settings.model_validate(defaults | remembered | given | {"without": config.ablations} | facts | hardware)


def _key_of(init: str | None) -> str | None:
    return init and f"{zlib.crc32(init.encode()):08x}"


def _new_run(
    config: TrainConfig, model: ModelSpec, settings: Settings, split: Split, init: WeightsFile | None, gpu: int | None
) -> WeightsFile:
    require_classes(split)
    require_sound_groups(model, settings, frozen := fine_tuning.frozen_layers(model, config.freeze))
    ranges = split.sample_ranges
    if OF_PHOTOS not in split.fingerprint:  # or it was made for this net
        wanted = Preprocessing.of(model.input, init.sample_ranges if init else {}, config.sample_range)
        ranges = split.as_seen_with(wanted).preprocessing.ranges
    settings.mirrors = model.training.mirrors and _may_mirror(config, model, split, init)
    model = with_mirrors(model, settings.mirrors)
    mean, weights = mean_to_subtract(model.input, split.mean), initial_weights(model, len(split.classes), settings.seed)
    start = WeightsFile(model, split.classes, split.class_names, mean, weights, sample_ranges=ranges)
    knows_the_classes = False
    if init:
        start, knows_the_classes = fine_tuning.take_layers(start, init, Path(config.init or ""), frozen)
        if not config.lr:
            few = min(fine_tuning.SAMPLE_IMAGES, len(split))
            sample = np.stack([split.image(place * len(split) // few) for place in range(few)])
            settings.lr = fine_tuning.safe_lr(start, frozen, sample, settings, knows_the_classes, gpu)
    elif frozen:
        log.warning("Without --init, the frozen layers (%s) keep their random weights.", ", ".join(frozen))
    schedule = LrSchedule.start(
        model.training, settings.schedule, settings.lr, settings.total_steps, settings.warmup * settings.steps_per_epoch
    )
    if min(schedule.milestones, default=0) > schedule.end:
        log.warning("The learning rate will never fall: the model's milestones lie beyond the model's epochs.")
    state = TrainerState(schedule=schedule, scores_start=knows_the_classes)
    return replace(start, settings=settings, state=state).having_learnt(split.digests, split.spectra())


def _may_mirror(config: TrainConfig, model: ModelSpec, split: Split, init: WeightsFile | None) -> bool:
    """Tests the photos, unless a flag or the model's file has chosen, or the net of `--init` has for these classes."""
    is_in_file = (config.model or not init) and "mirrors" in model.training.model_fields_set
    has_chosen = init and (init.adaptation or (init.settings and init.settings.mirrors))
    is_inherited = init and has_chosen and class_order(init.classes, split.classes)
    return bool(config.mirrors or is_in_file or is_inherited or not model.training.crops) or not mirrors_harm(split)


def _resumed_state(saved: WeightsFile, model: ModelSpec, settings: Settings, run: Path) -> TrainerState:
    if not (saved.settings and saved.state and saved.momentum):
        raise AlexNetError(f"The checkpoint in {run} has no momentum, so it cannot be resumed. Choose another --run.")
    if difference := next(_differences(saved.model, saved.settings, model, settings), None):
        raise AlexNetError(
            f"The run in {run} cannot continue, because {difference}. Repeat its command, or choose another --run."
        )
    for name in MAY_CHANGE:
        if (old := getattr(saved.settings, name)) != (new := getattr(settings, name)):
            log.info("Changed at step %s: %s, from %s to %s.", f"{saved.step:,}", name, old, new)

    state = saved.state.model_copy(deep=True)
    if settings.epochs != saved.settings.epochs:
        state.schedule.extend(saved.step, settings.total_steps, model.training)
    if settings.lr != saved.settings.lr:
        state.schedule.set_lr(saved.step, settings.lr)
    elif settings.epochs != saved.settings.epochs and state.schedule.kind == "cosine":
        lr = state.schedule.at(saved.step, model.training)
        if lr < settings.lr / 100 and saved.step >= state.schedule.warmup:
            log.warning("The cosine has fallen to %.2g, so more epochs will change little. Give a new --lr too.", lr)
    return state


def _differences(old_model: ModelSpec, old: Settings, model: ModelSpec, new: Settings) -> Iterator[str]:
    """Yields the changes that a run cannot continue with. A model's file may be renamed, if nothing else changes."""
    edits = [*_edits(old_model.model_dump(exclude={"name"}), model.model_dump(exclude={"name"}), "")]
    has_same_init = (old.init_key or _key_of(old.init)) == new.init_key
    if edits and old_model.name != model.name and has_same_init:
        yield f"--model was {old_model.name} and is now {model.name}"
    if old.data != new.data:
        yield "--data is not the prepared set or the photos that it began with"
    if not has_same_init:
        before, after = _as_typed(file_name(old.init)), _as_typed(new.init)
        yield f"--init was {before} and is now {after}" + " by another path" * (before == after)
    for name in (field.name for field in fields(Hyperparameters) if field.name not in MAY_CHANGE):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield f"--{name.replace('_', '-')} was {_as_typed(was)} and is now {_as_typed(now)}"
    if new.epochs < old.epochs:
        yield f"--epochs was {old.epochs} and is now {new.epochs}; it may only grow (--steps stops a run early)"
    yield from edits


def _as_typed(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value in (None, []) else ", ".join(value) if isinstance(value, list) else str(value)


def _edits(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        old, new = dict(enumerate(old, 1)), dict(enumerate(new, 1))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _edits(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    elif place == "layers":
        yield f"the model had {len(old)} layers and now has {len(new)}"
    elif old != new:
        before, after = ("not given" if value is None else value for value in (old, new))
        yield f"the model's {place} was {before} and is now {after}"
