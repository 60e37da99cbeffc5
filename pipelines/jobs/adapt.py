"""`adapt`: fits a new last layer of a pretrained net to some photos. The other layers stay frozen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.devices import choose_test_devices
from alexnet_cupy.checkpoint.run_folder import RunFolder, remember_data
from alexnet_cupy.checkpoint.state import Adaptation
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.config import Fit
from alexnet_cupy.console import log, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import Span
from alexnet_cupy.files.locking import locked_folder
from alexnet_cupy.inference.classifier import Classifier, Floats
from alexnet_cupy.inference.estimates import Outcomes
from alexnet_cupy.inference.metrics import argsort_smallest
from alexnet_cupy.inference.surgery import cut_after
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.limits import available_bytes
from alexnet_cupy.models.geometry import Shape, ceil_div
from alexnet_cupy.models.reading import with_mirrors
from alexnet_cupy.models.shapes import hidden_units, shape_layers
from alexnet_cupy.pipelines.dataset.images import Batches, Images, groups_of, require_classes, unseen
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, is_photos
from alexnet_cupy.pipelines.jobs.data import open_as_trained
from alexnet_cupy.text import composed, printable, some
from alexnet_cupy.training.linear_fit import blurred, bytes_to_fit, fit_last_layer, is_clearly_better
from alexnet_cupy.training.run_log import recording

MIRRORED_CROPS, UNMIRRORED_CROPS = (0, 1, 2, 9), (0, 2, 8)
"""Indices into the ten crops: the centre and two opposite corners, with mirror images or without. More gain nothing."""
FEW_PHOTOS = 10
ROUGH_BELOW = 100
"""With this many validation photos, their error is accurate to about ten points."""
OBLONG, ASPECTS_SAMPLED = 1.25, 24
"""The whole image is tried too if a quarter of the photos have sides in this ratio or more."""
CLEAR_GAIN = 0.95
"""It must bring the cross-validation loss below this share, since only the centre crop suits prepared sets too."""


@dataclass(frozen=True)
class Adapted:
    file: WeightsFile
    loss: float
    outcomes: Outcomes
    """Each photo is scored by a fit that has not learnt from it or from its group."""
    is_validation: NDArray[np.bool_]
    """The validation photos are scored by the final fit."""

    def summary(self, run: Path) -> Iterator[str]:
        errors, view = self.outcomes.errors, self.file.preprocessing.view
        yield f"{run / 'best.h5'}: cross-validation error {errors.by_image}, with {view}."
        yield "Each photo was scored by a fit without it or its relatives."
        yield from errors.others()
        if self.is_validation.sum() >= ROUGH_BELOW and not self.is_validation.all():
            yield f"On the validation photos alone it is {self.outcomes.among(self.is_validation).errors.by_image}."


def adapt(
    weights: Path, layer: str | None, data: Path, run: Path, fit: Fit | None, sample_range: Span | None, **on: Any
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
        photos = PhotoFolder(data) if is_photos(data) else None  # a refusal should not wait for a download
        pretrained = read_weights(locate(weights)).seeing(fit, sample_range)
        if layer is not None:
            pretrained = cut_after(pretrained, layer)
            log.info("The classifier reads %s as %s features.", layer, shape_layers(pretrained.model, 1)[-1].input)
        if photos:
            pretrained = replace(pretrained, sample_ranges=photos.scaled(pretrained.preprocessing).ranges)
        net = Classifier(pretrained, choose_test_devices(on["gpus"], on["cpu"]), on["batch_size"])

        def attempt(fit: Fit | None) -> Adapted:
            training, validation = open_as_trained(photos or data, (file := pretrained.seeing(fit)).preprocessing)
            _require_fittable(file, training)
            if lost := earlier_classes - set(map(composed, training.classes)):
                raise AlexNetError(
                    f"{run / 'best.h5'} knows classes that these photos lack: {some(sorted(lost))}. "
                    "Delete it, or choose another --run."
                )
            return _fit(net, file, printable(weights.name), training, validation)

        tries_both = photos and not fit and _are_oblong(photos.listed("train", pretrained.preprocessing))
        result = _better_fit(attempt) if tries_both else attempt(None)
        write_weights(lock.locate() / "best.h5", result.file, lock)
        remember_data(data, lock)
        with run_log.writing(lock):
            run_log.add(*result.summary(run))
    return result


def _are_oblong(images: Images) -> bool:
    sample = images.each(range(0, len(images), ceil_div(len(images), ASPECTS_SAMPLED)), "Looking at the photos")
    is_oblong = [square.aspect >= OBLONG for _, square in sample]
    return 4 * sum(is_oblong) >= len(is_oblong)


def _better_fit(attempt: Callable[[Fit], Adapted]) -> Adapted:
    trials = [best := attempt("whole")]
    with suppress(AlexNetError):  # the centres may be all alike, which leaves nothing to fit
        trials.append(cropped := attempt("crop"))
        best = cropped if CLEAR_GAIN * cropped.loss <= best.loss else best
    errors = " and ".join(f"{one.outcomes.errors.top1:.1%} with {one.file.preprocessing.view}" for one in trials)
    log.info("The photos are far from square. Their error is %s.", errors)
    reason = ", since the whole image is not clearly better" * (best is not trials[0])
    log.info("The net will see %s%s. --fit overrides this.", best.file.preprocessing.view, reason)
    return best


def _earlier_classes(run: Path) -> set[str]:
    """Returns the classes of an earlier `adapt` in this folder. Only its weights may be replaced, not a run's."""
    files = RunFolder(run).files()
    best = read_weights(files[0], with_weights=False) if files == [run / "best.h5"] else None
    if files and not (best and best.adaptation):
        raise AlexNetError(f"{run} holds trained weights, which `adapt` will not replace. Choose another --run.")
    return set(map(composed, best.classes)) if best else set()


