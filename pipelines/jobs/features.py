"""`features`: streams layers' activations into an HDF5 file, and adds their dissimilarity matrices."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from pathlib import Path

import h5py
import numpy as np

from alexnet_cupy.backends.devices import choose_test_devices
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.config import Fit
from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import make_room_for
from alexnet_cupy.files.outputs import is_ours
from alexnet_cupy.inference.classifier import Floats, Pixels
from alexnet_cupy.inference.probe import FeatureExtractor
from alexnet_cupy.inference.rdm import write_rdm
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.decoding import in_order
from alexnet_cupy.pipelines.dataset.manifest import INDEX_NAME
from alexnet_cupy.pipelines.dataset.split import Split, require_fit, split_names
from alexnet_cupy.pipelines.jobs.data import OnError, find_photos, open_set_for, read_photos
from alexnet_cupy.text import in_units, some

log = logging.getLogger(__name__)

KIND = "features"
SPLITS = ("train", "val", "test")
MAX_DRAWN = 600
"""Of more images than this, the picture shows evenly spaced ones."""

Source = list[Path] | Split


class FeatureFile:
    def __init__(
        self,
        path: Path,
        weights: Path | None,
        layers: str | None,
        fit: Fit,
        pool: int | None,
        gpus: list[int],
        cpu: bool,
        batch_size: int | None,
    ) -> None:
        _require_replaceable(path)
        net = FeatureExtractor(read_weights(locate(weights)), choose_test_devices(gpus, cpu), batch_size).with_fit(fit)
        self._path, self._net, self._pool, self.view = path, net, pool, net.view
        names = [stage.name for stage in net.stages] if layers is None else [n.strip() for n in layers.split(",")]
        self._stages = list(map(net.stage_called, dict.fromkeys(names)))
        self.shapes = {s.name: (s.axes[0], *(min(side, pool or side) for side in s.axes[1:])) for s in self._stages}
        """Each layer's shape for one image."""

    def write(self, places: Sequence[Path], split: str | None, figure: Path | None, on_error: OnError) -> int:
        """Returns the number of rows. With a `figure`, it adds the dissimilarity matrices and draws them there."""
        sources = self._sources(places, split, on_error)
        count = sum(map(len, sources))
        _require_images(count, figure)
        self._net = self._net.with_one_scale(path for own in sources if isinstance(own, list) for path in own)
        for kind, (black, white) in self._net.header.sample_ranges.items():
            log.info("In %s images of more than 8 bits, %g is black and %g is white.", kind, black, white)
        self._require_room(count, has_rdms=figure is not None)
        with hdf5.create(self._path, KIND) as file:
            about = {"model": self._net.header.title, "fit": self._net.fit}
            file.attrs.update({name: hdf5.encode_text(text) for name, text in about.items()})
            files = self._write_features(file.create_group("features", track_order=True), sources, count, on_error)
            _require_images(len(files), figure)
            hdf5.write_array(file, "files", hdf5.encode_text(files))
            if figure:
                every = ceil_div(len(files), MAX_DRAWN)
                drawn = _write_rdms(file, files, every)
        if figure:
            from alexnet_cupy.figures.drawing import caption  # matplotlib is slow to import
            from alexnet_cupy.figures.rdms import draw_rdms

            which = f"{len(files[::every]):,} of " * (every > 1) + f"{len(files):,} images"
            draw_rdms(drawn, files[::every], f"How {caption(about['model'], 50)} tells {which} apart").save(figure)
        return len(files)

    def _sources(self, places: Sequence[Path], split: str | None, on_error: OnError) -> list[Source]:
        if missing := some(str(place) for place in places if not os.path.lexists(place)):
            raise AlexNetError(f"There is no {missing}. Check the path. Several --layers take commas, not spaces.")
        sources: list[Source] = []
        for are_sets, run in groupby(places, lambda place: os.path.lexists(place / INDEX_NAME)):
            if not are_sets:
                sources.append([path for path in find_photos(list(run), on_error) if not self._is_own_picture(path)])
                continue
            for place in run:
                for name in [split] if split else sorted(split_names(place), key=SPLITS.index):
                    sources.append(images := open_set_for(self._net, place, name))
                    require_fit(self._net.model, images)
        if split and not any(isinstance(source, Split) for source in sources):
            raise AlexNetError("--split is for a prepared set. Of photos, give the folder that holds that split.")
        return sources

    def _is_own_picture(self, path: Path) -> bool:
        """An earlier picture of the matrices lies among the stimuli when `features . --rdm` is repeated."""
        return path.name == f"{self._path.stem}.png" and is_ours(path)

    def _require_room(self, images: int, has_rdms: bool) -> None:
        size = 4 * images * sum(prod(shape) + images * has_rdms for shape in self.shapes.values())
        make_room_for(self._path)
        if size > (free := shutil.disk_usage(self._path.parent).free):
            raise AlexNetError(
                f"{self._path} would take {in_units(size)}, and its disk has {in_units(free)} free. "
                "Give fewer --layers, a --pool, or an --out on another disk."
            )
        log.info("%s will take %s, for %s image(s).", self._path, in_units(size), f"{images:,}")

    def _write_features(self, group: h5py.Group, sources: Sequence[Source], count: int, on_error: OnError) -> list[str]:
        """Returns the rows' names. The datasets have a row for every file, and lose those of the unreadable ones."""
        datasets = [
            group.create_dataset(name, (count, *shape), np.float32, chunks=(1, *shape), fletcher32=True)
            for name, shape in self.shapes.items()
        ]
        files: list[str] = []
        with progress("Extracting features") as show:
            for names, squares in self._batches(sources, on_error):
                for dataset, maps in zip(datasets, self._net.maps(squares, self._stages), strict=True):
                    pooled = average_pool(maps, self._pool) if self._pool else maps
                    dataset[len(files) : len(files) + len(names)] = pooled.reshape(-1, *dataset.shape[1:])
                files += names
                show(len(files), count, "")
        for dataset in datasets:
            dataset.resize(len(files), axis=0)
        return files

    def _batches(self, sources: Sequence[Source], on_error: OnError) -> Iterator[tuple[list[str], Pixels]]:
        size = self._net.batch_size
        for source in sources:
            if isinstance(source, Split):
                for number, squares in enumerate(in_order(source, size, range(len(source)))):
                    yield source.paths[number * size : (number + 1) * size], squares
            else:
                for paths, (squares,) in read_photos(source, [self._net], on_error, size):
                    yield list(map(str, paths)), squares


