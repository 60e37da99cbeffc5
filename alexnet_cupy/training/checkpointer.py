"""Writes the run folder. Whenever the process dies, what is left in the folder can be read and resumed.

last.h5, previous.h5        the two newest checkpoints, with momentum
best.h5                     the weights of the epoch with the lowest validation error
epochs/N.h5                 the weights after each epoch of --keep-epochs
filter_history.h5           the first layer's filters after each epoch
metrics.jsonl, curves.png   the logs, made from the checkpoint's history, so no epoch is missing or repeated
run.log, data-path.json     see `run_log.py` and `checkpoint/run_folder.py`
"""

import time
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal

import numpy as np

from alexnet_cupy.checkpoint.run_folder import EPOCHS, RunFolder
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, requiring_extra
from alexnet_cupy.files.atomic import FileInUseError, duplicate, replacing, require_room, wait_until_closed
from alexnet_cupy.files.hdf5 import DamagedFileError
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.outputs import require_replaceable
from alexnet_cupy.inference.estimates import Errors
from alexnet_cupy.models.weights import Weights, by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.text import some
from alexnet_cupy.training import filter_history
from alexnet_cupy.training.filter_history import FilterHistory
from alexnet_cupy.training.health import DivergenceError

if TYPE_CHECKING:
    from alexnet_cupy.training.tensorboard import TensorBoardLog


SECONDS_BETWEEN_SAVES = 300.0
SECONDS_TO_WRITE = 30.0
"""A write that takes longer is held up, as it is on Windows by a program that has the file open. Training goes on."""
TIME_SHARE = 0.03
"""With very short epochs, saving may take this share of the time, and drawing the curves as much again."""
SECONDS_TO_DRAW = 0.5
"""An estimate, for before the curves have been drawn once."""


class Throttle:
    """Keeps work that can wait to `TIME_SHARE` of the time, but never delays it beyond the next timed save."""

    def __init__(self, expected_seconds: float = 0) -> None:
        self._began, self._next = 0.0, time.monotonic() + expected_seconds / TIME_SHARE

    @property
    def allows(self) -> bool:
        return time.monotonic() >= self._next

    def begin(self) -> None:
        self._began, self._next = time.monotonic(), inf

    def end(self) -> None:
        """Does nothing unless `begin` was called. It may be called on another thread."""
        if self._next == inf:
            self._next = self._began + min((time.monotonic() - self._began) / TIME_SHARE, SECONDS_BETWEEN_SAVES)


