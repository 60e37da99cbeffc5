"""The run folder."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from alexnet_cupy.checkpoint.state import Epoch, TrainerState
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.errors import AlexNetError, requiring_extra
from alexnet_cupy.files.atomic import duplicate, replacing
from alexnet_cupy.files.hdf5 import DamagedFileError
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.outputs import require_replaceable
from alexnet_cupy.models.weights import Weights, by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.training import filter_history
from alexnet_cupy.training.filter_history import FilterHistory, with_epoch
from alexnet_cupy.training.health import DivergenceError

if TYPE_CHECKING:
    from alexnet_cupy.training.tensorboard import Board

SHARE = 0.03
"""For the checkpoints, and as much again for the curves: with the last of each, under a tenth."""
LONGEST_WAIT = 300.0

SECONDS_TO_DRAW = 0.5
"""A first guess."""

log = logging.getLogger(__name__)


class Throttle:
    def __init__(self, expected_seconds: float = 0) -> None:
        self._began, self._next = 0.0, time.monotonic() + expected_seconds / SHARE

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def begin(self) -> None:
        self._began, self._next = time.monotonic(), inf

    def end(self) -> None:
        """Perhaps on another thread. Work that was not begun here does not count."""
        if self._next == inf:
            self._next = self._began + min((time.monotonic() - self._began) / SHARE, LONGEST_WAIT)


class Records:
    """All are made from a checkpoint's own history, so they can have neither a gap nor a repeat."""

    def __init__(self, lock: FolderLock, board: "Board | None") -> None:
        self._lock, self._board, self._throttle = lock, board, Throttle(SECONDS_TO_DRAW)
        self._undrawn: WeightsFile | None = None

    def follow(self, checkpoint: WeightsFile) -> None:
        assert checkpoint.state
        folder = self._lock.locate()
        metrics, curves = folder / "metrics.jsonl", folder / "curves.png"
        lines = "".join(f"{epoch.model_dump_json()}\n" for epoch in checkpoint.state.history).encode()
        if has_changed := not (metrics.exists() and metrics.read_bytes() == lines):
            with replacing(metrics, self._lock) as draft:
                draft.write(lines)
        if has_changed or not curves.exists() or curves.stat().st_mtime_ns < metrics.stat().st_mtime_ns:
            self._undrawn = checkpoint.header()
        if self._board:
            self._board.add(checkpoint, folder / "tensorboard")

    def draw(self, if_due: bool = False) -> None:
        if self._undrawn and (self._throttle.is_due or not if_due):
            self._throttle.begin()
            from alexnet_cupy.figures.curves import draw_curves  # slow to import
            from alexnet_cupy.figures.drawing import save_picture

            checkpoint, self._undrawn = self._undrawn, None
            save_picture(draw_curves(checkpoint), self._lock.locate() / "curves.png", self._lock, warn=False)
            self._throttle.end()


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


