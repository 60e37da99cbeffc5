"""`report`: gathers a chapter for each run, with its filters and the views of `show`. `page.py` lays them out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.run_folder import DEFAULT_DATA, data_of
from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import Slide
from alexnet_cupy.figures.filters import colour_shares, draw_filters
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, Photos, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_fit
from alexnet_cupy.pipelines.jobs.compare import Run
from alexnet_cupy.pipelines.jobs.data import AllSeenError, Batches, Images, open_set
from alexnet_cupy.pipelines.jobs.evaluate import data_classes_first
from alexnet_cupy.pipelines.views.augmentation import draw_batch
from alexnet_cupy.pipelines.views.focus import GradCam
from alexnet_cupy.pipelines.views.maps import Activations
from alexnet_cupy.pipelines.views.mistakes import Mistakes, find_mistakes
from alexnet_cupy.pipelines.views.units import choose_units, find_top_patches
from alexnet_cupy.training.filter_history import read_filter_history

log = logging.getLogger(__name__)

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
    mistakes: Mistakes | None = None
    seen: int = 0
    """The number of validation photos that are left out because the net has learnt from them."""

    def remark(self, text: str, data: Path | None = None) -> None:
        """Logs a warning and puts it on the page. The page gets shared, so there a folder has only its name."""
        log.warning("%s: %s", self.run.name, text)
        names = {str(self.run.folder): self.run.name} | ({str(data): data.name} if data else {})
        for folder in sorted((folder for folder in names if "/" in folder), key=len, reverse=True):
            text = text.replace(folder, names[folder])
        self.remarks.append(text)

    def read_best_weights(self) -> WeightsFile | None:
        for path in filter(Path.exists, (self.run.folder / name for name in ("best.h5", "last.h5", "previous.h5"))):
            try:
                file = read_weights(path)
            except AlexNetError as error:
                self.remark(str(error))
            else:
                self.weights = path.name + (f", at step {file.step:,}" if file.settings else "")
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

    def add_views(self, probe: Probe, training: Split, validation: Images) -> None:
        file, scored = probe.header, Batches(validation, probe.batch_size, "Scoring", learnt=probe.header.digests)
        self.mistakes, self.seen = find_mistakes(probe, scored), scored.seen
        # The example photos are spread over the classes.
        by_class, count = np.argsort(validation.labels[scored.rows], kind="stable"), min(GRAD_CAMS, len(scored.rows))
        rows = [scored.rows[by_class[place * len(by_class) // count]] for place in range(count)]

        if file.settings:
            self.slides["what training shows it"] = draw_batch(file.model, file.settings, training, file.title)
        activations = Activations(probe, validation.names[rows[0]], validation.image(rows[0]))
        self.slides["a photo's way through the layers"] = activations.draw_network()
        units = {stage: choose_units(stage, all_up_to=48) for stage in probe.convolutions[:2] + probe.convolutions[-1:]}
        for layer in find_top_patches(probe, training, units, ceil_div(len(training), MAX_SEARCHED)):
            self.slides[f"what activates {layer.describe()}"] = layer.draw()
        for row in rows if probe.convolutions else []:
            cam = GradCam(probe, validation.paths[row], Image.fromarray(validation.image(row)), probe.convolutions[-1])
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
    stack = ExitStack()

    @cache  # photos are prepared once for all the runs that are alike
    def open_data(data: Path, spec: InputSpec, *ranges: tuple[str, tuple[float, float]]) -> tuple[Split, Images]:
        """Returns the training images as training sees them, and the validation images as `eval` does."""
        if not is_photos(data):
            return open_set(data, "train", dict(ranges)), open_set(data, "val", dict(ranges))
        photos = PhotoFolder(data)
        folder = stack.enter_context(photos.prepared(spec.size, dict(ranges)))
        return open_split(folder, "train"), photos.split("val", spec, dict(ranges), folder)

    def add_views(chapter: Chapter, file: WeightsFile, data: Path) -> AlexNetError | None:
        """Returns the reason if the data does not fit this run."""
        if not (requested_data or data.exists()):
            return AlexNetError("Give --data the set or the photos that it learnt from.")
        training, validation = open_data(data, file.model.input, *file.sample_ranges.items())
        try:
            require_fit(file.model, training)
            data_classes_first(file.classes, training.classes)
        except AlexNetError as error:
            return error
        if file.trained_on not in (None, training.fingerprint):
            doubt = "its views have other errors" if file.digests.size else "it may have seen some of those scored"
            chapter.remark(f"It learnt from other photos than {data} now holds, so {doubt}.", data)
        try:
            chapter.add_views(Probe(file, devices, batch_size), training, validation)
        except AllSeenError as error:
            return error
        return None

    chapters, misfits = [Chapter(run) for run in runs], []
    with stack:
        for chapter in chapters:
            if file := chapter.read_best_weights():
                chapter.add_filters(file)
                if error := add_views(chapter, file, data := requested_data or _own_data(chapter.run)):
                    misfits.append((chapter, error, data))
    if requested_data and misfits and not any(chapter.mistakes for chapter in chapters):
        raise misfits[0][1]
    for chapter, error, data in misfits:
        chapter.remark(f"What needs its photos is left out. {error}", data)
    return chapters


def _own_data(run: Run) -> Path:
    try:
        return data_of([run.folder])
    except AlexNetError as error:
        log.warning("%s: %s", run.name, error)  # not on the page, since it holds a path
        return DEFAULT_DATA
