"""Pairs each run with its photos, and says why not where it cannot be."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.pipelines.jobs.compare import Run
from alexnet_cupy.pipelines.jobs.evaluate import own_classes_first
from alexnet_cupy.pipelines.jobs.report.inside import Filters, Views, filters_over_time, first_filters, look_inside
from alexnet_cupy.pipelines.prepared.split import open_split, require_fit
from alexnet_cupy.pipelines.preparing.cache import as_prepared, is_photos
from alexnet_cupy.progress import Progress

log = logging.getLogger(__name__)


@dataclass
class Chapter:
    run: Run
    weights: str = ""
    filters: Filters | None = None
    earlier_filters: Sequence[Filters] = ()
    views: Views | None = None
    remarks: list[str] = field(default_factory=list)

    def remark(self, text: str) -> None:
        self.remarks.append(text)
        log.warning("%s: %s", self.run.name, text)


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
        misfits = [(own, error) for own in chapters if (error := self._fill(own))]
        if self.data and misfits and not any(chapter.views for chapter in chapters):
            raise misfits[0][1]
        for chapter, error in misfits:
            chapter.remark(f"What needs its photos is left out. {error}")
        return chapters

    def _fill(self, chapter: Chapter) -> AlexNetError | None:
        if not (file := _best_weights(chapter, folder := Path(chapter.run.name))):
            return None
        chapter.filters, chapter.earlier_filters = (
            first_filters(file),
            filters_over_time(folder, chapter.run.header or file),
        )
        data = self.data or Path("prepared")
        if not (self.data or data.exists()):
            return AlexNetError("Give --data the set or the photos that it learnt from.")
        with as_prepared(data, file.model.input.size, self.preparing, ranges=file.sample_ranges) as prepared:
            if misfit := _misfit(file, prepared):
                return misfit
            if file.trained_on not in (None, open_split(prepared, "val").fingerprint):
                chapter.remark(
                    f"It learnt from other photos than {data} now holds, so it may have seen some of those scored."
                )
            with self.looking() as show_progress:
                probe, photos = Probe(file, self.devices, self.batch_size), data if is_photos(data) else None
                chapter.views = look_inside(probe, file, prepared, photos, show_progress)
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


def _misfit(file: WeightsFile, prepared: Path) -> AlexNetError | None:
    try:
        require_fit(file.model, validation := open_split(prepared, "val"))
        own_classes_first(file.classes, validation.classes)
    except AlexNetError as error:
        return error
    return None
