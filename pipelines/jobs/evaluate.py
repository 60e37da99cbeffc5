"""`eval`: scores a network or an ensemble on a split of a prepared set, or on photos in class folders."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from alexnet_cupy.batch import has_top5
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import Row, write_csv
from alexnet_cupy.inference.classifier import Ensemble, Floats
from alexnet_cupy.inference.estimates import Errors, Outcomes, recorded_errors
from alexnet_cupy.inference.metrics import ErrorRates, argsort_smallest, top_predictions
from alexnet_cupy.pipelines.dataset.images import WHOLE, Scoring
from alexnet_cupy.pipelines.dataset.photos import Photos
from alexnet_cupy.pipelines.jobs.data import as_each_sees
from alexnet_cupy.published import IMAGENET_CLASSES, describe_papers_errors, is_ilsvrc_2012
from alexnet_cupy.text import class_order, composed, describe_difference, some

WNID = re.compile(r"n\d{8}(?![^\W_])")
"""A WordNet id, alone or before a name: n01443537, or n01443537-goldfish."""


@dataclass(frozen=True)
class Evaluation:
    ensemble: Ensemble
    batches: Scoring
    crops: int
    classes: list[str]
    """The data's classes, and then the net's other classes."""
    outcomes: Outcomes
    member_errors: list[ErrorRates]
    probabilities: Floats
    """The probabilities of the top five predictions."""
    error_among_present: float | None
    """The top-1 error if the net may choose only the data's classes, as on ImageNet-R and -A. None if that is all."""

    @cached_property
    def stated(self) -> Errors:
        net, *others = self.ensemble.members
        return self.outcomes.errors.or_as_recorded(None if others else recorded_errors(net.header, net.weights))

    def summary(self) -> dict[str, Any]:
        weights = [member.weights for member in self.ensemble.members]
        counts = {"images": len(self.batches.rows), "seen": self.batches.seen}
        errors: dict[str, Any] = {"top1_error": self.outcomes.error(1), "top5_error": self.outcomes.error(5)}
        errors["top1_interval"] = list(self.stated.by_image.interval)
        if self.stated.per_class is not None:
            errors["mean_class_error"] = self.stated.per_class
        if self.error_among_present is not None:
            errors["top1_error_among_present"] = self.error_among_present
        members = [
            {"weights": str(path), "top1_error": member.error(1), "top5_error": member.error(5)}
            for path, member in zip(weights, self.member_errors, strict=True)
        ]
        how = {"split": self.batches.images.name, "crops": self.crops, "weights": list(map(str, weights))}
        return {**counts, **errors, **how, "members": members}

    def describe(self) -> Iterator[str]:
        members, data = self.ensemble.members, self.batches.images.folder
        nets = f"the ensemble of {len(members)} nets" if len(members) > 1 else members[0].weights
        views = " or ".join(dict.fromkeys(member.preprocessing.view for member in members))
        crops = views if self.crops == 1 else "ten crops"
        if self.crops > 1 and not any(member.model.training.mirrors for member in members):
            crops = "five crops, since mirrors would mislead it"
        top1, top5, by_class = self.stated.by_image, self.stated.by_top5, self.stated.by_class
        stated = f"top-1 error {top1.percent} (95% interval {top1.span})"
        stated += f", top-5 error {top5.brief}" if top5 else ""
        yield f"{stated}: {nets}, {crops}, {self.batches.describe('images')} of {data}"
        if (error := self.error_among_present) is not None:
            present, estimate = len(self.batches.images.classes), self.stated.estimate(error)
            yield f"top-1 error {estimate.brief} if it may choose only among the data's {present:,} classes"
        if len(members) > 1:
            for net, errors in zip(members, self.member_errors, strict=True):
                yield f"{self._in_words(errors)}: {net.weights}"
            yield f"{self._in_words(*self.member_errors)}: the members' mean and standard deviation"
        elif (made := members[0].header.adaptation) and made.scored and made.scored.images > len(self.batches.rows):
            own = Errors.of(made, len(self.classes), made.scored).by_image
            if top1.interval[0] <= own.error <= top1.interval[1]:  # or else these photos know better
                yield f"That agrees with `adapt`, which measured {own} by cross-validation."
        if self.batches.seen:
            yield self.batches.describe_seen()
        if by_class:
            yield f"mean error per class {by_class.brief}{self._describe_worst_class()}"
        is_validation = self.batches.images.name in ("val", WHOLE) and is_ilsvrc_2012(self.batches.images.classes)
        if is_validation and members[0].preprocessing.fit != "whole":
            yield from describe_papers_errors(self.crops, len(members), len(self.batches.rows))

    def _in_words(self, *nets: ErrorRates) -> str:
        phrases = []
        for top in (1, 5) if has_top5(len(self.classes)) else (1,):
            errors = [net.error(top) for net in nets]
            mean = self.stated.estimate(fmean(errors))
            in_words = f"{mean.percent} ± {stdev(errors):.{mean.decimals}%}" if errors[1:] else mean.brief
            phrases.append(f"top-{top} error {in_words}")
        return ", ".join(phrases)

    def _describe_worst_class(self) -> str:
        names = self.batches.images.class_names
        errors = self.outcomes.class_errors(1, len(names))
        if errors[worst := int(np.nanargmax(errors))] == 1:
            return f"; always wrong: {some([names[label] for label in np.flatnonzero(errors == 1)])}"
        estimate = self.outcomes.among(self.outcomes.labels == worst).errors.by_image
        return f"; the worst is '{names[worst]}', with {estimate}" if errors[worst] else ""

    def write_class_errors(self, path: Path) -> None:
        split, count = self.batches.images, len(self.batches.images.classes)
        images = np.bincount(self.outcomes.labels, minlength=count).tolist()
        top1, top5 = (self.outcomes.class_errors(top, count).round(6).tolist() for top in (1, 5))
        rows = zip(split.classes, split.class_names, images, top1, top5, strict=True)
        header = ["class", "name", "images", "top1_error", "top5_error"]
        write_csv(path, header, (row if row[2] else (*row[:3], "", "") for row in rows))

    def write_predictions(self, path: Path) -> None:
        split, classes, predictions = self.batches.images, self.classes, self.outcomes.predictions
        files = [str(split.folder / file) for file in split.paths] if isinstance(split, Photos) else split.names
        needs_paths = len(set(files)) < len(files) and split.paths != files
        header = [f"{what}{rank + 1}" for rank in range(predictions.shape[1]) for what in ("guess", "probability")]

        def row(number: int, image: int) -> Row:
            cells: list[str | float] = [files[image], classes[split.labels[image]]]
            for label, probability in zip(predictions[number], self.probabilities[number].tolist(), strict=True):
                cells += [classes[label], round(probability, 6)]
            return [*cells, split.paths[image]] if needs_paths else cells

        write_csv(path, ["file", "label", *header, *["path"] * needs_paths], starmap(row, enumerate(self.batches.rows)))


