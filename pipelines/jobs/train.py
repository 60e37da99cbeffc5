"""`train`: puts the data, a model, the devices and a run folder together. `train_on` has the steps of a run."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from signal import Signals

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.devices import choose_devices, describe
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.checkpoint.run_folder import RunFolder, remember_data
from alexnet_cupy.checkpoint.state import OF_PHOTOS, Epoch, Scored
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.config import Hyperparameters, RunOptions, TrainConfig
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.inference.estimates import count_scored
from alexnet_cupy.inference.metrics import are_uneven, describe_unevenness
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.images import unseen
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.feeds.loaders import Sampling, choose_loader, open_feeds
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan, validation_plans
from alexnet_cupy.pipelines.jobs.starting_point import list_photos, model_to_train, peek, starting_point
from alexnet_cupy.published import KNOWN_LOSSES, has_known_run, introduce_known_run
from alexnet_cupy.text import in_units
from alexnet_cupy.training import replicas
from alexnet_cupy.training.checkpointer import Checkpointer, open_run_folder
from alexnet_cupy.training.fine_tuning import frozen_layers
from alexnet_cupy.training.health import warn_of_idle_replicas, warn_of_too_few_photos
from alexnet_cupy.training.loop import Trainer
from alexnet_cupy.training.run_log import RunLog, recording
from alexnet_cupy.training.signals import FROM_THE_FIRST_STEP, Interruption


@dataclass(frozen=True)
class Outcome:
    run: Path
    """Where the run folder is now. It may have been moved during training."""
    summary: list[str]
    is_finished: bool
    signal: Signals | None
    gpu_id: int | None


@dataclass(frozen=True)
class Caller:
    """What differs between the command and the Python function. Only rank 0 calls `report` and `on_epoch`."""

    interruption: Interruption = field(default_factory=Interruption)
    report: Callable[[Outcome], None] = lambda _: None
    on_epoch: Callable[[Epoch], None] | None = None
    owns_process: bool = True
    """False inside a user's program, which must not be restarted, nor have its current GPU changed."""


def train(config: TrainConfig, caller: Caller) -> Outcome:
    """Starts the replicas if there are to be several, prepares the photos, chooses the devices, and trains."""

    def columns() -> int:
        return model_to_train(config, None if config.model else peek(config)).columns

    if replicas.count_ranks() == 1 and (count := replicas.count_replicas(config, columns)) > 1:
        if caller.owns_process:
            replicas.restart_as_replicas(count, caller.interruption.signal)
        raise AlexNetError(
            f"These GPUs make {count} replicas, each a process of its own. "
            f"Start the script with `mpiexec -n {count} python`, or use `alexnet-cupy train`."
        )
    # Photos are prepared first: once the ranks have met, they do not wait that long for one another.
    with (
        recording(config.data, config.run, config.init, config.model) as run_log,
        _prepared_data(config, caller) as prepared,
        replicas.init_process_group() as world,
    ):
        if world.size > 1:
            devices = replicas.assign_devices(world, config, world.from_rank_0(columns))
        else:
            devices = choose_devices(config.gpu_ids, config.cpu, config.precision, not caller.owns_process)
        outcome = train_on(config, prepared, devices, world, caller, run_log)
        if world.rank == 0:
            caller.report(outcome)  # before the other ranks exit, since a launcher may then end this one
        return outcome


