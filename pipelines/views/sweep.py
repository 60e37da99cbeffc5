"""`compare` on a sweep: the settings that tell the runs apart, the mean over seeds, and a table for programs."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

from alexnet_cupy.config import TrainConfig
from alexnet_cupy.files.outputs import write_csv
from alexnet_cupy.models.shapes import unused_name
from alexnet_cupy.pipelines.jobs.compare import Run, error_table
from alexnet_cupy.pipelines.views.settings import PLATEAUS, compare_settings

INCIDENTAL = ("devices", "loader", "penalty", PLATEAUS)
"""These may differ between repeats of one experiment."""
RESULTS = ("top1_error", "top1_low", "top1_high", "images", "top5_error", "mean_class_error", "best_epoch")


class Sweep:
    def __init__(self, runs: Sequence[Run]) -> None:
        differing: dict[str, list[str]] = {}
        for row in compare_settings(runs):
            if row.differs and row.name not in INCIDENTAL:
                name = row.name.replace("pretrained net", "init").replace(" ", "_")
                differing[unused_name(name, differing)] = ["; ".join(cell) for cell in row.cells]
        self._runs = runs
        self._columns = {flag.name: differing[flag.name] for flag in fields(TrainConfig) if flag.name in differing}
        # Whatever else differs, as in an edited model file, gets a column unless the flags account for it.
        alike = [(a, b) for (a, own), (b, other) in combinations(enumerate(self._setups()), 2) if own == other]
        self._columns |= {name: own for name, own in differing.items() if any(own[a] != own[b] for a, b in alike)}

    def _setups(self) -> list[tuple[str, ...]]:
        return [tuple(own[n] for name, own in self._columns.items() if name != "seed") for n in range(len(self._runs))]

    def table(self) -> list[Sequence[str]]:
        settings = zip(*([name, *cells] for name, cells in self._columns.items()), strict=True)
        return [[run, *next(settings, ()), *errors] for run, *errors in error_table(self._runs)]

    def over_seeds(self) -> list[Sequence[str]]:
        """Has a row for each group of runs that differ only by seed and have come equally far. It may be empty."""
        by_class = all(run.errors and run.errors.by_class for run in self._runs)  # as in the verdict
        groups: dict[tuple[tuple[str, ...], int, str | None], dict[int, float]] = {}
        for run, setup in zip(self._runs, self._setups(), strict=True):
            # A run whose rate was changed by hand does not record what it was before.
            if run.errors and (file := run.header) and file.state and not file.state.schedule.since:
                error = (run.errors.per_class or 0) if by_class else run.errors.top1
                groups.setdefault((setup, file.step, file.run_settings.init_key), {})[file.run_settings.seed] = error
        rows = [
            (*setup, str(len(errors)), f"{fmean(errors.values()):.1%}", f"{stdev(errors.values()):.1%}")
            for (setup, *_), errors in groups.items()
            if len(errors) > 1
        ]
        titles = "seeds", "mean error per class" if by_class else "mean top-1 error", "standard deviation"
        return [(*(name for name in self._columns if name != "seed"), *titles), *rows] if rows else []

    def write(self, path: Path) -> None:
        rows = []
        for run, *settings in zip(self._runs, *self._columns.values(), strict=True):
            top1, errors = run.errors.by_image, run.errors
            certainty = (*top1.interval, top1.images) if top1.images else [None] * 3
            others = errors.top5, errors.per_class, getattr(run.best, "epoch", None)
            rows.append([run.name, *settings, top1.error, *certainty, *others])
        write_csv(path, ["run", *self._columns, *RESULTS], rows)
