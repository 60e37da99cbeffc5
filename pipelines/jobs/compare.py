"""`compare`: reads several runs and tabulates their errors, with a warning if they were trained on different data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import OF_PHOTOS, Adaptation, Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.published import has_known_run, introduce_known_run
from alexnet_cupy.training.checkpointer import read_history

log = logging.getLogger(__name__)

_ERRORS = {"val_top1_error": "top-1 error", "val_top5_error": "top-5 error", "val_mean_class_error": "error per class"}
_LAST_ERRORS = {"val_top1_error": "last validation error", "train_top1_error": "last training error"}


@dataclass
class Run:
    folder: Path
    name: str
    """The name in pictures and reports. These get shared, so it is never an absolute path."""
    header: WeightsFile | None
    history: list[Epoch]
    set_name: str = ""
    """A number for the run's prepared set, if the runs have more than one."""

    @property
    def adaptation(self) -> Adaptation | None:
        return self.header.adaptation if self.header else None

    @property
    def curve(self) -> list[Epoch] | Adaptation:
        return self.adaptation or self.history

    @property
    def best(self) -> Epoch | Adaptation | None:
        """The errors of `best.h5`."""
        header = self.header
        balance = bool(header and header.settings and header.settings.balance)
        start = [header.state.start] if header and header.state and header.state.start else []
        epochs = [*start, *reversed(self.history)]
        return self.adaptation or min(epochs, key=lambda epoch: epoch.deciding_error(balance), default=None)


def read_runs(folders: Sequence[Path], require_epochs: bool) -> list[Run]:
    """Without `require_epochs`, a run of `train` may still be in its first epoch."""
    runs = []
    for folder in dict.fromkeys(folders):
        header = RunFolder(folder).progress()
        if header and (header.adaptation or not require_epochs):
            history = header.state.history if header.state else []
        else:
            history = read_history(folder)
        runs.append(Run(folder, _name(folder, [other for other in folders if other != folder]), header, history))

    groups: list[tuple[WeightsFile, list[Run]]] = []
    for run in runs:
        if run.header and run.header.trained_on:
            if not (group := next((group for first, group in groups if _have_same_data(first, run.header)), [])):
                groups.append((run.header, group))
            group.append(run)
        elif len(runs) > 1:
            log.warning("%s has no readable weights file, so its data may not be the other runs'.", run.name)
    if len(groups) > 1:
        for number, (_, group) in enumerate(groups, 1):
            for run in group:
                run.set_name = str(number)
        sets = (f"set {group[0].set_name}: {', '.join(run.name for run in group)}" for _, group in groups)
        log.warning("These runs were trained on different data, so their errors may not compare (%s).", "; ".join(sets))
    return runs


def _have_same_data(first: WeightsFile, second: WeightsFile) -> bool:
    """The same photos have other fingerprints in a prepared set, and in one of another size."""
    kinds = {OF_PHOTOS in str(file.trained_on) or file.model.input.size for file in (first, second)}
    if len(kinds) == 1 or not first.digests.size:
        return first.trained_on == second.trained_on
    return first.classes == second.classes and np.array_equal(first.digests, second.digests)


def about_known_run(runs: Sequence[Run]) -> str:
    """Is empty unless the known run belongs beside one of these."""
    return next((introduce_known_run(run.header) for run in runs if run.header and has_known_run(run.header)), "")


def _name(folder: Path, others: Sequence[Path]) -> str:
    """Keeps a path below the current folder. Any other is cut to the shortest end that tells it from the others."""
    if not folder.is_absolute() and ".." not in folder.parts:
        return str(folder)
    ends = (folder.parts[-count:] for count in range(1, len(folder.parts)))
    unique = (end for end in ends if all(other.parts[-len(end) :] != end for other in others))
    return str(Path(*next(unique, [folder.name or "."])))


def error_table(runs: Sequence[Run]) -> list[Sequence[str]]:
    """Returns a header, and a row for each run. A column is left out if it applies to no run."""
    rows = [_cells(run) for run in runs]
    titles = ("run", *_ERRORS.values(), "best epoch", *_LAST_ERRORS.values())
    columns = [title for title in titles if any(title in row for row in rows)]
    return [columns, *([row.get(column, "") for column in columns] for row in rows)]


def about_errors(runs: Sequence[Run]) -> str:
    trained = (
        " A trained run's are on the validation photos, at the best epoch. Its training error is a running mean, "
        "with any dropout and augmentation on."
    )
    adapted = " An adapted run's are by cross-validation, which can use the training photos too."
    has_trained, has_adapted = any(run.history for run in runs), any(run.adaptation for run in runs)
    views = sorted({run.header.preprocessing.view if run.header else "the centre crop" for run in runs})
    return f"The errors are for {' or '.join(views)}." + trained * has_trained + adapted * has_adapted


def _cells(run: Run) -> dict[str, str]:
    if not (best := run.best):
        return {"run": run.name, "best epoch": "none yet"}
    errors = {title: getattr(best, field) for field, title in _ERRORS.items()}
    if not (has_top5(len(run.header.classes)) if run.header else any(epoch.train_top5_error for epoch in run.history)):
        del errors["top-5 error"]
    errors |= {title: getattr(last, field) for last in run.history[-1:] for field, title in _LAST_ERRORS.items()}
    cells = {title: f"{error:.1%}" for title, error in errors.items() if error is not None}
    when = {"best epoch": f"{best.epoch} of {len(run.history)}"} if isinstance(best, Epoch) else {}
    return {"run": run.name, **cells, **when}