def average_pool(maps: Floats, side: int) -> Floats:
    """Averages larger maps down to side x side. As in PyTorch's adaptive pooling, a cell on a border counts in both."""

    def averager(length: int) -> Floats:
        count, cells = min(side, length), np.arange(length)
        bins = np.arange(count)[:, None]
        inside = (cells >= bins * length // count) & (cells * count < (bins + 1) * length)
        return np.asarray(inside / inside.sum(axis=1, keepdims=True), np.float32)

    return averager(maps.shape[2]) @ (maps @ averager(maps.shape[3]).T)


def _write_rdms(file: h5py.File, files: Sequence[str], every: int) -> dict[str, Floats]:
    """Returns each matrix for every n-th image."""
    group, count, done = file.create_group("rdm", track_order=True), len(files), 0

    def count_cells(cells: int) -> None:
        nonlocal done
        done += cells
        show(done, count**2 * len(file["features"]), "")

    with progress("Comparing the images") as show:
        for name, features in file["features"].items():
            rdm = group.create_dataset(name, (count, count), np.float32, fletcher32=True)
            if flat := some(files[row] for row in write_rdm(features, rdm, count_cells)):
                log.warning("All units of %s respond alike to %s, so those dissimilarities are NaN.", name, flat)
    return {name: rdm[::every, ::every] for name, rdm in group.items()}


def _require_images(count: int, figure: Path | None) -> None:
    if count < (2 if figure else 1):
        raise AlexNetError("--rdm compares images, so give at least two." if count else "No image could be read.")


def _require_replaceable(path: Path) -> None:
    """Weights and prepared sets are the project's HDF5 files too, so `--out`'s own check lets them through."""
    if path.exists() and path.stat().st_size:
        with hdf5.open_stream(path, KIND) as stream, h5py.File(stream) as file:
            if (kind := hdf5.read_text(file, "kind")) != KIND:
                raise AlexNetError(f"--out would replace {path}, which is a {kind} file. Choose another --out.")
