"""`features`: streams layers' activations into an HDF5 file, and adds their dissimilarity matrices."""

import logging
import os
import shutil
from collections.abc import Sequence
from math import prod
from pathlib import Path

import h5py
import numpy as np

from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import make_room_for
from alexnet_cupy.files.deep_samples import describe_range
from alexnet_cupy.files.outputs import is_ours
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.probe import FeatureExtractor
from alexnet_cupy.inference.rdm import write_rdm
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.images import Batches, OnError
from alexnet_cupy.pipelines.dataset.photos import is_set
from alexnet_cupy.pipelines.jobs.data import open_images
from alexnet_cupy.text import in_units, some

log = logging.getLogger(__name__)

KIND = "features"
MAX_DRAWN = 600
"""Of more images than this, the picture shows evenly spaced ones."""


class FeatureFile:
    def __init__(self, path: Path, net: FeatureExtractor, layers: str | None, pool: int | None) -> None:
        self._path, self._net, self._pool, self._had_rdms = path, net, pool, _has_rdms(path)
        names = [stage.name for stage in net.stages] if layers is None else [n.strip() for n in layers.split(",")]
        self._stages = list(map(net.stage_called, dict.fromkeys(names)))
        self.shapes = {s.name: (s.axes[0], *(min(side, pool or side) for side in s.axes[1:])) for s in self._stages}
        """Each layer's shape for one image."""

    def write(self, places: Sequence[Path], split: str | None, figure: Path | None, on_error: OnError) -> list[str]:
        """Returns lines that say what was written. With a `figure`, it adds and draws the dissimilarity matrices."""
        if missing := some(str(place) for place in places if not os.path.lexists(place)):
            raise AlexNetError(f"There is no {missing}. Check the path. Several --layers take commas, not spaces.")
        if split and not any(map(is_set, places)):
            raise AlexNetError("--split is for a prepared set. Of photos, give the folder that holds that split.")
        net, picture = self._net, self._path.with_suffix(".png")
        images = open_images(places, net.preprocessing, on_error, split)
        # An earlier picture of the matrices lies among the stimuli when `features . --rdm` is repeated.
        rows = [n for n, at in enumerate(map(Path, images.paths)) if not (at.name == picture.name and is_ours(at))]
        _require_images(len(rows), figure)
        for kind, span in net.preprocessing.ranges.items():
            log.info("%s", describe_range(kind, span))
        self._require_room(len(rows), has_rdms=figure is not None)
        with hdf5.create(self._path, KIND) as file:
            fit = "whole" if net.preprocessing.fit == "whole" else "crop"
            about = {"model": net.header.title, "fit": fit, "weights": str(net.weights)}
            file.attrs.update({name: hdf5.encode_text(text) for name, text in about.items()}, step=net.header.step)
            batches = Batches(images, net.batch_size, "Extracting features", rows)
            self._write_features(file.create_group("features", track_order=True), batches, len(rows))
            _require_images(len(files := [images.paths[row] for row in batches.rows]), figure)
            hdf5.write_array(file, "files", hdf5.encode_text(files))
            if figure:
                every = ceil_div(len(files), MAX_DRAWN)
                drawn = _write_rdms(file, files, every)
        if self._had_rdms and is_ours(picture):
            picture.unlink()  # it shows the matrices that have just been replaced
        if figure:
            from alexnet_cupy.figures.drawing import caption  # matplotlib is slow to import
            from alexnet_cupy.figures.rdms import draw_rdms

            which = f"{len(files[::every]):,} of " * (every > 1) + f"{len(files):,} images"
            draw_rdms(drawn, files[::every], f"How {caption(about['model'], 50)} tells {which} apart").save(figure)
        what = f"{', '.join(self.shapes)} of {net.header.called(net.weights)}"
        return [f"{self._path}: {what}, from {net.preprocessing.view}.", f"Its {len(files):,} row(s): {some(files)}."]

    def _require_room(self, images: int, has_rdms: bool) -> None:
        size = 4 * images * sum(prod(shape) + images * has_rdms for shape in self.shapes.values())
        make_room_for(self._path)
        if size > (free := shutil.disk_usage(self._path.parent).free):
            raise AlexNetError(
                f"{self._path} would take {in_units(size)}, and its disk has {in_units(free)} free. "
                "Give fewer --layers, a --pool, or an --out on another disk."
            )
        log.info("%s will take %s, for %s image(s).", self._path, in_units(size), f"{images:,}")

    def _write_features(self, group: h5py.Group, batches: Batches, count: int) -> None:
        """The datasets have a row for every file, and lose those of the unreadable ones."""
        datasets = [
            group.create_dataset(name, (count, *shape), np.float32, chunks=(1, *shape), fletcher32=True)
            for name, shape in self.shapes.items()
        ]
        for rows, squares in batches:
            for dataset, maps in zip(datasets, self._net.maps(squares, self._stages), strict=True):
                pooled = average_pool(maps, self._pool) if self._pool else maps
                dataset[len(batches.rows) - len(rows) : len(batches.rows)] = pooled.reshape(-1, *dataset.shape[1:])
        for dataset in datasets:
            dataset.resize(len(batches.rows), axis=0)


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


def _has_rdms(path: Path) -> bool:
    """Also refuses weights and prepared sets, which are the project's files too, and so pass `--out`'s own check."""
    if not (path.exists() and path.stat().st_size):
        return False
    with hdf5.open_stream(path, KIND) as stream, h5py.File(stream) as file:
        if (kind := hdf5.read_text(file, "kind")) != KIND:
            raise AlexNetError(f"--out would replace {path}, which is a {kind} file. Choose another --out.")
        return "rdm" in file
