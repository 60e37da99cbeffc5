"""`adapt`: a trained net with a new last layer, fitted to some photos while the rest stays as it is."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.state import Adaptation
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.console import ShowProgress, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import locked_folder
from alexnet_cupy.inference.classifier import Classifier, crop_places
from alexnet_cupy.inference.metrics import Scorecard, places_of_smallest
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.reading import with_mirrors
from alexnet_cupy.models.shapes import hidden_units, shape_layers
from alexnet_cupy.pipelines.dataset.duplicates import related
from alexnet_cupy.pipelines.dataset.similarity import thumbnail
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_classes, require_fit
from alexnet_cupy.pipelines.jobs.data import Batches, as_prepared
from alexnet_cupy.text import composed, printable, some
from alexnet_cupy.training.linear_fit import LinearFit, blurred, bytes_to_fit, fit_last_layer, is_clearly_better

log = logging.getLogger(__name__)

MIRRORED_VIEWS, UNMIRRORED_VIEWS = (0, 1, 2, 9), (0, 2, 8)
"""Of the paper's ten crops: the centre and two opposite corners, with mirror images or without. More gain nothing."""
FEW_PHOTOS = 10
UNSCORED = -1
"""The guess for a photo that cannot be left out, since its class would then have none."""


@dataclass(frozen=True)
class Adapted:
    class_names: list[str]
    scorecard: Scorecard
    """Of each photo, by a fit that has not learnt from it or from its group."""
    groups: NDArray[np.int64]
    is_validation: NDArray[np.bool_]
    """These are scored by the final fit."""

    def among(self, chosen: NDArray[np.bool_]) -> "Adapted":
        scorecard = Scorecard(self.scorecard.labels[chosen], self.scorecard.predictions[chosen])
        return Adapted(self.class_names, scorecard, self.groups[chosen], self.is_validation[chosen])

    @property
    def interval(self) -> tuple[float, float]:
        return self.scorecard.interval(self.groups)


class _Features(NamedTuple):
    """What the last layer is given, as (photos, units)."""

    centre: NDArray[np.float32]
    means: list[NDArray[np.float32]]
    """Over each choice of views."""
    thumbnails: NDArray[np.uint8]


def adapt(weights: Path, data: Path, run: Path, devices: Sequence[Device], batch_size: int | None) -> Adapted:
    """Writes `best.h5` in `run`. The validation images are not learnt from, so that a later run can use them."""
    if not data.exists():  # before any download
        raise AlexNetError(f"There is no folder '{data}'. Give --data your photos, in one folder for each class.")
    taken, unusable = f"Another command is using {run}. Wait for it", f"Cannot use {run} as the run folder"
    with locked_folder(run, "--run", if_taken=taken, if_unusable=unusable) as lock:
        earlier_classes = _earlier_classes(run)
        pretrained = read_weights(locate(weights))
        with as_prepared(data, pretrained.model.input.size) as folder:
            training, validation = open_split(folder, "train"), open_split(folder, "val")
            _require_a_task(pretrained, training)
            if lost := earlier_classes - set(map(composed, training.classes)):
                raise AlexNetError(
                    f"{run / 'best.h5'} knows classes that these photos lack: {some(sorted(lost))}. "
                    "Delete it, or choose another --run."
                )
            _warn_of_scarce_classes(training)
            with progress("Extracting features") as show:
                fit, mirrors, result = _fit(Classifier(pretrained, devices, batch_size), training, validation, show)
            digests = pretrained.with_digests(training.digests).digests
            seen = np.r_[np.isin(training.digests, pretrained.digests), np.isin(validation.digests, digests)]

        result = _unseen(result, seen)
        adaptation = Adaptation(
            data=training.fingerprint,
            train_images=len(training),
            origin=printable(weights.name),
            penalty=fit.penalty,
            val_top1_error=result.scorecard.error(1),
        )
        layers = pretrained.weights | {list(pretrained.weights)[-1]: {"weight": fit.weight, "bias": fit.bias}}
        model = with_mirrors(pretrained.model, mirrors)
        adapted = WeightsFile(model, training.classes, training.class_names, pretrained.mean, layers, digests=digests)
        adapted = replace(adapted, adaptation=adaptation, sample_ranges=training.sample_ranges)
        write_weights(lock.locate() / "best.h5", adapted, lock)
    return result


