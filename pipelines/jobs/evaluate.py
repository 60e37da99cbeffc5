"""`eval`: scores a network or an ensemble on a split of a prepared set, or on photos."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import composed, some, write_csv
from alexnet_cupy.inference.classifier import Ensemble
from alexnet_cupy.inference.scoring import Scorecard, best_guesses
from alexnet_cupy.models.class_lists import class_order, describe_difference
from alexnet_cupy.pipelines.feeds.pillow_feed import in_order
from alexnet_cupy.pipelines.prepared.split import Split, open_split, require_fit, split_names
from alexnet_cupy.pipelines.preparing.cache import as_prepared, is_photos, was_trained_on
from alexnet_cupy.progress import Progress, ShowProgress

log = logging.getLogger(__name__)

WHOLE = "all"
"""What the split is called when photos that have none are all scored."""


@dataclass(frozen=True)
class Evaluation:
    split: Split
    classes: list[str]
    """Those of the split, and then the net's others."""
    scorecard: Scorecard
    probabilities: NDArray[np.float32]
    """Of the scorecard's guesses."""

    def describe_classes(self) -> str:
        errors, names = self.scorecard.class_errors(1, len(self.split.classes)), self.split.class_names
        mean, worst = f"mean error per class {self.scorecard.mean_class_error:.2%}", int(np.nanargmax(errors))
        if errors[worst] == 1:
            return f"{mean}; always wrong: {some([names[label] for label in np.flatnonzero(errors == 1)])}"
        return f"{mean}; the worst is '{names[worst]}', with {errors[worst]:.0%}" if errors[worst] else mean

    def write_class_errors(self, path: Path) -> None:
        split, count = self.split, len(self.split.classes)
        images = np.bincount(split.labels, minlength=count).tolist()
        top1, top5 = (self.scorecard.class_errors(top, count).round(6).tolist() for top in (1, 5))
        rows = zip(split.classes, split.class_names, images, top1, top5, strict=True)
        header = ["class", "name", "images", "top1_error", "top5_error"]
        write_csv(path, header, (row if row[2] else (*row[:3], "", "") for row in rows))

    def write_predictions(self, path: Path, photos: Path | None) -> None:
        """`photos` is the folder that the images lie in, if that is known."""
        classes, guesses = self.classes, self.scorecard.guesses
        files = [str(photos / own) for own in self.split.paths] if photos else self.split.names
        needs_paths = len(set(files)) < len(files) and self.split.paths != files
        header = [f"{what}{rank + 1}" for rank in range(guesses.shape[1]) for what in ("guess", "probability")]

        def row(image: int) -> list[str | float]:
            cells: list[str | float] = [files[image], classes[self.split.labels[image]]]
            for guess, probability in zip(guesses[image], self.probabilities[image].tolist(), strict=True):
                cells += [classes[guess], round(probability, 6)]
            return [*cells, self.split.paths[image]] if needs_paths else cells

        write_csv(path, ["file", "label", *header, *["path"] * needs_paths], map(row, range(len(guesses))))


@contextmanager
def open_images(data: Path, split: str | None, ensemble: Ensemble, preparing: Progress) -> Iterator[tuple[Split, str]]:
    """Also the split's name. Unless one is asked for, it is "val". Of photos that have none it is "test", or all."""
    size, ranges = ensemble.members[0].model.input.size, ensemble.members[0].sample_ranges
    if any(member.sample_ranges != ranges for member in ensemble.members):
        raise AlexNetError("These nets scale images of more than 8 bits differently. Score each by itself.")
    with as_prepared(data, size, preparing, only_to_score=split is None, ranges=ranges) as folder:
        names = split_names(folder)
        if split not in (None, *names):
            raise AlexNetError(f"{data} has no split '{split}'. Choose from: {', '.join(names)}.")
        if split == "val" and is_photos(data):
            fingerprint = open_split(folder, split).fingerprint
            if any(member.trained_on not in (None, fingerprint) for member in ensemble.members):
                log.warning(
                    "The net learnt from other photos than %s now holds. If that has only been edited, "
                    "some of its training photos may be among those scored.",
                    data,
                )
        if name := split or next((own for own in ("val", "test") if own in names), None):
            yield open_split(folder, name), name
            return
        if any(member.trained_on and was_trained_on(data, size, member.trained_on) for member in ensemble.members):
            log.warning("The net was trained on most of these photos. --split val scores those that it held out.")
        yield open_split(folder, "train"), WHOLE


def score_split(ensemble: Ensemble, split: Split, crops: int, show_progress: ShowProgress) -> Evaluation:
    order = own_classes_first(ensemble.classes, split.classes)
    for member in ensemble.members:
        require_fit(member.model, split)

    batches, done, columns = [], 0, np.array(order)
    for squares in in_order(split, ensemble.batch_size):
        probabilities = ensemble.probabilities([squares] * len(ensemble.members), crops)
        batches.append(best_guesses(probabilities.take(columns, axis=1), 5))
        show_progress(done := done + len(squares), len(split), "")
    guesses, probabilities = map(np.concatenate, zip(*batches, strict=True))
    classes = [*split.classes, *(ensemble.classes[place] for place in order[len(split.classes) :])]
    return Evaluation(split, classes, Scorecard(split.labels, guesses), probabilities)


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
