"""`eval`: scores a network or an ensemble on a split of a prepared set, or on photos."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import write_csv
from alexnet_cupy.inference.classifier import Ensemble
from alexnet_cupy.inference.metrics import Scorecard, top_predictions
from alexnet_cupy.pipelines.dataset.photos import Photos
from alexnet_cupy.pipelines.dataset.split import require_fit
from alexnet_cupy.pipelines.jobs.data import Batches, Images
from alexnet_cupy.text import class_order, composed, describe_difference, some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    split: Images
    rows: list[int]
    """Those that were scored."""
    classes: list[str]
    """Those of the split, and then the net's others."""
    scorecard: Scorecard
    probabilities: NDArray[np.float32]
    """Of the scorecard's predictions."""

    def describe_classes(self) -> str:
        errors, names = self.scorecard.class_errors(1, len(self.split.classes)), self.split.class_names
        mean, worst = f"mean error per class {self.scorecard.mean_class_error:.2%}", int(np.nanargmax(errors))
        if errors[worst] == 1:
            return f"{mean}; always wrong: {some([names[label] for label in np.flatnonzero(errors == 1)])}"
        return f"{mean}; the worst is '{names[worst]}', with {errors[worst]:.0%}" if errors[worst] else mean

    def write_class_errors(self, path: Path) -> None:
        split, count = self.split, len(self.split.classes)
        images = np.bincount(self.scorecard.labels, minlength=count).tolist()
        top1, top5 = (self.scorecard.class_errors(top, count).round(6).tolist() for top in (1, 5))
        rows = zip(split.classes, split.class_names, images, top1, top5, strict=True)
        header = ["class", "name", "images", "top1_error", "top5_error"]
        write_csv(path, header, (row if row[2] else (*row[:3], "", "") for row in rows))

    def write_predictions(self, path: Path) -> None:
        split, classes, predictions = self.split, self.classes, self.scorecard.predictions
        files = [str(split.folder / own) for own in split.paths] if isinstance(split, Photos) else split.names
        needs_paths = len(set(files)) < len(files) and split.paths != files
        header = [f"{what}{rank + 1}" for rank in range(predictions.shape[1]) for what in ("guess", "probability")]

        def row(number: int, image: int) -> list[str | float]:
            cells: list[str | float] = [files[image], classes[split.labels[image]]]
            for guess, probability in zip(predictions[number], self.probabilities[number].tolist(), strict=True):
                cells += [classes[guess], round(probability, 6)]
            return [*cells, split.paths[image]] if needs_paths else cells

        write_csv(path, ["file", "label", *header, *["path"] * needs_paths], starmap(row, enumerate(self.rows)))


def score_split(ensemble: Ensemble, batches: Batches, crops: int) -> Evaluation:
    split = batches.images
    order = own_classes_first(ensemble.classes, split.classes)
    for member in ensemble.members:
        require_fit(member.model, split)

    results, columns = [], np.array(order)
    for _, squares in batches:
        probabilities = ensemble.probabilities([squares] * len(ensemble.members), crops)
        results.append(top_predictions(probabilities.take(columns, axis=1), 5))
    predictions, probabilities = map(np.concatenate, zip(*results, strict=True))
    classes = [*split.classes, *(ensemble.classes[place] for place in order[len(split.classes) :])]
    return Evaluation(split, batches.rows, classes, Scorecard(split.labels[batches.rows], predictions), probabilities)


def own_classes_first(of_net: Sequence[str], of_data: Sequence[str]) -> list[int]:
    """The data may have only some of the net's classes. A guess of any other is then simply wrong."""
    if (order := class_order(of_net, of_data)) is not None:
        return order
    places = {composed(key): place for place, key in enumerate(of_net)}
    if missing := [key for key in of_data if composed(key) not in places]:
        raise AlexNetError(
            f"The weights and --data have different classes ({describe_difference(of_net, of_data)}), and the weights "
            f"lack {some(missing)}. Give the --data that they were trained on, or fit them to it with `adapt`."
        )
    order = [places[composed(key)] for key in of_data]
    if others := sorted(set(range(len(of_net))) - set(order)):
        log.info("The data has %s of the net's %s classes.", f"{len(order):,}", f"{len(of_net):,}")
    return order + others
