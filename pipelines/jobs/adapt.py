"""`adapt`: a trained net with a new last layer, fitted to some photos while the rest stays as it is."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
from scipy.special import softmax

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.state import Adaptation
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import locked_folder
from alexnet_cupy.files.text import composed, printable, some
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.inference.scoring import Scorecard, best_guesses
from alexnet_cupy.interchange.published import locate
from alexnet_cupy.models.shapes import hidden_units, shape_layers
from alexnet_cupy.pipelines.feeds.pillow_feed import in_order
from alexnet_cupy.pipelines.jobs.evaluate import Evaluation
from alexnet_cupy.pipelines.prepared.split import Split, open_split, require_classes, require_fit
from alexnet_cupy.pipelines.preparing.cache import as_prepared
from alexnet_cupy.progress import Progress, ShowProgress
from alexnet_cupy.training.linear_fit import LinearFit, blurred, bytes_to_fit, fit_last_layer

log = logging.getLogger(__name__)

VIEWS = (0, 1, 2, 9)
"""Of the paper's ten crops: the centre, its mirror image, and two opposite corners. More gain nothing."""
FEW_PHOTOS = 10


@dataclass(frozen=True)
class Displays:
    fetching: Progress
    preparing: Progress
    looking: Progress


def adapt(
    weights: Path, data: Path, run: Path, devices: Sequence[Device], batch_size: int | None, displays: Displays
) -> Evaluation:
    """Writes `best.h5` in `run`, and returns how it does on the validation images."""
    if not data.exists():  # before any download
        raise AlexNetError(f"There is no folder '{data}'. Give --data your photos, in one folder for each class.")
    taken, unusable = f"Another command is using {run}. Wait for it", f"Cannot use {run} as the run folder"
    with locked_folder(run, "--run", if_taken=taken, if_unusable=unusable) as lock:
        earlier_classes = _earlier_classes(run)
        donor = read_weights(locate(weights, displays.fetching))
        with as_prepared(data, donor.model.input.size, displays.preparing) as folder:
            training, validation = open_split(folder, "train"), open_split(folder, "val")
            _require_a_task(donor, training)
            if lost := earlier_classes - set(map(composed, training.classes)):
                raise AlexNetError(
                    f"{run / 'best.h5'} knows classes that these photos lack: {some(sorted(lost))}. "
                    "Delete it, or choose another --run."
                )
            _warn_of_scarce_classes(training, validation)
            with displays.looking() as show:
                fit, evaluation = _fit(Classifier(donor, devices, batch_size), training, validation, show)

        adaptation = Adaptation(
            data=training.fingerprint,
            train_images=len(training),
            origin=printable(str(weights)),
            penalty=fit.penalty,
            val_top1_error=evaluation.scorecard.error(1),
        )
        layers = donor.weights | {list(donor.weights)[-1]: {"weight": fit.weight, "bias": fit.bias}}
        adapted = WeightsFile(donor.model, training.classes, training.class_names, donor.mean, layers)
        adapted = replace(adapted, adaptation=adaptation, sample_ranges=training.sample_ranges)
        write_weights(lock.locate() / "best.h5", adapted, lock)
    return evaluation


def _earlier_classes(run: Path) -> set[str]:
    """Only what `adapt` wrote may be replaced, as after adding photos."""
    best = read_weights(run / "best.h5", with_weights=False) if (run / "best.h5").exists() else None
    if (best and not best.adaptation) or any((run / name).exists() for name in ("last.h5", "previous.h5")):
        raise AlexNetError(f"{run} holds trained weights, which `adapt` will not replace. Choose another --run.")
    return set(map(composed, best.classes)) if best else set()


def _require_a_task(donor: WeightsFile, training: Split) -> None:
    require_classes(training)
    require_fit(donor.model, training)
    images, units, classes = len(training), hidden_units(donor.model), len(training.classes)
    shape_layers(donor.model, classes)  # which limits its size
    if (needed := bytes_to_fit(images, units, classes)) > (free := psutil.virtual_memory().available):
        raise AlexNetError(
            f"Fitting {classes:,} classes to {units:,} features of {images:,} photos needs {needed / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB are free. Give fewer photos, or use `train --init`, which streams them."
        )


def _warn_of_scarce_classes(training: Split, validation: Split) -> None:
    names = training.class_names
    learnt, scored = (np.bincount(split.labels, minlength=len(names)) for split in (training, validation))
    if few := [f"{names[label]} ({learnt[label]})" for label in np.flatnonzero(learnt < FEW_PHOTOS)]:
        log.warning("Too few training photos to learn well from: %s. Add more.", some(few))
    if unscored := [names[label] for label in np.flatnonzero(scored == 0)]:
        log.warning("No validation photo is of %s, so the error says nothing of that.", some(unscored))


def _fit(
    classifier: Classifier, training: Split, validation: Split, show: ShowProgress
) -> tuple[LinearFit, Evaluation]:
    crops, total = classifier.crop_places(10), len(training) * len(VIEWS) + len(validation)
    views, centre = [crops[view] for view in VIEWS], classifier.crop_places(1)

    maps = shape_layers(classifier.model, classes=1)[-1].input
    features, done = np.empty((len(training), maps.units)), 0
    for squares in in_order(training, classifier.batch_size):
        own = classifier.last_inputs(squares, views).mean(axis=1, dtype=np.float64)
        if not np.isfinite(own).all():
            raise AlexNetError("The net's features are not finite. Choose other --weights.")
        features[done : (done := done + len(own))] = blurred(own, maps)
        show(done * len(VIEWS), total, "crops")
    show(done := done * len(VIEWS), total, "fitting")
    fit = fit_last_layer(features, training.labels, len(training.classes))
    fit = fit._replace(weight=blurred(fit.weight, maps).astype(np.float32))

    batches = []
    for squares in in_order(validation, classifier.batch_size):
        logits = classifier.last_inputs(squares, centre)[:, 0] @ fit.weight.T + fit.bias
        batches.append(best_guesses(softmax(logits, axis=1), 5))
        show(done := done + len(squares), total, "crops")
    guesses, probabilities = map(np.concatenate, zip(*batches, strict=True))
    return fit, Evaluation(validation, training.classes, Scorecard(validation.labels, guesses), probabilities)
