"""`features`: streams layers' activations into an HDF5 file, and adds their dissimilarity matrices."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import h5py
import numpy as np

from alexnet_cupy.console import log, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import require_room
from alexnet_cupy.files.deep_samples import describe_range
from alexnet_cupy.files.outputs import is_ours
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.probe import FeatureExtractor
from alexnet_cupy.inference.rdm import write_rdm
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.images import Batches, Images
from alexnet_cupy.text import in_units, some

KIND = "features"
MAX_DRAWN = 600
"""Of more images than this, the picture shows evenly spaced ones."""


def write_features(
    path: Path, net: FeatureExtractor, images: Images, layers: str | None, pool: int | None, figure: Path | None
) -> list[str]:
    """Returns lines for the user. With a `figure`, it adds the dissimilarity matrices and draws them there."""
    had_rdms, picture = _has_rdms(path), path.with_suffix(".png")
    names = [stage.name for stage in net.stages] if layers is None else [name.strip() for name in layers.split(",")]
    stages = list(map(net.stage_called, dict.fromkeys(names)))
    shapes = {s.name: (s.axes[0], *(min(side, pool or side) for side in s.axes[1:])) for s in stages}
    # An earlier picture of the matrices lies among the stimuli when `features . --rdm` is repeated.
    wanted = [n for n, at in enumerate(map(Path, images.paths)) if not (at.name == picture.name and is_ours(at))]
    _require_images(count := len(wanted), figure)
    for kind, span in net.preprocessing.ranges.items():
        log.info("%s", describe_range(kind, span))
    size = 4 * count * sum(prod(shape) + count * bool(figure) for shape in shapes.values())
    require_room(path, size, "Give fewer --layers, a --pool, or an --out on another disk.")
    log.info("%s will take %s, for %s image(s).", path, in_units(size), f"{count:,}")

    with hdf5.create(path, KIND) as file:
        fit = "whole" if net.preprocessing.fit == "whole" else "crop"
        about = {"model": net.header.title, "fit": fit, "weights": str(net.weights)}
        file.attrs.update({name: hdf5.encode_text(text) for name, text in about.items()}, step=net.header.step)
        group, files = file.create_group("features", track_order=True), list[str]()
        for name, shape in shapes.items():
            group.create_dataset(name, (count, *shape), np.float32, chunks=(1, *shape), fletcher32=True)
        datasets = list(group.values())
        for rows, squares in Batches(images, net.batch_size, "Extracting features", wanted):
            for dataset, maps in zip(datasets, net.maps(squares, stages), strict=True):
                pooled = average_pool(maps, pool) if pool else maps
                dataset[len(files) : len(files) + len(rows)] = pooled.reshape(-1, *dataset.shape[1:])
            files += [images.paths[row] for row in rows]
        _require_images(len(files), figure)
        for dataset in datasets:
            dataset.resize(len(files), axis=0)  # an unreadable file has no row
        hdf5.write_array(file, "files", hdf5.encode_text(files))
        every = ceil_div(len(files), MAX_DRAWN)
        drawn = _write_rdms(file, files, every) if figure else {}

    if had_rdms and is_ours(picture):
        picture.unlink()  # it shows the matrices that have just been replaced
    if figure:
        from alexnet_cupy.figures.drawing import caption  # matplotlib is slow to import
        from alexnet_cupy.figures.rdms import draw_rdms

        which = f"{len(files[::every]):,} of " * (every > 1) + f"{len(files):,} images"
        draw_rdms(drawn, files[::every], f"How {caption(about['model'], 50)} tells {which} apart").save(figure)
    what = f"{', '.join(shapes)} of {net.header.called(net.weights)}"
    return [f"{path}: {what}, from {net.preprocessing.view}.", f"Its {len(files):,} row(s): {some(files)}."]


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
    with hdf5.open_stream(path, KIND) as stream, hdf5.open_file(stream) as file:
        if (kind := hdf5.read_text(file, "kind")) != KIND:
            raise AlexNetError(f"--out would replace {path}, which is a {kind} file. Choose another --out.")
        return "rdm" in file
