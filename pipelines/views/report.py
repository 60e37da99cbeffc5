"""`report`: gathers each run's filters and views, and says why where it cannot."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.console import ShowProgress, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.filters import colour_shares, draw_filters
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_fit
from alexnet_cupy.pipelines.jobs.compare import Run
from alexnet_cupy.pipelines.jobs.data import AllSeenError, Images, batches_to_score, open_set
from alexnet_cupy.pipelines.jobs.evaluate import own_classes_first
from alexnet_cupy.pipelines.views.augmentation import Augmented, first_photos
from alexnet_cupy.pipelines.views.focus import Look, look_at
from alexnet_cupy.pipelines.views.maps import Journey, follow
from alexnet_cupy.pipelines.views.mistakes import Mistakes, find_mistakes
from alexnet_cupy.pipelines.views.units import Favourites, Leaderboard, choose_units, find_favourites
from alexnet_cupy.training.filter_history import read_filter_history

MAX_SEARCHED = 2000
"""Training photos, evenly spaced, for the units' patches. `show units` searches them all."""
SNAPSHOTS, LOOKS = 6, 8

log = logging.getLogger(__name__)

_Ranges = tuple[tuple[str, tuple[float, float]], ...]


class Filters(NamedTuple):
    epoch: int | None
    picture: Image.Image
    colour_shares: list[float]


@dataclass(frozen=True)
class Insights:
    mistakes: Mistakes
    seen: int
    """The validation photos that are left out, since the net has learnt from them."""
    batch: Sequence[Augmented]
    journey: Journey
    favourites: Sequence[Favourites]
    looks: Sequence[Look]


def first_filters(file: WeightsFile, epoch: int | None = None, width: int = 1200) -> Filters | None:
    if (first := file.model.layers[0]).type != "conv":
        return None
    shares = colour_shares(file.weights[first.name]["weight"], file.model.columns)
    return Filters(epoch, draw_filters(file, first.name, width), shares)


def filters_over_time(run: Path, header: WeightsFile) -> list[Filters]:
    """At ever longer intervals, since most happens early."""
    if len(history := read_filter_history(run, header)) < 2:
        return []
    epochs, name = list(history), getattr(header.model.layers[0], "name", "")
    places = np.arange(count := min(SNAPSHOTS, len(epochs)))
    places = np.maximum(places, np.geomspace(1, len(epochs), count).round().astype(int) - 1)
    files = {epochs[own]: replace(header, weights={name: {"weight": history[epochs[own]]}}) for own in places}
    return [filters for epoch, file in files.items() if (filters := first_filters(file, epoch, 600))]


def look_inside(
    probe: Probe, file: WeightsFile, training: Split, validation: Images, show_progress: ShowProgress
) -> Insights:
    mistakes = find_mistakes(probe, scored := batches_to_score(validation, "val", probe, show_progress))
    stages = dict.fromkeys([*probe.convolutions[:2], *probe.convolutions[-1:]])
    boards = [Leaderboard(stage, choose_units(stage, all_up_to=48)) for stage in stages]
    favourites = find_favourites(probe, training, boards, show_progress, ceil_div(len(training), MAX_SEARCHED))
    rows = _of_several_classes(validation, scored.rows)
    looks = [
        look_at(probe, validation.paths[row], Image.fromarray(validation.image(row)), stage, None)
        for stage in probe.convolutions[-1:]
        for row in rows
    ]
    journey = follow(probe, validation.names[rows[0]], validation.image(rows[0]))
    batch = first_photos(file.model, file.settings, training) if file.settings else []
    return Insights(mistakes, scored.seen, batch, journey, favourites, looks)


def _of_several_classes(split: Images, rows: list[int]) -> list[int]:
    by_class, count = np.argsort(split.labels[rows], kind="stable"), min(LOOKS, len(rows))
    return [rows[by_class[place * len(rows) // count]] for place in range(count)]


@dataclass
class Chapter:
    run: Run
    weights: str = ""
    filters: Filters | None = None
    earlier_filters: Sequence[Filters] = ()
    views: Insights | None = None
    remarks: list[str] = field(default_factory=list)

    def remark(self, text: str, data: Path | None = None) -> None:
        """The page gets shared, so there a folder has only its name."""
        log.warning("%s: %s", self.run.name, text)
        names = {str(self.run.folder): self.run.name} | ({str(data): data.name} if data else {})
        for folder in sorted((own for own in names if "/" in own), key=len, reverse=True):
            text = text.replace(folder, names[folder])
        self.remarks.append(text)


@dataclass(frozen=True)
class Reporter:
    data: Path | None
    """None leaves it to the set in `prepared`, if there is one that fits."""
    devices: Sequence[Device]
    batch_size: int | None

    def chapters(self, runs: Sequence[Run]) -> list[Chapter]:
        """Runs on different data may share a report, so `--data` need only fit one of them."""
        chapters = [Chapter(run) for run in runs]
        with ExitStack() as stack:
            opened = cache(partial(self._open, stack))  # photos are prepared once for all the runs that are alike
            misfits = [(own, error) for own in chapters if (error := self._fill(own, opened))]
        if self.data and misfits and not any(chapter.views for chapter in chapters):
            raise misfits[0][1]
        for chapter, error in misfits:
            chapter.remark(f"What needs its photos is left out. {error}", self.data)
        return chapters

    def _open(self, stack: ExitStack, data: Path, spec: InputSpec, ranges: _Ranges) -> tuple[Split, Images]:
        """The training images as training sees them, and the validation ones as `eval` does."""
        if not is_photos(data):
            return open_set(data, "train", dict(ranges)), open_set(data, "val", dict(ranges))
        photos = PhotoFolder(data)
        folder = stack.enter_context(photos.prepared(spec.size, dict(ranges)))
        return open_split(folder, "train"), photos.split("val", spec, dict(ranges), folder)

    def _fill(self, chapter: Chapter, opened: Callable[..., tuple[Split, Images]]) -> AlexNetError | None:
        if not (file := _best_weights(chapter, folder := chapter.run.folder)):
            return None
        chapter.filters, chapter.earlier_filters = (
            first_filters(file),
            filters_over_time(folder, chapter.run.header or file),
        )
        data = self.data or Path("prepared")
        if not (self.data or data.exists()):
            return AlexNetError("Give --data the set or the photos that it learnt from.")
        training, validation = opened(data, file.model.input, tuple(file.sample_ranges.items()))
        if misfit := _misfit(file, training):
            return misfit
        if file.trained_on not in (None, training.fingerprint) and not file.digests.size:
            doubt = f"It learnt from other photos than {data} now holds, so it may have seen some of those scored."
            chapter.remark(doubt, data)
        try:
            with progress("Extracting features") as show_progress:
                probe = Probe(file, self.devices, self.batch_size)
                chapter.views = look_inside(probe, file, training, validation, show_progress)
        except AllSeenError as error:
            return error
        return None


def _best_weights(chapter: Chapter, folder: Path) -> WeightsFile | None:
    for path in filter(Path.exists, (folder / name for name in ("best.h5", "last.h5", "previous.h5"))):
        try:
            file = read_weights(path)
        except AlexNetError as error:
            chapter.remark(str(error))
        else:
            chapter.weights = path.name + (f", at step {file.step:,}" if file.settings else "")
            return file
    chapter.remark("It has no weights that can be read, so only its errors and curves are reported.")
    return None


def _misfit(file: WeightsFile, split: Split) -> AlexNetError | None:
    try:
        require_fit(file.model, split)
        own_classes_first(file.classes, split.classes)
    except AlexNetError as error:
        return error
    return None