def score_split(ensemble: Ensemble, batches: Scoring, crops: int) -> Evaluation:
    split = batches.images
    order = data_classes_first(ensemble.classes, split.classes)
    results, columns, present = [], np.array(order), len(split.classes)
    for rows, squares in batches:
        views = as_each_sees(ensemble.members, split, rows, squares)
        by_member = ensemble.probabilities(views, crops).take(columns, axis=2)
        mean, each = by_member.mean(axis=0), [argsort_smallest(-own, 5) for own in by_member]
        results.append((*top_predictions(mean, 5), mean[:, :present].argmax(axis=1), *each))
    predictions, probabilities, among_present, *members = map(np.concatenate, zip(*results, strict=True))
    classes = [*split.classes, *(ensemble.classes[output] for output in order[present:])]
    labels = split.labels[batches.rows]
    error = float(np.mean(among_present != labels)) if 1 < present < len(classes) else None
    outcomes, member_errors = batches.outcomes(predictions, len(classes)), [ErrorRates(labels, own) for own in members]
    return Evaluation(ensemble, batches, crops, classes, outcomes, member_errors, probabilities, error)


def data_classes_first(of_net: Sequence[str], of_data: Sequence[str]) -> list[int]:
    """Orders the net's outputs by the data's classes. Any further outputs come last, and predicting one is an error."""
    if (order := class_order(of_net, of_data)) is not None:
        return order
    outputs = _outputs_by_name(of_net, of_data)
    found = [outputs.get(composed(key), outputs.get(_wnid(key))) for key in of_data]
    if missing := [key for key, output in zip(of_data, found, strict=True) if output is None]:
        numbered = all(key.isdecimal() for key in missing) and _is_imagenet(of_net)
        raise AlexNetError(
            f"The weights and --data have different classes ({describe_difference(of_net, of_data)}), and the weights "
            f"lack {some(missing)}. Give the --data that they were trained on, or fit them to it with `adapt`."
            + " Numbers stand for ImageNet's classes only if they are all of 0 to 999; else use wnids."
            * numbered
        )
    order = [output for output in found if output is not None]
    if len(set(order)) < len(order):
        twins = [key for key, output in zip(of_data, order, strict=True) if order.count(output) > 1]
        raise AlexNetError(f"Several classes of --data are the same class of the net: {some(twins)}. Merge them.")
    if others := sorted(set(range(len(of_net))) - set(order)):
        log.info("The data has %s of the net's %s classes.", f"{len(order):,}", f"{len(of_net):,}")
    return order + others


def _outputs_by_name(of_net: Sequence[str], of_data: Sequence[str]) -> dict[str, int]:
    """Returns the output that each name in the data could stand for."""
    numbers = sorted((key for key in of_data if key.isdecimal()), key=int)
    if _is_imagenet(of_net) and list(map(int, numbers)) == list(range(IMAGENET_CLASSES)):  # as in ImageNetV2
        log.info("The data's classes 0 to 999 are taken to be ImageNet's, in the order of their wnids.")
        return dict(zip(numbers, np.argsort(of_net).tolist(), strict=True))
    by_wnid = {_wnid(key): output for output, key in enumerate(of_net)}
    return (by_wnid if len(by_wnid) == len(of_net) else {}) | {composed(key): n for n, key in enumerate(of_net)}


def _wnid(key: str) -> str:
    return found[0] if (found := WNID.match(key)) else key


def _is_imagenet(classes: Sequence[str]) -> bool:
    return len(classes) == IMAGENET_CLASSES and all(map(WNID.match, classes))
