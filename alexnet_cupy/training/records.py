"""What a run folder tells people: `metrics.jsonl`, `curves.png` and TensorBoard's events."""

from pathlib import Path
from typing import TYPE_CHECKING

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.training.pace import Pace

if TYPE_CHECKING:
    from alexnet_cupy.training.tensorboard import Board

SECONDS_TO_DRAW = 0.5
"""A first guess."""


class Records:
    """All are made from a checkpoint's own history, so they can have neither a gap nor a repeat."""

    def __init__(self, lock: FolderLock, board: "Board | None") -> None:
        self._lock, self._board, self._pace = lock, board, Pace(SECONDS_TO_DRAW)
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
        if self._undrawn and (self._pace.is_due or not if_due):
            self._pace.begin()
            from alexnet_cupy.figures.curves import draw_curves  # slow to import
            from alexnet_cupy.figures.saving import save_picture

            checkpoint, self._undrawn = self._undrawn, None
            save_picture(draw_curves(checkpoint), self._lock.locate() / "curves.png", self._lock, warn=False)
            self._pace.end()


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