class Checkpointer:
    """Copies the network's weights to the host, and writes them on another thread while training goes on.

    Only rank 0 has one.
    """

    def __init__(self, lock: FolderLock, writer: ThreadPoolExecutor, tensorboard: "TensorBoardLog | None") -> None:
        self.lock, self._writer, self._tensorboard = lock, writer, tensorboard
        self._save_throttle, self._draw_throttle = Throttle(), Throttle(SECONDS_TO_DRAW)
        self._writing: Future[None] | None = None
        self._last_is_damaged = False
        self._unsaved_best: WeightsFile | None = None
        self._undrawn: WeightsFile | None = None
        self._filters: FilterHistory | None = None
        self._written_filters: FilterHistory | None = None
        self._in_use = set[Path]()
        self.saved_at = time.monotonic()

    @property
    def path(self) -> Path:
        return self.lock.locate()

    def read(self, name: str, with_weights: bool = True) -> WeightsFile | None:
        """Returns one of the folder's weights files, or None if it is missing or damaged."""
        self.wait()
        with suppress(AlexNetError):
            return read_weights(self.path / name, with_momentum=with_weights, with_weights=with_weights)
        return None

    # Before training

    def latest(self) -> WeightsFile | None:
        """Returns the newest checkpoint that is not damaged, or None if the run is new."""
        last, previous = self.path / "last.h5", self.path / "previous.h5"
        if not (last.exists() or previous.exists()):
            if held := [*(folder := RunFolder(self.path)).files(), *folder.kept_epochs().values()]:
                raise AlexNetError(f"{held[0].parent} holds {held[0].name} but no checkpoint. Choose another --run.")
            for name in ("metrics.jsonl", "curves.png", filter_history.FILE_NAME):
                require_replaceable(self.path / name, "--run")
            return None
        try:
            if not last.exists():
                raise DamagedFileError(f"{last} is missing.")
            saved = read_weights(last, with_momentum=True)
        except DamagedFileError as error:
            if not previous.exists():
                raise
            saved = read_weights(previous, with_momentum=True)
            cause = str(error).removesuffix(" Copy it or make it again.")
            log.warning("%s Going back to %s, from step %s.", cause, previous, f"{saved.step:,}")
            self._last_is_damaged = True
        # A best.h5 that is newer than the checkpoint must not be replaced by a worse epoch.
        best = self.read("best.h5", with_weights=False)
        is_same_task = best and (best.model, best.trained_on) == (saved.model, saved.trained_on)
        if best and best.state and saved.state and best.step > saved.step and is_same_task:
            saved.state.best_error, saved.state.best_step = best.state.best_error, best.state.best_step
        return saved

    def repair(self, checkpoint: WeightsFile) -> None:
        """Writes the files that follow from a checkpoint, in case the last process died before it could."""
        if checkpoint.run_state.best_step == checkpoint.step:
            best = self.read("best.h5")
            if not (best and best.step == checkpoint.step):
                self._write_weights("best.h5", replace(checkpoint, momentum=None))
        kept = self.read(f"{EPOCHS}/{len(checkpoint.run_state.history)}.h5")
        if not (kept and kept.step and kept.state and kept.state.history == checkpoint.run_state.history):
            self._write_epoch(checkpoint)
        self._write_logs(checkpoint)

    def plan_kept_epochs(self, start: WeightsFile) -> None:
        """Finds out before the run whether --keep-epochs can be met."""
        settings, wanted = start.run_settings, start.run_settings.kept_epochs
        if strays := [epoch for epoch in wanted if not 0 <= epoch <= settings.epochs]:
            raise AlexNetError(f"--keep-epochs names {strays[0]}, but the run's epochs are 0 to {settings.epochs}.")
        missing = sorted(set(wanted) - RunFolder(self.path).kept_epochs().keys())
        if past := [str(epoch) for epoch in missing if epoch * settings.steps_per_epoch < start.step]:
            log.warning("The run is already past epoch %s, so it is too late to keep that.", some(past))
        if count := len(missing) - len(past):
            size = sum(a.nbytes for a in (*by_full_name(start.weights).values(), start.digests, start.spectra))
            count += 2 if start.momentum else 7  # best.h5, and three checkpoints with momentum while one is written
            require_room(self.path / EPOCHS, count * size, "That includes the checkpoints. Give fewer --keep-epochs.")

    def begin(self, start: WeightsFile) -> None:
        """Follows the run that begins at `start`. The trainer goes on changing `start.state` in place."""
        self._run = start.header()
        self._saved_progress = self._progress(start.step) if start.momentum else None
        if (first := start.model.layers[0]).type == "conv" and not start.run_settings.freeze:
            initial = {0: start.weights[first.name]["weight"]}
            self._filters = filter_history.read_filter_history(self.path, start) if start.step else initial

    # During training

    def keep_filters(self, network: Network, epoch: int) -> None:
        if self._filters is not None:
            name = network.weighted[0].name
            self._filters = filter_history.with_epoch(self._filters, epoch, network.read(only=name)[name]["weight"])

    def is_kept(self, step: int, run: WeightsFile | None = None) -> bool:
        """Whether a kept epoch ends here. A run that has gone back replaces its old files, so they never disagree."""
        settings, epoch = (run or self._run).run_settings, len((run or self._run).run_state.history)
        is_stale = bool(settings.keep_epochs) and (self.path / EPOCHS / f"{epoch}.h5").exists()
        return step == epoch * settings.steps_per_epoch and (epoch in settings.kept_epochs or is_stale)

    def keep_best(self, network: Network, step: int) -> None:
        """A short epoch may not be saved, so its weights wait in memory for the next checkpoint."""
        network.snapshot()
        self._unsaved_best = self._header_at(network, step)

    @property
    def timed_save_is_due(self) -> bool:
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES and self._write_ends_in_time()

    def save(self, network: Network, step: int, throttled: bool = False) -> None:
        """Starts writing a checkpoint, if the run has moved on since the last one."""
        throttled = throttled and not self.is_kept(step)
        if self._progress(step) == self._saved_progress or (throttled and not self._throttle_allows()):
            return
        self.wait()  # so that only one copy of the weights is ever waiting for the disk
        if throttled:  # timed saves bypass the throttle, or they could delay the save after a long epoch
            self._save_throttle.begin()
        weights = _finite_weights(network, "master", step)
        checkpoint = replace(self._header_at(network, step), weights=weights, momentum=network.read("velocity"))
        best, self._unsaved_best = self._unsaved_best, None
        if best:
            is_now = best.step == step
            best = replace(best, weights=weights if is_now else _finite_weights(network, "snapshot", best.step))
        self._writing = self._writer.submit(self._write, checkpoint, best, self._filters)
        self._saved_progress, self.saved_at = self._progress(step), time.monotonic()

    def wait(self, block: bool = True) -> None:
        """Waits for the writer's thread, and raises its error, such as a full disk."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _progress(self, step: int) -> tuple[int, Epoch | None]:
        return step, self._run.run_state.newest

    def _throttle_allows(self) -> bool:
        """Nothing is throttled until there is a second checkpoint to fall back on."""
        if not (self.path / "previous.h5").exists():
            self._write_ends_in_time()
        return (self._save_throttle.allows or not (self.path / "previous.h5").exists()) and self._write_ends_in_time()

    def _write_ends_in_time(self) -> bool:
        seconds_left = self.saved_at + SECONDS_TO_WRITE - time.monotonic()
        return not (self._writing and futures.wait([self._writing], seconds_left).not_done)

    def _header_at(self, network: Network, step: int) -> WeightsFile:
        state = self._run.run_state
        if network.loss_scale.dynamic:
            state.loss_scale, state.loss_scale_good_steps = network.loss_scale.read(network.devices[0])
        return replace(self._run, step=step, state=state.frozen())

    # After training

    def rescue_best(self, network: Network) -> None:
        """Writes the best epoch of a run that has failed, if its weights are still only in memory."""
        if best := self._unsaved_best:
            self.wait()
            self._write_weights("best.h5", replace(best, weights=_finite_weights(network, "snapshot", best.step)))

    def roll_back(self, previous: WeightsFile) -> None:
        duplicate(self.path / "previous.h5", self.path / "last.h5", self.lock)
        self._write_logs(previous)

    def finish(self) -> None:
        self.wait()
        self._draw_curves()

    @property
    def saved_step(self) -> int:
        return self._saved_progress[0] if self._saved_progress else 0

    def summary(self) -> list[str]:
        """Returns lines that say what `last.h5` and `best.h5` hold."""
        lines = [f"{self.path / 'last.h5'}: step {self.saved_step:,} of {self._run.run_settings.total_steps:,}."]
        file = self.read("best.h5", with_weights=False)
        if file and (errors := Errors.recorded(file, self._run)):
            epoch, view = len(file.run_state.history), file.preprocessing.view
            which = f"epoch {epoch}" if epoch else "the net of --init, which no epoch has beaten"
            lines.append(f"{self.path / 'best.h5'}: {which}, validation error {errors.by_image}, with {view}.")
            lines += errors.others()
            if errors.by_class:
                lines[-1] += " `eval --per-class` lists the classes."
        elif (best_step := self._run.run_state.best_step) is not None:
            log.warning("The best epoch's weights, from step %s, have been deleted or damaged.", f"{best_step:,}")
        return lines

    # Writing, mostly on the writer's thread

    def _write(self, checkpoint: WeightsFile, best: WeightsFile | None, filters: FilterHistory | None) -> None:
        """Writes the files in an order that is safe wherever the process is killed."""
        if filters and filters is not self._written_filters:  # first, so that no epoch is left out
            filter_history.write_history(self.path, filters, self.lock)
            self._written_filters = filters
        # An earlier best epoch comes before the checkpoint that names it. `repair` can remake only the current one.
        if best and best.step < checkpoint.step:
            self._write_weights("best.h5", best)
        last, previous = self.path / "last.h5", self.path / "previous.h5"
        if last.exists() and not self._last_is_damaged:
            duplicate(last, previous, self.lock)  # not a rename, so that last.h5 is there at every moment
        self._write_weights("last.h5", checkpoint)
        self._last_is_damaged = False
        if best and best.step == checkpoint.step:
            self._write_weights("best.h5", best)
        self._write_epoch(checkpoint)  # `repair` can remake this one too
        self._write_logs(checkpoint)
        self._save_throttle.end()
        if self._draw_throttle.allows:
            self._draw_curves()

    def _write_weights(self, name: str, file: WeightsFile) -> None:
        write_weights(self.path / name, file, self.lock)

    def _write_epoch(self, checkpoint: WeightsFile) -> None:
        if self.is_kept(checkpoint.step, checkpoint):
            require_replaceable(path := self.path / EPOCHS / f"{len(checkpoint.run_state.history)}.h5", "--run")
            path.parent.mkdir(exist_ok=True)
            write_weights(path, replace(checkpoint, momentum=None), SimpleNamespace(locate=lambda: self.path / EPOCHS))

    def _write_logs(self, checkpoint: WeightsFile) -> None:
        folder = self.path
        metrics, curves = folder / "metrics.jsonl", folder / "curves.png"
        lines = "".join(f"{epoch.model_dump_json(exclude_none=True)}\n" for epoch in checkpoint.run_state.history)
        if has_changed := not (metrics.exists() and metrics.read_bytes() == lines.encode()):
            with self._unless_in_use(), replacing(metrics, self.lock) as file:
                file.write(lines.encode())
        if has_changed or not curves.exists() or curves.stat().st_mtime_ns < metrics.stat().st_mtime_ns:
            self._undrawn = checkpoint.header()
        if self._tensorboard:
            self._tensorboard.add(checkpoint, folder / "tensorboard")

    def _draw_curves(self) -> None:
        if self._undrawn:
            self._draw_throttle.begin()
            from alexnet_cupy.figures.curves import draw_curves  # slow to import
            from alexnet_cupy.figures.drawing import save_picture

            checkpoint, self._undrawn = self._undrawn, None
            with self._unless_in_use():
                save_picture(draw_curves(checkpoint), self.path / "curves.png", self.lock, warn=False)
            self._draw_throttle.end()

    @contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """The logs can be made again from any later checkpoint, so a viewer that keeps one open stops nothing."""
        try:
            yield
        except FileInUseError as error:
            if error.path not in self._in_use:
                log.warning("%s is not kept up to date while another program has it open.", error.path)
            self._in_use.add(error.path)


def _finite_weights(network: Network, which: Literal["master", "snapshot"], step: int) -> Weights:
    weights = network.read(which)
    if not all(np.isfinite(array).all() for array in by_full_name(weights).values()):
        raise DivergenceError(f"the weights are not finite at step {step:,}")
    return weights


@contextmanager
def open_run_folder(path: Path, with_tensorboard: bool = False) -> Iterator[Checkpointer]:
    """Locks the folder, so that only one trainer writes to it."""
    tensorboard = None
    if with_tensorboard:
        with requiring_extra("tensorboard", "--tensorboard"):
            from alexnet_cupy.training.tensorboard import TensorBoardLog
        tensorboard = TensorBoardLog()
    taken, unusable = f"Another `train` is using {path}. Wait for it", f"Cannot use {path} as the run folder"
    with locked_folder(path, "--run", if_taken=taken, if_unusable=unusable) as lock:
        # Now, while Ctrl-C still ends the wait. The notebook that is calling may itself have one of them open.
        for name in ("last.h5", "previous.h5", "best.h5", filter_history.FILE_NAME):
            wait_until_closed(path / name, is_patient=True)
        writer = ThreadPoolExecutor(1, "alexnet-writer")
        checkpointer = Checkpointer(lock, writer, tensorboard)
        try:
            yield checkpointer
        except AlexNetError:
            with suppress(AlexNetError):  # the curves help most when a run has failed
                checkpointer.finish()
            raise
        finally:
            writer.shutdown()
            if tensorboard:
                tensorboard.close()


def read_history(run: Path) -> list[Epoch]:
    metrics = run / "metrics.jsonl"
    if not metrics.is_file():
        raise AlexNetError(f"{run} is not a run folder: it has no metrics.jsonl. Check the path.")
    try:
        history = [Epoch.model_validate_json(line) for line in metrics.read_text("utf-8-sig").splitlines() if line]
    except ValueError as error:
        raise AlexNetError(f"{metrics} is damaged. Repeat the run's `train`, which writes it again.") from error
    if not history:
        raise AlexNetError(f"The run in {run} has not finished an epoch. Train it further.")
    return history
