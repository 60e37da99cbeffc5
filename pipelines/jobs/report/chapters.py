"""Pairs each run with its photos, and says why not where it cannot be."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.jobs.compare import Run
from alexnet_cupy.pipelines.jobs.data import AllSeenError, Images, open_set
from alexnet_cupy.pipelines.jobs.evaluate import own_classes_first
from alexnet_cupy.pipelines.jobs.report.inside import Filters, Views, filters_over_time, first_filters, look_inside
from alexnet_cupy.pipelines.prepared.split import Split, open_split, require_fit
from alexnet_cupy.pipelines.preparing.photos import PhotoFolder, is_photos
from alexnet_cupy.progress import Progress

log = logging.getLogger(__name__)

_Ranges = tuple[tuple[str, tuple[float, float]], ...]


@dataclass
class Chapter:
    run: Run
    weights: str = ""
    filters: Filters | None = None
    earlier_filters: Sequence[Filters] = ()
    views: Views | None = None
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
    preparing: Progress
    looking: Progress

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
        photos = PhotoFolder(data, self.preparing)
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
            with self.looking() as show_progress:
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