def train_on(
    config: TrainConfig, prepared: Path, devices: Sequence[Device], world: ProcessGroup, caller: Caller, run_log: RunLog
) -> Outcome:
    # 1. Open the data.
    training, validation = open_split(prepared, "train"), open_split(prepared, "val")
    _require_same_job(world, config, training)
    local_ranks = world.gather(host := socket.gethostname()).count(host)
    loader = choose_loader(config.loader, devices[0], [training, validation])

    with ExitStack() as stack:
        # 2. Rank 0 opens the run folder and finds the weights to start from.
        checkpointer: Checkpointer | None = None

        def open_run() -> WeightsFile:
            nonlocal checkpointer
            checkpointer = stack.enter_context(open_run_folder(Path(config.run), config.tensorboard))
            hardware = _hardware(devices, world) | {"loader": loader}
            return starting_point(config, [training, validation], checkpointer, hardware, devices[0].gpu_id)

        start, signal = world.from_rank_0(open_run), None
        rows, start.run_state.validation = _validation_rows(validation, start)
        if checkpointer:
            checkpointer.begin(start)
        photos = list_photos([training, validation]) if checkpointer and prepared != Path(config.data) else None
        settings, last_step = start.run_settings, start.run_settings.last_step(config.steps)
        if start.has_reached(last_step):
            log.info("The run in %s has already reached step %s.", config.run, f"{start.step:,}")
            if checkpointer:
                remember_data(Path(config.data), checkpointer.lock, photos)
        else:
            # 3. Build the network, and start the data loaders at the run's current step.
            _announce(start, devices, world, training)
            network = _build_network(start, devices, world)
            samplings = _samplings(network, start, training, validation, rows)
            interruption = caller.interruption
            batches, held_out = stack.enter_context(
                open_feeds(loader, config, network.input_stage, samplings, log.info, local_ranks)
            )

            # 4. Train, validate and save, until the last step or a signal.
            stack.enter_context(interruption.by(FROM_THE_FIRST_STEP))
            by_class = settings.balance or are_uneven(training.labels) or are_uneven(validation.labels)
            trainer = Trainer(network, start, training.labels, checkpointer, interruption, by_class, caller.on_epoch)
            del start  # half a gigabyte that the devices now hold
            _announce_memory(devices)
            if checkpointer:
                remember_data(Path(config.data), checkpointer.lock, photos)
                stack.enter_context(run_log.writing(checkpointer.lock))
            signal = trainer.run(batches, held_out, validation.labels[rows], last_step)

        # 5. Finish writing, while signals are still caught.
        if not checkpointer:
            return Outcome(Path(config.run), [], False, signal, devices[0].gpu_id)
        checkpointer.finish()
        summary, is_finished = checkpointer.summary(), checkpointer.saved_step == settings.total_steps and not signal
        run_log.add(*[f"Stopped by {signal.name}."] if signal else [], *summary)
        return Outcome(checkpointer.path, summary, is_finished, signal, devices[0].gpu_id)


@contextmanager
def _prepared_data(config: TrainConfig, caller: Caller) -> Iterator[Path]:
    def stop_if_interrupted() -> None:
        if signal := caller.interruption.signal:
            log.info("Stopped by %s. The same command continues.", signal.name)
            raise SystemExit(128 + signal)

    if not is_photos(data := Path(config.data)):
        yield data
        return
    origin, photos = peek(config), PhotoFolder(data, False, stop_if_interrupted)
    ranges = origin.sample_ranges if origin else {}
    preprocessing = Preprocessing.of(model_to_train(config, origin).input, ranges, config.sample_range)
    if not (origin and RunFolder(Path(config.run)).files()):
        preprocessing = photos.scaled(preprocessing)
    elif preprocessing.ranges != ranges:
        raise AlexNetError(f"The run in {config.run} began with another --sample-range. Choose another --run.")
    else:
        preprocessing = replace(preprocessing, is_exact=OF_PHOTOS in str(origin.trained_on))
        photos.source.search = "full" if origin.spectra.size else "upright"
    launcher = os.getppid() if replicas.count_ranks() > 1 else 0
    with photos.prepared(preprocessing, not caller.owns_process, launcher) as copy:
        yield copy


def _require_same_job(world: ProcessGroup, config: TrainConfig, split: Split) -> None:
    """Each machine may have its own path to the data, and its own devices and loader."""
    flags = config.group(RunOptions) | config.group(Hyperparameters) | {"data": None}
    fingerprints, commands = zip(*world.gather((split.fingerprint, flags)), strict=True)
    for what, values in (("prepared set", fingerprints), ("command", commands)):
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise AlexNetError(f"Ranks 0 and {others[0]} are to train together, but differ in their {what}. Check it.")


