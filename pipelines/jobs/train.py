"""`train`: puts a prepared set, a model, the devices and a run folder together."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from signal import Signals
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.devices import choose_devices, describe
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.process_group import SINGLE_PROCESS, ProcessGroup
from alexnet_cupy.batch import with_top5
from alexnet_cupy.checkpoint.state import Epoch, Settings, TrainerState
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import ShowProgress, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.metrics import are_uneven, describe_unevenness
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.feeds.loaders import FeedOptions, Sampling, choose_loader, open_feeds
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan, validation_draws
from alexnet_cupy.pipelines.jobs.starting_point import Request, peek_model, starting_point
from alexnet_cupy.training.checkpointer import RunFolder, open_run_folder
from alexnet_cupy.training.fine_tuning import frozen_layers
from alexnet_cupy.training.health import LossWatch, warn_of_idle_replicas
from alexnet_cupy.training.loop import OnEpoch, StepSync, Trainer
from alexnet_cupy.training.replicas import (
    Placement,
    count_ranks,
    count_replicas,
    deal_devices,
    init_process_group,
    restart_as_replicas,
)
from alexnet_cupy.training.signals import FROM_THE_FIRST_STEP, Interruption

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    step: int
    settings: Settings
    classes: int
    signal: Signals | None
    run: Path
    """Where the folder is by now."""
    best: Epoch | None
    """That of `best.h5`, if there is one."""
    gpu_id: int | None

    def describe(self) -> Iterator[str]:
        yield f"{self.run / 'last.h5'}: step {self.step:,} of {self.settings.total_steps:,}."
        if best := self.best:
            errors = f"{best.val_top1_error:.1%}{with_top5(best.val_top5_error, self.classes)}"
            which = f"epoch {best.epoch}" if best.epoch else "the net of --init, which no epoch has beaten"
            yield f"{self.run / 'best.h5'}: {which}, validation error {errors} with the centre crop."
            if best.val_mean_class_error is not None:
                mean = best.val_mean_class_error
                yield f"Its mean error per class is {mean:.1%}. `eval --per-class` lists the classes."


@dataclass(frozen=True)
class Caller:
    """Whoever asked for the run. Among replicas, only the leader shows progress and reports."""

    report: Callable[[Outcome], None]
    interruption: Interruption
    on_epoch: OnEpoch = lambda _: None
    owns_process: bool = True
    """The command does. Someone else's program must not be started again, nor have its current card changed."""


def train(request: Request, placement: Placement, feed: FeedOptions, caller: Caller) -> Outcome:
    """Given GPUs for several replicas, the command becomes their launcher."""
    interruption, as_guest = caller.interruption, not caller.owns_process
    count = count_replicas(placement, lambda: peek_model(request).columns) if count_ranks() == 1 else 1
    if count > 1 and as_guest:
        raise AlexNetError(
            f"These GPUs make {count} replicas, each a process of its own. "
            f"Start the script with `mpiexec -n {count} python`, or use `alexnet-cupy train`."
        )
    if count > 1:
        restart_as_replicas(count, interruption.signal)
    # Photos are prepared first: once replicas have met, they do not wait that long for one another.
    with _with_prepared_data(request, caller) as request, init_process_group() as world:
        if world.size > 1:
            devices = deal_devices(world, placement, world.from_rank_0(lambda: peek_model(request).columns))
        else:
            devices = choose_devices(placement.gpus, placement.cpu, placement.precision, as_guest)
        if world.rank:
            return train_on(request, devices, feed, lambda *_: None, world, interruption)
        with progress("Step") as show_progress:
            outcome = train_on(request, devices, feed, show_progress, world, interruption, caller.on_epoch)
        caller.report(outcome)  # before the others leave, since a launcher may then end this one
        return outcome


@contextmanager
def _with_prepared_data(request: Request, caller: Caller) -> Iterator[Request]:
    interruption = caller.interruption

    def stop_if_interrupted() -> None:
        if interruption.signal:
            log.info("Stopped by %s. The same command continues.", interruption.signal.name)
            raise SystemExit(128 + interruption.signal)

    if not is_photos(request.data):
        yield request
        return
    size = peek_model(request).input.size
    launcher = os.getppid() if count_ranks() > 1 else None
    with PhotoFolder(request.data, False, stop_if_interrupted).prepared(
        size, None, not caller.owns_process, launcher
    ) as data:
        yield replace(request, data=data)


