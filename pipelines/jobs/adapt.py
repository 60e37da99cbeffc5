"""`adapt`: fits a new last layer of a pretrained net to some photos. The other layers stay frozen."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.backends.cpu.memory import available_bytes
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import with_top5
from alexnet_cupy.checkpoint.run_folder import remember_data
from alexnet_cupy.checkpoint.state import Adaptation
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import locked_folder
from alexnet_cupy.inference.classifier import Classifier, Floats, Pixels
from alexnet_cupy.inference.metrics import ErrorRates, are_uneven, argsort_smallest
from alexnet_cupy.inference.surgery import cut_after
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.reading import with_mirrors
from alexnet_cupy.models.shapes import hidden_units, shape_layers
from alexnet_cupy.pipelines.dataset.duplicates import group_related
from alexnet_cupy.pipelines.dataset.similarity import thumbnail
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_classes, require_fit
from alexnet_cupy.pipelines.jobs.data import Batches, as_prepared, is_seen
from alexnet_cupy.text import composed, printable, some
from alexnet_cupy.training.linear_fit import LinearFit, blurred, bytes_to_fit, fit_last_layer, is_clearly_better
from alexnet_cupy.training.run_log import recording

log = logging.getLogger(__name__)

MIRRORED_CROPS, UNMIRRORED_CROPS = (0, 1, 2, 9), (0, 2, 8)
"""Indices into the ten crops: the centre and two opposite corners, with mirror images or without. More gain nothing."""
FEW_PHOTOS = 10
ROUGH_BELOW = 100
"""With this many validation photos, their error is accurate to about ten points."""
UNSCORED = -1
"""The prediction for a photo that cannot be left out, since its class would then have none."""


@dataclass(frozen=True)
class Adapted:
    class_names: list[str]
    rates: ErrorRates
    """Each photo is scored by a fit that has not learnt from it or from its group."""
    groups: NDArray[np.int64]
    is_validation: NDArray[np.bool_]
    """The validation photos are scored by the final fit."""

    def among(self, chosen: NDArray[np.bool_]) -> "Adapted":
        rates = ErrorRates(self.rates.labels[chosen], self.rates.predictions[chosen])
        return Adapted(self.class_names, rates, self.groups[chosen], self.is_validation[chosen])

    @property
    def interval(self) -> tuple[float, float]:
        return self.rates.interval(self.groups)

    def summary(self, run: Path) -> Iterator[str]:
        rates, photos, (low, high) = self.rates, len(self.groups), self.interval
        errors = f"{rates.error(1):.1%}{with_top5(rates.error(5), len(self.class_names))}"
        yield f"{run / 'best.h5'}: cross-validation error {errors} on {photos:,} photos, with the centre crop."
        yield f"Each was scored by a fit without it. The true error may be {low:.0%} to {high:.0%} (a 95% interval)."
        if ROUGH_BELOW <= (count := self.is_validation.sum()) < photos:
            yield f"On the {count:,} validation photos alone it is {self.among(self.is_validation).rates.error(1):.1%}."
        if are_uneven(rates.labels):
            yield f"The classes are uneven. The mean error per class is {rates.mean_class_error:.1%}."


def adapt(
    weights: Path, layer: str | None, data: Path, run: Path, devices: Sequence[Device], batch_size: int | None
) -> Adapted:
    """Writes `best.h5` in `run`. The validation images are not learnt from, so that a later run can use them."""
    if not data.exists():  # before any download
        raise AlexNetError(f"There is no folder '{data}'. Give --data your photos, in one folder for each class.")
    taken, unusable = f"Another command is using {run}. Wait for it", f"Cannot use {run} as the run folder"
    with (
        recording(data, run, weights) as run_log,
        locked_folder(run, "--run", if_taken=taken, if_unusable=unusable) as lock,
    ):
        earlier_classes = _earlier_classes(run)
        pretrained = read_weights(locate(weights))
        if layer is not None:
            pretrained = cut_after(pretrained, layer)
            log.info("The classifier reads %s as %s features.", layer, shape_layers(pretrained.model, 1)[-1].input)
        with as_prepared(data, pretrained.model.input.size) as folder:
            training, validation = open_split(folder, "train"), open_split(folder, "val")
            _require_fittable(pretrained, training)
            if lost := earlier_classes - set(map(composed, training.classes)):
                raise AlexNetError(
                    f"{run / 'best.h5'} knows classes that these photos lack: {some(sorted(lost))}. "
                    "Delete it, or choose another --run."
                )
            _warn_of_scarce_classes(training)
            fit, mirrors, result = _fit(Classifier(pretrained, devices, batch_size), training, validation)
            digests = pretrained.with_digests(training.digests).digests
            seen = np.r_[is_seen(training.digests, pretrained.digests), is_seen(validation.digests, digests)]

        if not (is_scored := ~seen & (result.rates.predictions[:, 0] != UNSCORED)).any():
            raise AlexNetError("No photo is left to measure the error on: the net has learnt from them. Add others.")
        if seen.any():
            log.info("The error leaves out %s photos that the net has learnt from.", f"{seen.sum():,}")
        result = result.among(is_scored)
        adaptation = Adaptation(
            data=training.fingerprint,
            train_images=len(training),
            origin=printable(weights.name),
            penalty=fit.penalty,
            val_top1_error=result.rates.error(1),
            val_top5_error=result.rates.error(5),
            val_mean_class_error=result.rates.mean_class_error if are_uneven(result.rates.labels) else None,
        )
        layers = pretrained.weights | {list(pretrained.weights)[-1]: {"weight": fit.weight, "bias": fit.bias}}
        model = with_mirrors(pretrained.model, mirrors)
        adapted = WeightsFile(model, training.classes, training.class_names, pretrained.mean, layers, digests=digests)
        adapted = replace(adapted, adaptation=adaptation, sample_ranges=training.sample_ranges)
        write_weights(lock.locate() / "best.h5", adapted, lock)
        remember_data(data, lock)
        with run_log.writing(lock):
            run_log.add(*result.summary(run))
    return result


def _earlier_classes(run: Path) -> set[str]:
    """Returns the classes of an earlier `adapt` in this folder. Only its weights may be replaced, not a run's."""
    best = read_weights(run / "best.h5", with_weights=False) if (run / "best.h5").exists() else None
    if (best and not best.adaptation) or any((run / name).exists() for name in ("last.h5", "previous.h5")):
        raise AlexNetError(f"{run} holds trained weights, which `adapt` will not replace. Choose another --run.")
    return set(map(composed, best.classes)) if best else set()