class RunFolder:
    """Files are written on a thread of their own, while training goes on."""

    def __init__(self, lock: FolderLock, writer: ThreadPoolExecutor, records: Records) -> None:
        self._lock, self._writer, self._records = lock, writer, records
        self._writing: Future[None] | None = None
        self._last_is_damaged = False
        self._throttle = Throttle()
        self._written_filters: FilterHistory | None = None

    @property
    def path(self) -> Path:
        return self._lock.locate()

    def checkpoint(self) -> WeightsFile | None:
        """The newest that is whole; None if the run is new."""
        last, previous = self.path / "last.h5", self.path / "previous.h5"
        if not (last.exists() or previous.exists()):
            if (self.path / "best.h5").exists():
                raise AlexNetError(
                    f"{self.path} holds best.h5 but no checkpoint to continue from, as after `adapt`. "
                    "Choose another --run, or move that file."
                )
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

        # A best.h5 from after the checkpoint must not give way to a worse epoch.
        best = self.read_if_whole("best.h5", with_weights=False)
        if best and best.state and saved.state and best.step > saved.step and _is_same_task(best, saved):
            saved.state.best_error, saved.state.best_step = best.state.best_error, best.state.best_step
        return saved

    def read_if_whole(self, name: str, with_weights: bool = True) -> WeightsFile | None:
        self.wait()
        with suppress(AlexNetError):
            return read_weights(self.path / name, with_momentum=with_weights, with_weights=with_weights)
        return None

    def filter_history(self, start: WeightsFile) -> FilterHistory | None:
        """As far as the run's starting point; None if it has no filters that learn."""
        assert start.settings
        if (first := start.model.layers[0]).type != "conv" or start.settings.freeze:
            return None
        if start.step == 0:
            return {0: start.weights[first.name]["weight"]}
        return filter_history.read_filter_history(self.path, start)

    @property
    def has_time_to_save(self) -> bool:
        """Until there is a checkpoint to fall back on, always."""
        if not (self.path / "previous.h5").exists():
            self.wait()
            if not (self.path / "previous.h5").exists():
                return True
        return self._throttle.is_due

    def begin_save(self, is_paced: bool) -> None:
        """The save of every five minutes is not, or it would put off that of a long epoch's end."""
        self.wait()  # so that only one copy of the weights is ever waiting for the disk
        if is_paced:
            self._throttle.begin()

    def save(self, checkpoint: WeightsFile, best: WeightsFile | None, filters: FilterHistory | None) -> None:
        """Start writing, and return."""
        self._writing = self._writer.submit(self._write, checkpoint, best, filters)

    def save_best(self, best: WeightsFile) -> None:
        self.wait()
        self._write_weights("best.h5", best)

    def repair(self, checkpoint: WeightsFile) -> None:
        """A process may have died between its checkpoint and the files that follow from it."""
        assert checkpoint.state
        if checkpoint.state.best_step == checkpoint.step:
            best = self.read_if_whole("best.h5")
            if not (best and best.step == checkpoint.step):
                self.save_best(replace(checkpoint, momentum=None))
        self._records.follow(checkpoint)

    def go_back(self, previous: WeightsFile) -> None:
        duplicate(self.path / "previous.h5", self.path / "last.h5", self._lock)
        self._records.follow(previous)

    def wait(self, block: bool = True) -> None:
        """Raises what the writer met, such as a full disk."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def finish(self) -> None:
        self.wait()
        self._records.draw()

    def _write(self, checkpoint: WeightsFile, best: WeightsFile | None, filters: FilterHistory | None) -> None:
        if filters and filters is not self._written_filters:  # first, so that a kill leaves no epoch out
            filter_history.write_history(self.path, filters, self._lock)
            self._written_filters = filters
        # No checkpoint may name a best epoch whose weights a kill could lose. `repair` can remake only its own.
        if best and best.step < checkpoint.step:
            self._write_weights("best.h5", best)
        last, previous = self.path / "last.h5", self.path / "previous.h5"
        if last.exists() and not self._last_is_damaged:
            duplicate(last, previous, self._lock)  # not a rename, so that last.h5 is there at every moment
        self._write_weights("last.h5", checkpoint)
        self._last_is_damaged = False
        if best and best.step == checkpoint.step:
            self._write_weights("best.h5", best)
        self._records.follow(checkpoint)
        self._throttle.end()
        self._records.draw(if_due=True)

    def _write_weights(self, name: str, file: WeightsFile) -> None:
        write_weights(self.path / name, file, self._lock)


def _is_same_task(*files: WeightsFile) -> bool:
    return len({(file.model, file.settings and file.settings.data) for file in files}) == 1


@contextmanager
def open_run_folder(path: Path, tensorboard: bool = False) -> Iterator[RunFolder]:
    """Only one trainer at a time."""
    board = None
    if tensorboard:
        with requiring_extra("tensorboard", "--tensorboard"):
            from alexnet_cupy.training.tensorboard import Board
        board = Board()
    with (
        locked_folder(
            path,
            "--run",
            if_taken=f"Another `train` is using {path}. Wait for it",
            if_unusable=f"Cannot use {path} as the run folder",
        ) as lock,
        ThreadPoolExecutor(1, "alexnet-writer") as writer,
    ):
        folder = RunFolder(lock, writer, Records(lock, board))
        try:
            yield folder
            folder.finish()
        except AlexNetError:
            with suppress(AlexNetError):  # the curves of a run that failed are the most wanted
                folder.finish()
            raise
        finally:
            writer.shutdown()
            if board:
                board.close()


class Saver:
    def __init__(self, network: Network, start: WeightsFile, folder: RunFolder) -> None:
        self._network, self._folder = network, folder
        self._header = start.header()
        self._unsaved_best: WeightsFile | None = None
        self._filters = folder.filter_history(start)
        network.allocate_snapshot()

    def note_filters(self, epoch: int) -> None:
        if self._filters is not None:
            name = self._network.weighted[0].name
            self._filters = with_epoch(self._filters, epoch, self._network.read(only=name)[name]["weight"])

    def note_best(self, step: int, state: TrainerState) -> None:
        """A short epoch may go unsaved, so its weights wait in memory for the next checkpoint."""
        self._network.snapshot()
        self._unsaved_best = self._header_at(step, state)

    def save(self, step: int, state: TrainerState) -> None:
        weights = _finite(self._network.read("master"), step)
        checkpoint = replace(self._header_at(step, state), weights=weights, momentum=self._network.read("velocity"))
        if self._unsaved_best and self._unsaved_best.step == step:
            best, self._unsaved_best = replace(self._unsaved_best, weights=weights), None
            self._folder.save(checkpoint, best, self._filters)
        else:
            self._folder.save(checkpoint, self._take_best(), self._filters)

    def rescue_best(self) -> None:
        """For a run that fails."""
        if best := self._take_best():
            self._folder.save_best(best)

    def _take_best(self) -> WeightsFile | None:
        best, self._unsaved_best = self._unsaved_best, None
        return best and replace(best, weights=_finite(self._network.read("snapshot"), best.step))

    def _header_at(self, step: int, state: TrainerState) -> WeightsFile:
        if (scale := self._network.loss_scale).dynamic:
            state.loss_scale, state.loss_scale_good_steps = scale.read(self._network.devices[0])
        return replace(self._header, step=step, state=state.frozen())


def _finite(weights: Weights, step: int) -> Weights:
    if not all(np.isfinite(array).all() for array in by_full_name(weights).values()):
        raise DivergenceError(f"the weights are not finite at step {step:,}")
    return weights
