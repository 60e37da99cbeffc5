"""`compare` on a sweep: the settings that tell the runs apart, the mean over seeds, and all of it as CSV."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.config import Hyperparameters
from alexnet_cupy.files.outputs import Row, write_csv
from alexnet_cupy.pipelines.jobs.compare import Run, error_table
from alexnet_cupy.pipelines.views.settings import PLATEAUS, compare_settings

FLAGS = (
    "model",
    "data",
    "init",
    "fit",
    "sample_range",
    "precision",
    *(field.name for field in fields(Hyperparameters)),
)
INCIDENTAL = ("devices", "loader", "penalty", PLATEAUS)
"""These may differ between repeats of one experiment."""
RESULTS = ("top1_error", "top1_low", "top1_high", "images", "top5_error", "mean_class_error", "best_epoch")


class Sweep:
    def __init__(self, runs: Sequence[Run]) -> None:
        differing = {
            row.name.replace("pretrained net", "init").replace(" ", "_"): ["; ".join(cell) for cell in row.cells]
            for row in compare_settings(runs)
            if row.differs and row.name not in INCIDENTAL
        }
        self._runs, self._columns = runs, {name: differing[name] for name in FLAGS if name in differing}
        # Whatever else differs, as in an edited model file, gets a column unless the columns so far account for it.
        pairs = list(combinations(range(len(runs)), 2))
        for name, cells in differing.items():
            if name != "seed" and any(cells[a] != cells[b] and self._setup(a) == self._setup(b) for a, b in pairs):
                self._columns[name] = cells

    def _setup(self, number: int) -> tuple[str, ...]:
        return tuple(cells[number] for name, cells in self._columns.items() if name != "seed")

    def table(self) -> list[Sequence[str]]:
        settings = zip(*([name, *cells] for name, cells in self._columns.items()), strict=True)
        return [[run, *next(settings, ()), *errors] for run, *errors in error_table(self._runs)]

    def over_seeds(self) -> list[Sequence[str]]:
        """Has a row for each group of runs that differ only by seed and have come equally far. It may be empty."""
        groups: dict[tuple[tuple[str, ...], int, str | None], dict[int, Run]] = {}
        for number, run in enumerate(self._runs):
            if run.header and (settings := run.header.settings):
                groups.setdefault((self._setup(number), len(run.history), settings.init_key), {})[settings.seed] = run
        rows: list[Sequence[str]] = []
        for (setup, *_), runs in groups.items():
            if len(errors := [run.errors for run in runs.values() if run.errors]) > 1:
                top1, by_class = [each.top1 for each in errors], [each.per_class for each in errors]
                figures = (
                    f"{fmean(values):.1%} ± {stdev(values):.1%}" if values else ""
                    for values in (top1, [error for error in by_class if error is not None])
                )
                rows.append((*setup, ",".join(map(str, sorted(runs))), *figures))
        titles = [name for name in self._columns if name != "seed"] + ["seeds", "mean top-1 error ± deviation"]
        return [[*titles, "per class" * any(row[-1] for row in rows)], *rows] if rows else []

    def write(self, path: Path) -> None:
        rows: list[Row] = []
        for number, run in enumerate(self._runs):
            errors = run.errors
            assert errors
            top1, best = errors.by_image, run.best.epoch if isinstance(run.best, Epoch) else None
            certainty = (*top1.interval, top1.images) if top1.images else (None,) * 3
            results = (errors.top1, *certainty, errors.top5, errors.per_class, best)
            settings = (cells[number] for cells in self._columns.values())
            rows.append([run.name, *settings, *("" if value is None else value for value in results)])
        write_csv(path, ["run", *self._columns, *RESULTS], rows)