def _require_fittable(pretrained: WeightsFile, training: Images) -> None:
    require_classes(training)
    images, units, classes = len(training), hidden_units(pretrained.model), len(training.classes)
    shape_layers(pretrained.model, classes)  # which limits its size
    if (needed := bytes_to_fit(images, units, classes)) > (free := available_bytes()):
        raise AlexNetError(
            f"Fitting {classes:,} classes to {units:,} features of {images:,} photos needs {needed / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB are free. Give fewer photos, or use `train --init`, which streams them."
        )
    learnt, names = np.bincount(training.labels, minlength=classes), training.class_names
    if few := [f"{names[label]} ({learnt[label]})" for label in np.flatnonzero(learnt < FEW_PHOTOS)]:
        log.warning("Too few training photos to learn well from: %s. Add more.", some(few))


def _fit(net: Classifier, pretrained: WeightsFile, origin: str, training: Images, validation: Images) -> Adapted:
    maps, crop_sets = shape_layers(net.model, classes=1)[-1].input, [[0], [1], MIRRORED_CROPS, UNMIRRORED_CROPS]
    centre, mirror_image, *averaged = _features(net, training, crop_sets, maps)
    (held_out,) = _features(net, validation, [[0]], maps)
    labels = np.concatenate([training.labels, validation.labels])
    groups = groups_of(training, validation)
    with progress("Fitting the last layer") as show:
        show(0, None, "")
        task = training.labels, groups[: len(training)]
        fit, unmirrored = (fit_last_layer(features, centre, *task, len(training.classes)) for features in averaged)
    # Mirrors do harm if they make the fit worse, or if they turn a photo into another class.
    flipped = unmirrored._replace(left_out=mirror_image @ unmirrored.weight.T + unmirrored.bias)
    mirrors = not any(is_clearly_better(unmirrored, other, *task) for other in (fit, flipped))
    if not mirrors:
        log.info("Mirror images would confuse these classes, so the net is shown none.")
        fit = unmirrored
    last = {"weight": blurred(fit.weight, maps).astype(np.float32), "bias": fit.bias}
    model, layers = with_mirrors(pretrained.model, mirrors), pretrained.weights | {list(pretrained.weights)[-1]: last}
    file = WeightsFile(model, training.classes, training.class_names, pretrained.mean, layers)
    file = replace(file, sample_ranges=training.preprocessing.ranges)
    file = file.having_learnt(pretrained.digests, pretrained.spectra)
    file = file.having_learnt(training.digests, training.spectra())

    logits = np.concatenate([fit.left_out, held_out @ fit.weight.T + fit.bias])
    is_new = np.r_[unseen(training, [pretrained]), unseen(validation, [file])]
    is_new[len(training) :] &= ~np.isin(groups[len(training) :], groups[: len(training)])  # as in an older set
    if not (is_scored := is_new & ~np.isnan(logits[:, 0])).any():  # NaN if its class would have no photo without it
        raise AlexNetError("No photo is left to measure the error on: the net has learnt from them. Add others.")
    if not is_new.all():
        log.info("The error leaves out %s photos that the net has learnt from, or relatives.", f"{np.sum(~is_new):,}")
    photos = np.concatenate([training.identities(), validation.identities()])
    rows = np.flatnonzero(is_scored)[np.argsort(photos[is_scored], kind="stable")]
    outcomes = Outcomes(labels[rows], argsort_smallest(-logits[rows], 5), len(file.classes), groups[rows], photos[rows])
    errors = outcomes.errors
    adaptation = Adaptation(
        data=training.fingerprint,
        train_images=len(training),
        origin=origin,
        penalty=fit.penalty,
        val_top1_error=errors.top1,
        val_top5_error=outcomes.error(5),
        val_mean_class_error=errors.per_class,
        scored=errors.scored,
        val_outcomes=np.c_[outcomes.labels, outcomes.predictions[:, 0], outcomes.groups].tolist(),
    )
    return Adapted(replace(file, adaptation=adaptation), fit.loss, outcomes, rows >= len(training))


def _features(net: Classifier, split: Images, crop_sets: Sequence[Sequence[int]], maps: Shape) -> Floats:
    """Returns the last layer's input averaged over each set of crops, as (sets, photos, units)."""
    crops = sorted(set().union(*crop_sets))
    features = np.empty((len(crop_sets), len(split), maps.units), np.float32)
    for rows, squares in Batches(split, net.batch_size, "Extracting features"):
        by_crop = net.last_inputs(squares, [net.crops[number] for number in crops])
        if not np.isfinite(by_crop).all():
            raise AlexNetError("The net's features are not finite. Choose other --weights.")
        for averaged, chosen in zip(features, crop_sets, strict=True):
            averaged[rows] = blurred(by_crop[:, np.isin(crops, chosen)].mean(axis=1, dtype=np.float64), maps)
    return features