def _earlier_classes(run: Path) -> set[str]:
    """Only what `adapt` wrote may be replaced, as after adding photos."""
    best = read_weights(run / "best.h5", with_weights=False) if (run / "best.h5").exists() else None
    if (best and not best.adaptation) or any((run / name).exists() for name in ("last.h5", "previous.h5")):
        raise AlexNetError(f"{run} holds trained weights, which `adapt` will not replace. Choose another --run.")
    return set(map(composed, best.classes)) if best else set()


def _require_a_task(pretrained: WeightsFile, training: Split) -> None:
    require_classes(training)
    require_fit(pretrained.model, training)
    images, units, classes = len(training), hidden_units(pretrained.model), len(training.classes)
    shape_layers(pretrained.model, classes)  # which limits its size
    if (needed := bytes_to_fit(images, units, classes)) > (free := psutil.virtual_memory().available):
        raise AlexNetError(
            f"Fitting {classes:,} classes to {units:,} features of {images:,} photos needs {needed / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB are free. Give fewer photos, or use `train --init`, which streams them."
        )


def _warn_of_scarce_classes(training: Split) -> None:
    names = training.class_names
    learnt = np.bincount(training.labels, minlength=len(names))
    if few := [f"{names[label]} ({learnt[label]})" for label in np.flatnonzero(learnt < FEW_PHOTOS)]:
        log.warning("Too few training photos to learn well from: %s. Add more.", some(few))


def _fit(net: Classifier, training: Split, validation: Split, show: ShowProgress) -> tuple[LinearFit, bool, Adapted]:
    """The last layer, whether it learnt from mirror images, and its errors."""
    maps, splits = shape_layers(net.model, classes=1)[-1].input, (training, validation)
    learnt = _features(net, training, (MIRRORED_VIEWS, UNMIRRORED_VIEWS), maps, show)
    held_out = _features(net, validation, (), maps, show)
    show(0, None, "fitting")
    labels = np.concatenate([split.labels for split in splits])
    subjects = np.concatenate([split.column("subjects") for split in splits])
    groups = related(np.concatenate([learnt.thumbnails, held_out.thumbnails]), labels, subjects)

    task = training.labels, groups[: len(training)]
    fit, unmirrored = (fit_last_layer(own, learnt.centre, *task, len(training.classes)) for own in learnt.means)
    if not (mirrors := not is_clearly_better(unmirrored, fit, *task)):
        log.info("Mirror images would confuse these classes, so the net is shown none.")
        fit = unmirrored
    logits = np.concatenate([fit.left_out, held_out.centre @ fit.weight.T + fit.bias])
    predictions = np.where(np.isnan(logits[:, :1]), UNSCORED, places_of_smallest(-logits, 5))
    result = Adapted(
        training.class_names, Scorecard(labels, predictions), groups, np.arange(len(labels)) >= len(training)
    )
    return fit._replace(weight=blurred(fit.weight, maps).astype(np.float32)), mirrors, result


def _features(
    net: Classifier, split: Split, choices: Sequence[Sequence[int]], maps: Shape, show: ShowProgress
) -> _Features:
    crops, views = crop_places(split.size, net.model.input.crop, 10), sorted({0}.union(*choices))
    centre, *means = np.empty((1 + len(choices), len(split), maps.units), np.float32)
    thumbnails = []
    for rows, squares in Batches(split, net.batch_size, show):
        found = net.last_inputs(squares, [crops[view] for view in views])
        if not np.isfinite(found).all():
            raise AlexNetError("The net's features are not finite. Choose other --weights.")
        for features, chosen in zip((centre, *means), ([0], *choices), strict=True):
            features[rows] = blurred(found[:, np.isin(views, chosen)].mean(axis=1, dtype=np.float64), maps)
        thumbnails += [thumbnail(Image.fromarray(square)) for square in squares]
    return _Features(centre, means, np.stack(thumbnails))


def _unseen(result: Adapted, seen: NDArray[np.bool_]) -> Adapted:
    if not (is_scored := ~seen & (result.scorecard.predictions[:, 0] != UNSCORED)).any():
        raise AlexNetError("No photo is left to measure the error on: the net has learnt from them. Add other photos.")
    if seen.any():
        log.info("The error leaves out %s photos that the net has learnt from.", f"{seen.sum():,}")
    return result.among(is_scored)
