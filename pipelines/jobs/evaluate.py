"""`eval`: scores a network or an ensemble on a split of a prepared set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import write_csv
from alexnet_cupy.inference.classifier import Ensemble
from alexnet_cupy.inference.scoring import Scorecard, best_guesses
from alexnet_cupy.models.class_lists import class_order, describe_difference
from alexnet_cupy.pipelines.feeds.pillow_feed import in_order
from alexnet_cupy.pipelines.prepared.split import Split, require_fit
from alexnet_cupy.progress import ShowProgress


@dataclass(frozen=True)
class Evaluation:
    split: Split
    scorecard: Scorecard
    probabilities: NDArray[np.float32]
    """Of the scorecard's guesses."""

    def write_class_errors(self, path: Path) -> None:
        split, count = self.split, len(self.split.classes)
        images = np.bincount(split.labels, minlength=count).tolist()
        top1, top5 = (self.scorecard.class_errors(top, count).round(6).tolist() for top in (1, 5))
        rows = zip(split.classes, split.class_names, images, top1, top5, strict=True)
        header = ["class", "name", "images", "top1_error", "top5_error"]
        write_csv(path, header, (row if row[2] else (*row[:3], "", "") for row in rows))

    def write_predictions(self, path: Path) -> None:
        classes, guesses = self.split.classes, self.scorecard.guesses
        header = [f"{what}{rank + 1}" for rank in range(guesses.shape[1]) for what in ("guess", "probability")]

        def row(image: int) -> list[str | float]:
            cells: list[str | float] = [self.split.names[image], classes[self.split.labels[image]]]
            for guess, probability in zip(guesses[image], self.probabilities[image].tolist(), strict=True):
                cells += [classes[guess], round(probability, 6)]
            return cells

        write_csv(path, ["file", "label", *header], map(row, range(len(guesses))))


def score_split(ensemble: Ensemble, split: Split, crops: int, show_progress: ShowProgress) -> Evaluation:
    if (order := class_order(ensemble.classes, split.classes)) is None:
        difference = describe_difference(ensemble.classes, split.classes)
        raise AlexNetError(
            f"The weights and {split.folder} have different classes ({difference}). "
            "Give the --data that they were trained on, or fine-tune them with `train --init`."
        )
    for member in ensemble.members:
        require_fit(member.model, split)

    batches, done, columns = [], 0, np.array(order)
    for squares in in_order(split, ensemble.batch_size):
        probabilities = ensemble.probabilities([squares] * len(ensemble.members), crops)
        batches.append(best_guesses(probabilities.take(columns, axis=1), 5))
        show_progress(done := done + len(squares), len(split), "")
    guesses, probabilities = map(np.concatenate, zip(*batches, strict=True))
    return Evaluation(split, Scorecard(split.labels, guesses), probabilities)
