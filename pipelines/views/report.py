"""`report`: gathers a chapter for each run, with its filters and the views of `show`. `page.py` lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.run_folder import DEFAULT_DATA, RunFolder, data_of
from alexnet_cupy.checkpoint.state import OF_PHOTOS, file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import Slide
from alexnet_cupy.figures.filters import colour_shares, draw_filters
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.images import Images, Scoring
from alexnet_cupy.pipelines.dataset.photos import Photos
from alexnet_cupy.pipelines.jobs.compare import Run, use_shared_photos
from alexnet_cupy.pipelines.jobs.data import open_as_trained
from alexnet_cupy.pipelines.views.augmentation import draw_batch
from alexnet_cupy.pipelines.views.focus import GradCam
from alexnet_cupy.pipelines.views.health import Health, examine
from alexnet_cupy.pipelines.views.maps import Activations
from alexnet_cupy.pipelines.views.mistakes import Mistakes, find_mistakes
from alexnet_cupy.pipelines.views.units import choose_units, find_top_patches
from alexnet_cupy.text import short_names
from alexnet_cupy.training.filter_history import read_filter_history

MAX_SEARCHED = 2000
"""The number of training photos, evenly spaced, that are searched for patches. `show units` searches them all."""
SNAPSHOTS, GRAD_CAMS = 6, 8


class Filters(NamedTuple):
    picture: Image.Image
    colour_shares: list[float]


@dataclass
class Chapter:
    run: Run
    weights: str = ""
    remarks: list[str] = field(default_factory=list)
    filters: Filters | None = None
    filters_from: str | None = None
    """The pretrained net, if the run did not train its first layer."""
    filters_by_epoch: dict[int, Filters] = field(default_factory=dict)
    slides: dict[str, Slide] = field(default_factory=dict)
    """The keys are the slides' headings."""
    grad_cams: list[tuple[str, GradCam]] = field(default_factory=list)
    """Each comes after its photo's label."""
    about_paths: str = ""
    health: Health | None = None
    mistakes: Mistakes | None = None
    seen: int = 0
    """The number of validation photos that are left out because the net has learnt from them."""

    @property
    def by_class(self) -> Mistakes | None:
        """The predictions that the errors by class and the confusions count. They are those of the run's own error."""
        if not (self.run.adaptation and self.run.header):
            return self.mistakes
        names, outcomes = short_names(self.run.header.classes, self.run.header.class_names), self.run.cross_validation
        return Mistakes(names, len(names), outcomes, []) if outcomes else None

    def remark(self, text: str, data: Path | None = None) -> None:
        """Logs a warning and puts it on the page. The page gets shared, so there a folder has only its name."""
        log.warning("%s: %s", self.run.name, text)
        names = {self.run.folder: self.run.name} | ({data: data.name} if data else {})
        for folder in sorted((folder for folder in names if len(folder.parts) > 1), key=str, reverse=True):
            text = text.replace(str(folder), names[folder]).replace(folder.as_posix(), names[folder])
        self.remarks.append(text)

    def read_best_weights(self) -> WeightsFile | None:
        for path in RunFolder(self.run.folder).files():
            try:
                file = read_weights(path)
            except AlexNetError as error:
                self.remark(str(error))
            else:
                self.weights = file.called(Path(path.name))
                return file
        self.remark("It has no weights that can be read, so only its errors and curves are reported.")
        return None

    def add_filters(self, file: WeightsFile) -> None:
        """Adds the first layer's filters, and snapshots at ever longer intervals, since they change most early on."""
        if (first := file.model.layers[0]).type != "conv":
            return
        self.filters = _filters(file, first.name, file.weights[first.name]["weight"], 1200)
        frozen_from = file.settings.init if file.settings and file.settings.freeze else None
        self.filters_from = file_name(file.adaptation.origin if file.adaptation else frozen_from)
        history = list(read_filter_history(self.run.folder, self.run.header or file).items())
        if (count := min(SNAPSHOTS, len(history))) > 1:
            for place in np.maximum(np.arange(count), np.geomspace(1, len(history), count).round().astype(int) - 1):
                epoch, weight = history[place]
                self.filters_by_epoch[epoch] = _filters(self.run.header or file, first.name, weight, 600)

    def add_health(self, training: Images, devices: Sequence[Device]) -> None:
        if self.run.header and self.run.header.settings:  # an adapted net has had no training step
            try:
                (self.health,) = examine(RunFolder(self.run.folder).newest_first()[:1], training, devices)
            except (AlexNetError, MemoryError) as error:  # a training step needs more than the other views
                self.remark(f"Its health is left out. {error}")

    def add_views(self, probe: Probe, training: Images, validation: Images) -> None:
        file, scored = probe.header, Scoring(validation, probe.batch_size, [probe.header])
        self.mistakes, self.seen = find_mistakes(probe, scored), scored.seen
        # The example photos are spread over the classes.
        by_class, count = np.argsort(validation.labels[scored.rows], kind="stable"), min(GRAD_CAMS, len(scored.rows))
        rows = [scored.rows[by_class[place * len(by_class) // count]] for place in range(count)]

        if file.settings:
            self.slides["what training shows it"] = draw_batch(file.model, file.settings, training, file.title)
        activations = Activations(probe, validation.names[rows[0]], validation.read(rows[0]))
        self.slides["a photo's way through the layers"] = activations.draw_network()
        units = {stage: choose_units(stage, all_up_to=48) for stage in probe.convolutions[:2] + probe.convolutions[-1:]}
        for layer in find_top_patches(probe, training, units, ceil_div(len(training), MAX_SEARCHED)):
            self.slides[f"what activates {layer.describe()}"] = layer.draw()
        for row in rows if probe.convolutions else []:
            cam = GradCam(probe, validation.paths[row], validation, row, validation.read(row), probe.convolutions[-1])
            self.grad_cams.append((self.mistakes.names[validation.labels[row]], cam))
        folder = validation.folder.resolve().name
        base = folder if isinstance(validation, Photos) else f"the folder that the set {folder} was prepared from"
        has_paths = validation.paths != validation.names
        self.about_paths = f"Paths are relative to {base}." if has_paths else f"The file names are those in {base}."


def _filters(file: WeightsFile, layer: str, weight: Floats, width: int) -> Filters:
    picture = draw_filters(replace(file, weights={layer: {"weight": weight}}), layer, width)
    return Filters(picture, colour_shares(weight, file.model.columns))


def gather_chapters(
    runs: Sequence[Run], requested_data: Path | None, devices: Sequence[Device], batch_size: int | None
) -> list[Chapter]:
    """Runs on different data may share a report, so `--data` need only fit one of them. By default each has its own."""
    chapters, misfits = [Chapter(run) for run in runs], []
    opened: dict[str, list[Images]] = {}  # photos are read once for the runs that see them alike
    for chapter in chapters:
        if not (file := chapter.read_best_weights()):
            continue
        chapter.add_filters(file)
        if file.adaptation and not chapter.by_class:
            chapter.remark("It does not record its errors by class. Run `adapt` again to see them here.")
        data = requested_data or _own_data(chapter.run)
        try:
            if not (requested_data or data.exists()):
                raise AlexNetError("Give --data the set or the photos that it learnt from.")
            if (key := repr((data, file.preprocessing))) not in opened:
                opened = {key: open_as_trained(data, file.preprocessing)}
            chapter.add_views(Probe(file, devices, batch_size), *opened[key])
        except AlexNetError as error:
            misfits.append((chapter, error, data))
        else:
            chapter.add_health(opened[key][0], devices)
            if not _has_learnt_from(file, opened[key][0]):
                doubt = "its views have other errors" if file.digests.size else "it may have seen some of those scored"
                chapter.remark(f"It learnt from other photos than {data} now holds, so {doubt}.", data)
    if requested_data and misfits and not any(chapter.mistakes for chapter in chapters):
        raise misfits[0][1]
    for chapter, cause, data in misfits:
        chapter.remark(f"What needs its photos is left out. {cause}", data)
    scored = {chapter.run: chapter.mistakes.outcomes for chapter in chapters if chapter.mistakes and chapter.run.errors}
    if scored and len(scored) == sum(bool(run.errors) for run in runs):
        use_shared_photos(scored)
    return chapters


def _has_learnt_from(file: WeightsFile, training: Images) -> bool:
    if file.trained_on and (OF_PHOTOS in file.trained_on) != (OF_PHOTOS in training.fingerprint):
        return bool(np.isin(training.digests, file.digests).all())
    return file.trained_on in (None, training.fingerprint)


def _own_data(run: Run) -> Path:
    try:
        return data_of([run.folder])
    except AlexNetError as error:
        log.warning("%s: %s", run.name, error)  # not on the page, since it holds a path
        return DEFAULT_DATA
