"""The run folder. Whenever the process dies, what is left in it can be read and resumed."""

import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import needing
from alexnet_cupy.figures.curves import draw_curves
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.hdf5 import DamagedFileError
from alexnet_cupy.files.locking import locked_folder

if TYPE_CHECKING:
    from alexnet_cupy.training.tensorboard import Board

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path, writer: ThreadPoolExecutor, board: "Board | None") -> None:
        self.path, self._writer, self._board = path, writer, board
        self.last, self.previous, self.best = path / "last.h5", path / "previous.h5", path / "best.h5"
        self._writing: Future[None] | None = None
        self._last_is_damaged = False

    def checkpoint(self) -> WeightsFile | None:
        """The newest that is whole; None if the run is new."""
        if not (self.last.exists() or self.previous.exists()):
            if self.best.exists():
                raise AlexNetError(
                    f"{self.path} holds best.h5 but no checkpoint to continue from. Move it, or choose another --run."
                )
            return None
        try:
            if not self.last.exists():
                raise DamagedFileError(f"{self.last} is missing.")
            return read_weights(self.last, with_momentum=True)
        except DamagedFileError as error:
            if not self.previous.exists():
                raise
            older = read_weights(self.previous, with_momentum=True)
            cause = str(error).removesuffix(" Copy it or make it again.")
            log.warning("%s Going back to %s, from step %s.", cause, self.previous, f"{older.step:,}")
            self._last_is_damaged = True
            return older

    def save(self, checkpoint: WeightsFile) -> None:
        """Start writing, and return."""
        self.wait()
        self._writing = self._writer.submit(self._write, checkpoint)

    def repair(self, checkpoint: WeightsFile) -> None:
        """A process may have died between its checkpoint and the files that follow from it."""
        self._writing = self._writer.submit(self._write_what_follows, checkpoint)

    def wait(self, block: bool = True) -> None:
        """Raises what the writer met, such as a full disk."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, checkpoint: WeightsFile) -> None:
        if self.last.exists() and not self._last_is_damaged:
            with replacing(self.previous) as draft:
                draft.unlink(missing_ok=True)
                try:  # a second name rather than a rename, so that last.h5 is there at every moment
                    os.link(self.last, draft)
                except OSError:
                    shutil.copyfile(self.last, draft)
        write_weights(self.last, checkpoint)
        self._last_is_damaged = False
        self._write_what_follows(checkpoint)

    def _write_what_follows(self, checkpoint: WeightsFile) -> None:
        assert checkpoint.state
        if checkpoint.state.best_step == checkpoint.step:
            write_weights(self.best, replace(checkpoint, momentum=None))
        # Rewritten from the checkpoint's own history, so it can have neither a gap nor a repeat.
        history, metrics = checkpoint.state.history, self.path / "metrics.jsonl"
        lines = "".join(f"{epoch.model_dump_json()}\n" for epoch in history).encode()
        if not (metrics.exists() and metrics.read_bytes() == lines and (self.path / "curves.png").exists()):
            with replacing(self.path / "curves.png") as draft:
                draw_curves(history, checkpoint.model.name, draft)
            with replacing(metrics) as draft:
                draft.write_bytes(lines)
        if self._board:
            self._board.add(checkpoint)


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


@contextmanager
def open_run_folder(path: Path, tensorboard: bool = False) -> Iterator[RunFolder]:
    """Only one trainer at a time."""
    board = None
    if tensorboard:
        with needing("tensorboard", "--tensorboard"):
            from alexnet_cupy.training.tensorboard import Board
        board = Board(path / "tensorboard")
    with locked_folder(
        path,
        "--run",
        if_taken=f"Another `train` is using {path}. Wait for it",
        if_unusable=f"Cannot use {path} as the run folder",
    ):
        try:
            with ThreadPoolExecutor(1, "alexnet-writer") as writer:
                folder = RunFolder(path, writer, board)
                yield folder
                folder.wait()
        finally:
            if board:
                board.close()
