"""`compare`: several runs side by side, with a warning if their errors are not about the same images."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.training.checkpointer import read_history

log = logging.getLogger(__name__)


@dataclass
class Run:
    folder: Path
    history: list[Epoch]
    header: WeightsFile | None
    name: str = ""
    """What pictures and reports call it. These get shared, so it is no absolute path."""
    set_name: str = ""
    """A number for its prepared set, if the runs have more than one."""

    @property
    def best(self) -> Epoch:
        balance = bool(self.header and self.header.settings and self.header.settings.balance)
        start = [self.header.state.start] if self.header and self.header.state and self.header.state.start else []
        return min([*start, *reversed(self.history)], key=lambda epoch: epoch.deciding_error(balance))

    @property
    def has_top5(self) -> bool:
        if self.header:
            return has_top5(len(self.header.classes))
        return any(epoch.train_top5_error for epoch in self.history)


def with_epochs(folder: Path) -> Run:
    if (header := read_header(folder)) and header.adaptation:
        raise AlexNetError(f"{folder} is from `adapt`, so it has no epochs to compare. `report` gives its error.")
    return Run(folder, read_history(folder), header)


def of_any_kind(folder: Path) -> Run:
    """Also one from `adapt`, or one that has not finished an epoch."""
    if header := read_header(folder):
        return Run(folder, header.state.history if header.state else [], header)
    return with_epochs(folder)


def read_runs(folders: Sequence[Path], read: Callable[[Path], Run] = with_epochs) -> list[Run]:
    runs = [read(folder) for folder in dict.fromkeys(folders)]
    for run in runs:
        run.name = _name(run.folder, [other.folder for other in runs if other is not run])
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
    """A path below the current folder stays as it is. Of any other, the shortest end that tells it from the rest."""
    if not folder.is_absolute() and ".." not in folder.parts:
        return str(folder)
    ends = (folder.parts[-count:] for count in range(1, len(folder.parts)))
    unique = (end for end in ends if all(other.parts[-len(end) :] != end for other in others))
    return str(Path(*next(unique, [folder.name or "."])))


def table(runs: Sequence[Run]) -> list[Sequence[str]]:
    header = ("run", "epochs", "last train top-1", "last val top-1", "best epoch", "val top-1", "val top-5")
    rows: list[Sequence[str]] = [header]
    for run in runs:
        if not run.history:
            adapted = run.header and run.header.adaptation
            rows.append((run.name, "0", "-", "-", "-", f"{adapted.val_top1_error:.1%}" if adapted else "-", "-"))
            continue
        last, best = run.history[-1], run.best
        errors = (last.train_top1_error, last.val_top1_error, best.val_top1_error, best.val_top5_error)
        train, val, top1, top5 = (f"{error:.1%}" for error in errors)
        rows.append((run.name, str(last.epoch), train, val, str(best.epoch), top1, top5 if run.has_top5 else "-"))
    rows = [row if any(run.has_top5 for run in runs) else row[:-1] for row in rows]
    means = [run.best.val_mean_class_error if run.history else None for run in runs]
    if all(mean is None for mean in means):
        return rows
    cells = ["val per class", *("-" if mean is None else f"{mean:.1%}" for mean in means)]
    return [(*row, cell) for row, cell in zip(rows, cells, strict=True)]


def read_header(folder: Path) -> WeightsFile | None:
    for name in ("last.h5", "best.h5", "previous.h5"):
        with suppress(AlexNetError):
            return read_weights(folder / name, with_weights=False)
    return None
