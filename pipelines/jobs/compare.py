"""`compare`: reads several runs and tabulates their errors, with a warning if they were trained on different data."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.training.checkpointer import read_history

log = logging.getLogger(__name__)

_COLUMNS = ("run", "epochs", "last train top-1", "last val top-1", "best epoch", "val top-1")
_OPTIONAL_COLUMNS = ("val top-5", "val per class")


@dataclass
class Run:
    folder: Path
    name: str
    """The name in pictures and reports. These get shared, so it is never an absolute path."""
    header: WeightsFile | None
    history: list[Epoch]
    set_name: str = ""
    """A number for the run's prepared set, if the runs have more than one."""


def read_header(folder: Path) -> WeightsFile | None:
    for name in ("last.h5", "best.h5", "previous.h5"):
        with suppress(AlexNetError):
            return read_weights(folder / name, with_weights=False)
    return None


def read_runs(folders: Sequence[Path], require_epochs: bool) -> list[Run]:
    """Without `require_epochs`, a run may also come from `adapt` or be in its first epoch."""
    runs = []
    for folder in dict.fromkeys(folders):
        header = read_header(folder)
        if header and not require_epochs:
            history = header.state.history if header.state else []
        elif header and header.adaptation:
            raise AlexNetError(f"{folder} is from `adapt`, so it has no epochs to compare. `report` gives its error.")
        else:
            history = read_history(folder)
        runs.append(Run(folder, _name(folder, [other for other in folders if other != folder]), header, history))

    by_data: dict[str, list[Run]] = {}
    for run in runs:
        if run.header and run.header.trained_on:
            by_data.setdefault(run.header.trained_on, []).append(run)
        elif len(runs) > 1:
            log.warning("%s has no readable weights file, so its data may not be the other runs'.", run.name)
    if len(by_data) > 1:
        for number, group in enumerate(by_data.values(), 1):
            for run in group:
                run.set_name = str(number)
        sets = (f"set {group[0].set_name}: {', '.join(run.name for run in group)}" for group in by_data.values())
        log.warning("These runs were trained on different data, so their errors may not compare (%s).", "; ".join(sets))
    return runs


def _name(folder: Path, others: Sequence[Path]) -> str:
    """Keeps a path below the current folder. Any other is cut to the shortest end that tells it from the others."""
    if not folder.is_absolute() and ".." not in folder.parts:
        return str(folder)
    ends = (folder.parts[-count:] for count in range(1, len(folder.parts)))
    unique = (end for end in ends if all(other.parts[-len(end) :] != end for other in others))
    return str(Path(*next(unique, [folder.name or "."])))


def error_table(runs: Sequence[Run]) -> list[Sequence[str]]:
    """Returns a header, and a row for each run. An optional column is left out if it applies to no run."""
    rows = [_cells(run) for run in runs]
    columns = [*_COLUMNS, *(column for column in _OPTIONAL_COLUMNS if any(column in row for row in rows))]
    return [columns, *([row.get(column, "-") for column in columns] for row in rows)]


def _cells(run: Run) -> dict[str, str]:
    header, cells = run.header, {"run": run.name, "epochs": "0"}
    is_top5 = has_top5(len(header.classes)) if header else any(epoch.train_top5_error for epoch in run.history)
    if not run.history:
        error = f"{header.adaptation.val_top1_error:.1%}" if header and header.adaptation else "-"
        return cells | {"val top-1": error} | ({"val top-5": "-"} if is_top5 else {})
    balance = bool(header and header.settings and header.settings.balance)
    start = [header.state.start] if header and header.state and header.state.start else []
    last, best = run.history[-1], min([*start, *reversed(run.history)], key=lambda epoch: epoch.deciding_error(balance))
    errors = {
        "last train top-1": last.train_top1_error,
        "last val top-1": last.val_top1_error,
        "val top-1": best.val_top1_error,
        "val top-5": best.val_top5_error if is_top5 else None,
        "val per class": best.val_mean_class_error,
    }
    cells |= {"epochs": str(last.epoch), "best epoch": str(best.epoch)}
    return cells | {column: f"{error:.1%}" for column, error in errors.items() if error is not None}