def train_on(
    request: Request,
    devices: Sequence[Device],
    feed: FeedOptions,
    show_progress: ShowProgress,
    world: ProcessGroup = SINGLE_PROCESS,
    interruption: Interruption | None = None,
    on_epoch: OnEpoch = lambda _: None,
) -> Outcome:
    training, validation = open_split(request.data, "train"), open_split(request.data, "val")
    _require_one_job(world, request, training)
    loader = choose_loader(feed.loader, devices[0], [training, validation])
    # Replicas on the CPU share one memory, and each would claim half of it.
    feed = replace(feed, loader=loader, may_cache=feed.may_cache and (world.size == 1 or devices[0].gpu_id is not None))
    places = " and ".join("CPU" if device.gpu_id is None else f"GPU {device.gpu_id}" for device in devices)
    replicas = f"{world.size} replicas, the first on " if world.size > 1 else ""
    hardware = {"devices": replicas + places, "precision": devices[0].precision, "loader": loader}

    with ExitStack() as stack:
        folder: RunFolder | None = None

        def open_run() -> WeightsFile:
            nonlocal folder
            folder = stack.enter_context(open_run_folder(request.run, request.tensorboard))
            return starting_point(request, training, folder, hardware)

        start = world.from_rank_0(open_run)
        model, settings, state = start.model, start.settings, start.state
        assert settings and state
        classes, interruption = len(start.classes), interruption or Interruption()

        def outcome(step: int, signal: Signals | None = None) -> Outcome:
            if not folder:
                return Outcome(step, settings, classes, signal, request.run, None, devices[0].gpu_id)
            folder.finish()  # while signals are still caught
            return Outcome(step, settings, classes, signal, folder.path, _best_epoch(folder, state), devices[0].gpu_id)

        last_step = settings.total_steps if request.steps is None else min(request.steps, settings.total_steps)
        is_validated = len(state.history) == start.step // settings.steps_per_epoch
        if start.momentum and start.step >= last_step and is_validated:
            log.info("The run in %s has already reached step %s.", request.run, f"{start.step:,}")
            return outcome(start.step)

        action = f"Continuing from step {start.step:,}: training" if start.momentum else "Training"
        log.info("%s %s on %s%s.", action, model.name, replicas, describe(devices))
        if are_uneven(training.labels):
            _describe_balance(training, settings.balance)
        unseen = _unseen_rows(validation, start)
        warn_of_idle_replicas(model, settings.batch_size, world)
        frozen = frozen_layers(model, settings.freeze)
        options: dict[str, Any] = {"seed": settings.seed, "frozen": frozen, "world": world, "set_size": len(training)}
        network = Network(model, classes, start.mean, devices, settings.batch_size, **options)
        samplings = _samplings(network, settings, start.step, training, validation, unseen)
        batches, held_out = stack.enter_context(
            open_feeds(feed, network.input_stage, samplings, log.info, lambda: bool(interruption.signal))
        )
        sync = StepSync(network, stack.enter_context(interruption.by(FROM_THE_FIRST_STEP)))
        shown = np.unique(training.labels) if settings.balance else training.labels
        watch = LossWatch(shown, model.training.label_smoothing)
        reports_classes = settings.balance or are_uneven(training.labels) or are_uneven(validation.labels)
        trainer = Trainer(network, start, folder, watch, sync, show_progress, reports_classes, on_epoch)
        del start  # half a gigabyte that the devices now hold
        trainer.run(batches, held_out, validation.labels[unseen], last_step)
        return outcome(trainer.step, sync.signal)


def _describe_balance(training: Split, balance: bool) -> None:
    uneven = describe_unevenness(training.labels, training.class_names)
    if balance:
        log.info("%s Each class is shown equally often; with --no-balance, each image would be.", uneven)
    else:
        log.warning("%s Without --balance a net may never get a rare class right: watch the mean per class.", uneven)


def _unseen_rows(validation: Split, start: WeightsFile) -> NDArray[np.int64]:
    rows = np.flatnonzero(~np.isin(validation.digests, start.digests))
    if not len(rows):
        raise AlexNetError(
            f"All {len(validation):,} validation photos are among those that the net learns or has learnt from, "
            "so they cannot measure its error. Add other photos."
        )
    if seen := len(validation) - len(rows):
        log.info("Validation leaves out %s photo(s) that the net has learnt from.", f"{seen:,}")
    return rows


def _best_epoch(folder: RunFolder, state: TrainerState) -> Epoch | None:
    best = folder.read_if_whole("best.h5", with_weights=False)
    if best and best.state and best.state.newest:
        return best.state.newest
    if state.best_step is not None:
        log.warning("The best epoch's weights, from step %s, have been deleted or damaged.", f"{state.best_step:,}")
    return None


def _samplings(
    network: Network, settings: Settings, step: int, training: Split, validation: Split, rows: NDArray[np.int64]
) -> list[Sampling]:
    model, batch_size, own = network.model, settings.batch_size, network.places
    colours, labels = (training.eigenvalues, training.eigenvectors), training.labels if settings.balance else None
    plan = TrainingPlan(model, len(training), batch_size, settings.seed, *colours, labels)
    centres = validation_draws(model, rows, batch_size)
    return [
        (training, (draw.share(own) for draw in plan.draws(step))),
        (validation, cycle([draw.share(own) for draw in centres])),
    ]


def _require_one_job(world: ProcessGroup, request: Request, split: Split) -> None:
    """Each machine may keep its copy of the data where it likes."""
    fingerprints, requests = zip(*world.gather((split.fingerprint, replace(request, data=Path()))), strict=True)
    for what, values in (("prepared set", fingerprints), ("command", requests)):
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise AlexNetError(f"Ranks 0 and {others[0]} are to train together, but differ in their {what}. Check it.")
