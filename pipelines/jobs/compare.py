"""`compare`: reads several runs and tabulates their errors, on the same photos where it can."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import OF_PHOTOS, Adaptation, Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.estimates import Errors, Outcomes
from alexnet_cupy.pipelines.jobs.data import open_ensemble, open_to_score
from alexnet_cupy.pipelines.jobs.evaluate import score_split
from alexnet_cupy.published import has_known_run, introduce_known_run
from alexnet_cupy.text import composed
from alexnet_cupy.training.checkpointer import read_history

_LAST_ERRORS = {"val_top1_error": "last validation error", "train_top1_error": "last training error"}


@dataclass(eq=False)
class Run:
    folder: Path
    name: str
    """The name in pictures and reports. These get shared, so it is never an absolute path."""
    header: WeightsFile | None
    history: list[Epoch]
    set_name: str = ""
    """A number for the run's prepared set, if the runs have more than one."""
    errors: Errors | None = field(init=False)
    """Those of `best.h5`: as the run recorded them, until `use_shared_photos` replaces them."""
    outcomes: Outcomes | None = field(init=False)
    """The same, photo by photo, if that is known."""
    is_cross_validated: bool = field(init=False)

    def __post_init__(self) -> None:
        self.errors, self.outcomes = self.recorded, self.cross_validation
        self.is_cross_validated = bool(self.adaptation)

    @property
    def adaptation(self) -> Adaptation | None:
        return self.header.adaptation if self.header else None

    @property
    def curve(self) -> list[Epoch] | Adaptation:
        if self.adaptation and self.errors:
            return self.adaptation.model_copy(update={"val_top1_error": self.errors.top1})
        return self.history

    @property
    def recorded(self) -> Errors | None:
        if not (best := self.best):
            return None
        if (header := self.header) and header.state:
            return Errors.of(best, len(header.classes), header.state.validation).chosen_in(header)
        if header and header.adaptation:
            return Errors.recorded(header)
        top5 = best.val_top5_error if any(epoch.train_top5_error for epoch in self.history) else None
        return Errors(best.val_top1_error, top5, best.val_mean_class_error, None)

    @property
    def cross_validation(self) -> Outcomes | None:
        """Its photos are only numbered, but in an order that any run on the same photos shares."""
        if not (self.header and self.adaptation and self.adaptation.val_outcomes):
            return None
        labels, predictions, groups = np.array(self.adaptation.val_outcomes).T
        photos = np.arange(len(labels), dtype=np.uint64)
        return Outcomes(labels, predictions[:, None], len(self.header.classes), groups, photos)

    @property
    def best(self) -> Epoch | Adaptation | None:
        """What `best.h5` holds."""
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
        log.warning("These runs were trained on different data (%s).", "; ".join(sets))
    return runs


def score_again(runs: Sequence[Run], data: Path | None, **on: Any) -> None:
    """Scores each run on `data`, or else on its own validation photos if those are at hand."""
    scored = {}
    for run in runs:
        try:
            ensemble = open_ensemble([run.folder], crops=1, fit=None, sample_range=None, **on)
            photos = open_to_score(data, None if data else "val", ensemble.members)
            scored[run] = score_split(ensemble, photos, crops=1).outcomes
            if photos.seen:
                log.info("%s: %s", run.name, photos.describe_seen())
        except AlexNetError as error:
            if data:
                raise
            log.info("%s cannot be scored again, so the errors are as recorded. %s", run.name, error)
            return
    if not use_shared_photos(scored, are_new=bool(data)) and data:
        raise AlexNetError(f"These runs differ in their classes, or no photo in {data} is new to all of them.")


def use_shared_photos(scored: dict[Run, Outcomes], are_new: bool = False) -> bool:
    """Gives the runs their errors on the photos that all were scored on. Returns whether it has.

    Unless the photos `are_new`, adapted runs keep a cross-validation on the same photos, which tells more.
    """
    shared = reduce(np.intersect1d, (outcomes.photos for outcomes in scored.values()))
    keys = [made.scored and made.scored.key for run in scored if (made := run.adaptation)]
    are_adapted_alike = len(keys) == len(scored) and all(key and key == keys[0] for key in keys[1:])
    if not shared.size or not have_same_classes(scored) or (are_adapted_alike and not are_new):
        return False
    for run, outcomes in scored.items():
        rows = np.flatnonzero(np.isin(outcomes.photos, shared))
        run.outcomes = outcomes.among(rows[np.argsort(outcomes.photos[rows], kind="stable")])
        run.errors, run.is_cross_validated = run.outcomes.errors.or_as_recorded(run.recorded), False
    return True


def have_same_classes(runs: Iterable[Run]) -> bool:
    return len({frozenset(map(composed, run.header.classes)) for run in runs if run.header}) <= 1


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
    errors = ("top-1 error", "95% interval", "photos", "top-5 error", "error per class")
    titles = ("run", *errors, "best epoch", *_LAST_ERRORS.values())
    columns = [title for title in titles if any(title in row for row in rows)]
    return [columns, *([row.get(column, "") for column in columns] for row in rows)]


def about_errors(runs: Sequence[Run]) -> str:
    trained = (
        " A trained run's are those of its best epoch. Its training error is a running mean, "
        "with any dropout and augmentation on."
    )
    adapted = " An adapted run's are by cross-validation: each photo was scored by a fit without it or its relatives."
    has_trained, has_adapted = any(run.history for run in runs), any(run.is_cross_validated for run in runs)
    views = sorted({run.header.preprocessing.view if run.header else "the centre crop" for run in runs})
    return f"The errors are for {' or '.join(views)}." + trained * has_trained + adapted * has_adapted


def _cells(run: Run) -> dict[str, str]:
    if not (errors := run.errors):
        return {"run": run.name, "best epoch": "none yet"}
    top1, top5, by_class = errors.by_image, errors.by_top5, errors.by_class
    cells = {"run": run.name, "top-1 error": top1.percent, "95% interval": top1.span}
    cells["photos"] = f"{top1.images:,}" if top1.images else "unknown"
    cells |= {"top-5 error": top5.percent} if top5 else {}
    cells |= {"error per class": by_class.brief} if by_class else {}
    if isinstance(run.best, Epoch):
        cells["best epoch"] = f"{run.best.epoch} of {len(run.history)}"
    for last in run.history[-1:]:
        cells |= {title: f"{getattr(last, name):.1%}" for name, title in _LAST_ERRORS.items()}
    return cells
