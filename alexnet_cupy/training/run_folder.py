"""The run folder. Whenever the process dies, what is left in it can be read and resumed."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from alexnet_cupy.checkpoint import filter_history
from alexnet_cupy.checkpoint.filter_history import FilterHistory
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import needing
from alexnet_cupy.files.atomic import duplicate
from alexnet_cupy.files.hdf5 import DamagedFileError
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.outputs import require_replaceable
from alexnet_cupy.training.pace import Pace
from alexnet_cupy.training.records import Records

log = logging.getLogger(__name__)


class RunFolder:
    """Files are written on a thread of their own, while training goes on."""

    def __init__(self, lock: FolderLock, writer: ThreadPoolExecutor, records: Records) -> None:
        self._lock, self._writer, self._records = lock, writer, records
        self._writing: Future[None] | None = None
        self._last_is_damaged = False
        self._pace = Pace()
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
        return filter_history.read_history(self.path, start)

    @property
    def has_time_to_save(self) -> bool:
        """Until there is a checkpoint to fall back on, always."""
        if not (self.path / "previous.h5").exists():
            self.wait()
            if not (self.path / "previous.h5").exists():
                return True
        return self._pace.is_due

    def begin_save(self, is_paced: bool) -> None:
        """The save of every five minutes is not, or it would put off that of a long epoch's end."""
        self.wait()  # so that only one copy of the weights is ever waiting for the disk
        if is_paced:
            self._pace.begin()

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
        self._pace.end()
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
        with needing("tensorboard", "--tensorboard"):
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