def _require_fittable(pretrained: WeightsFile, training: Split) -> None:
    require_classes(training)
    require_fit(pretrained.model, training)
    images, units, classes = len(training), hidden_units(pretrained.model), len(training.classes)
    shape_layers(pretrained.model, classes)  # which limits its size
    if (needed := bytes_to_fit(images, units, classes)) > (free := available_bytes()):
        raise AlexNetError(
            f"Fitting {classes:,} classes to {units:,} features of {images:,} photos needs {needed / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB are free. Give fewer photos, or use `train --init`, which streams them."
        )


def _warn_of_scarce_classes(training: Split) -> None:
    names = training.class_names
    learnt = np.bincount(training.labels, minlength=len(names))
    if few := [f"{names[label]} ({learnt[label]})" for label in np.flatnonzero(learnt < FEW_PHOTOS)]:
        log.warning("Too few training photos to learn well from: %s. Add more.", some(few))


def _fit(net: Classifier, training: Split, validation: Split) -> tuple[LinearFit, bool, Adapted]:
    """Returns the last layer, whether it learnt from mirror images, and its errors."""
    maps, crop_sets = shape_layers(net.model, classes=1)[-1].input, [[0], [1], MIRRORED_CROPS, UNMIRRORED_CROPS]
    (centre, mirror_image, *averaged), thumbnails = _features(net, training, crop_sets, maps)
    (held_out,), held_out_thumbnails = _features(net, validation, [[0]], maps)
    labels = np.concatenate([training.labels, validation.labels])
    with progress("Fitting the last layer") as show:
        show(0, None, "")
        groups = group_related([*training.shards, *validation.shards], np.stack(thumbnails + held_out_thumbnails))
        task = training.labels, groups[: len(training)]
        fit, unmirrored = (fit_last_layer(features, centre, *task, len(training.classes)) for features in averaged)
    # Mirrors do harm if they make the fit worse, or if they turn a photo into another class.
    flipped = unmirrored._replace(left_out=mirror_image @ unmirrored.weight.T + unmirrored.bias)
    if not (mirrors := not any(is_clearly_better(unmirrored, other, *task) for other in (fit, flipped))):
        log.info("Mirror images would confuse these classes, so the net is shown none.")
        fit = unmirrored
    logits = np.concatenate([fit.left_out, held_out @ fit.weight.T + fit.bias])
    errors = ErrorRates(labels, np.where(np.isnan(logits[:, :1]), UNSCORED, argsort_smallest(-logits, 5)))
    result = Adapted(training.class_names, errors, groups, np.arange(len(labels)) >= len(training))
    return fit._replace(weight=blurred(fit.weight, maps).astype(np.float32)), mirrors, result


def _features(
    net: Classifier, split: Split, crop_sets: Sequence[Sequence[int]], maps: Shape
) -> tuple[Floats, list[Pixels]]:
    """Returns the last layer's input averaged over each set of crops, as (sets, photos, units), and the thumbnails."""
    crops, thumbnails = sorted(set().union(*crop_sets)), []
    features = np.empty((len(crop_sets), len(split), maps.units), np.float32)
    for rows, squares in Batches(split, net.batch_size, "Extracting features"):
        by_crop = net.last_inputs(squares, [net.crops[number] for number in crops])
        if not np.isfinite(by_crop).all():
            raise AlexNetError("The net's features are not finite. Choose other --weights.")
        for averaged, chosen in zip(features, crop_sets, strict=True):
            averaged[rows] = blurred(by_crop[:, np.isin(crops, chosen)].mean(axis=1, dtype=np.float64), maps)
        thumbnails += [thumbnail(Image.fromarray(square)) for square in squares]
    return features, thumbnails