def _hardware(devices: Sequence[Device], world: ProcessGroup) -> dict[str, str]:
    places = " and ".join("CPU" if device.gpu_id is None else f"GPU {device.gpu_id}" for device in devices)
    return {"devices": _replicas(world) + places, "precision": devices[0].precision}


def _replicas(world: ProcessGroup) -> str:
    return f"{world.size} replicas, the first on " if world.size > 1 else ""


def _announce(start: WeightsFile, devices: Sequence[Device], world: ProcessGroup, training: Split) -> None:
    action = f"Continuing from step {start.step:,}: training" if start.momentum else "Training"
    log.info("%s %s on %s%s.", action, start.model.name, _replicas(world), describe(devices))
    warn_of_idle_replicas(start.model, start.run_settings.batch_size, world)
    if not (start.run_settings.init or start.step):
        warn_of_too_few_photos(start.model, len(start.classes), len(training))
    if has_known_run(start):
        losses = ", ".join(f"{loss} after {images:,}" for images, loss in KNOWN_LOSSES.items())
        log.info("%s Its loss was %s images.", introduce_known_run(start), losses)
    if not are_uneven(training.labels):
        return
    uneven = describe_unevenness(training.labels, training.class_names)
    if start.run_settings.balance:
        log.info("%s Each class is shown equally often; with --no-balance, each image would be.", uneven)
    else:
        log.warning("%s Without --balance a net may never get a rare class right: watch the mean per class.", uneven)


def _announce_memory(devices: Sequence[Device]) -> None:
    """Every buffer exists before the first step, so this is the run's need, with that of any other program."""
    for gpu_id, gpu in {device.gpu_id: device for device in devices if device.gpu_id is not None}.items():
        used, total = in_units(gpu.total_bytes() - gpu.free_bytes()), in_units(gpu.total_bytes())
        log.info("GPU %d has %s of its %s of memory in use.", gpu_id, used, total)


def _validation_rows(validation: Split, start: WeightsFile) -> tuple[NDArray[np.int64], Scored]:
    """A set that holds only relatives of its training photos still trains, but its interval is 0% to 100%."""
    is_new = unseen(validation, [start])
    are_related = not (is_new.any() or start.run_settings.init)
    if not len(rows := np.flatnonzero(~np.isin(validation.digests, start.digests) if are_related else is_new)):
        raise AlexNetError(
            f"All {len(validation):,} validation photos are among those that the net learns or has learnt from, "
            "or are related to them, so they cannot measure its error. Add other photos."
        )
    scored = count_scored(validation.labels[rows], validation.groups[rows], validation.identities()[rows])
    if are_related:
        log.warning("Every validation photo is related to a training photo, so their error says nothing of new ones.")
        scored.independent = scored.by_class = 1e-9
    elif seen := len(validation) - len(rows):
        log.info("Validation leaves out %s photo(s) that the net has learnt from, or their relatives.", f"{seen:,}")
    return rows, scored


def _build_network(start: WeightsFile, devices: Sequence[Device], world: ProcessGroup) -> Network:
    settings, frozen = start.run_settings, frozen_layers(start.model, start.run_settings.freeze)
    net = start.model, len(start.classes), start.mean, devices, settings.batch_size
    return Network(*net, seed=settings.seed, frozen=frozen, world=world, set_size=settings.train_images)


def _samplings(
    network: Network, start: WeightsFile, training: Split, validation: Split, rows: NDArray[np.int64]
) -> list[Sampling]:
    """Returns this rank's share of every training batch and of every validation batch, both without end."""
    settings = start.run_settings
    colours, labels = training.colours(), training.labels if settings.balance else None
    plan = TrainingPlan(start.model, len(training), settings.batch_size, settings.seed, *colours, labels)
    centres = [batch.share(network.places) for batch in validation_plans(start.model, rows, settings.batch_size)]
    return [
        Sampling(training, (batch.share(network.places) for batch in plan.batch_plans(start.step)), len(training)),
        Sampling(validation, cycle(centres), sum(len(batch.rows) for batch in centres)),
    ]
