"""`show mistakes`: the confusion matrix, and the wrong predictions with the highest loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy.special import log_softmax

from alexnet_cupy.figures.drawing import FAINT, MARGIN, POINTS_PER_PIXEL, SMALL, TOP, Slide, caption
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.inference.estimates import Outcomes
from alexnet_cupy.inference.metrics import argsort_smallest
from alexnet_cupy.pipelines.dataset.images import Scoring
from alexnet_cupy.pipelines.jobs.evaluate import data_classes_first

MAX_MATRIX, PAIRS, PHOTOS = 20, 15, 12
ANOTHER = "(another)"


class Mistake(NamedTuple):
    path: str
    label: str
    prediction: str
    probability: float
    """The probability of the prediction."""
    loss: float
    photo: NDArray[np.uint8] | None


@dataclass(frozen=True)
class Mistakes:
    names: Sequence[str]
    """The data's classes, and then the net's other classes."""
    classes: int
    """The number of classes in the data."""
    outcomes: Outcomes
    worst: Sequence[Mistake]

    @cached_property
    def counts(self) -> Counter[tuple[int, int]]:
        """The number of photos for each (label, prediction)."""
        return Counter(zip(self.outcomes.labels.tolist(), self.outcomes.predictions[:, 0].tolist(), strict=True))

    def matrix(self) -> tuple[NDArray[np.int64], list[str]]:
        """Returns the confusion matrix and its columns' names. Classes that the data lacks share a last column."""
        counts = np.zeros((self.classes, self.classes + 1), np.int64)
        for (label, prediction), count in self.counts.items():
            counts[label, min(prediction, self.classes)] += count
        names = [*self.names[: self.classes], *[ANOTHER] * bool(counts[:, -1].any())]
        return counts[:, : len(names)], names

    def class_errors(self) -> list[tuple[int, float]]:
        """Returns the number of photos and the error rate of each of the data's classes."""
        photos = np.bincount(self.outcomes.labels, minlength=self.classes).tolist()
        return list(zip(photos, self.outcomes.class_errors(1, self.classes).tolist(), strict=True))

    def confused_pairs(self) -> list[tuple[str, str, int]]:
        pairs = sorted((-count, a, b) for (a, b), count in self.counts.items() if a != b)
        return [(self.names[a], self.names[b], -count) for count, a, b in pairs[:PAIRS]]


def find_mistakes(classifier: Classifier, batches: Scoring, top: int = PHOTOS) -> Mistakes:
    """Scores the images, and keeps the `top` mistakes with the highest loss. Their paths are relative to the data."""
    split = batches.images
    order = data_classes_first(classifier.classes, split.classes)
    results = []
    for rows, squares in batches:
        # From the logits, since the worst photos' probabilities may all round to zero.
        logs = log_softmax(classifier.logits(squares), axis=1).take(order, axis=1)
        losses = 0 - logs[np.arange(len(logs)), split.labels[rows]]
        results.append((losses, argsort_smallest(-logs, 5), np.exp(logs.max(axis=1))))
    losses, best_five, probabilities = map(np.concatenate, zip(*results, strict=True))
    rows, labels, predictions = batches.rows, split.labels[batches.rows], best_five[:, 0]

    names = [classifier.short_names[output] for output in order]
    if split.class_names != split.classes:  # the data has names of its own, not only keys such as numbers
        names[: len(split.classes)] = split.short_names
    worst, by_loss = [], np.argsort(-losses, kind="stable")
    for rank, i in enumerate(by_loss[(predictions != labels)[by_loss]][:top]):
        path, photo = split.paths[rows[i]], split.picture(rows[i]) if rank < PHOTOS else None
        worst.append(Mistake(path, names[labels[i]], names[predictions[i]], probabilities[i], losses[i], photo))
    return Mistakes(names, len(split.classes), batches.outcomes(best_five, len(order)), worst)


def draw_mistakes(mistakes: Mistakes, model: str, which: str) -> Slide:
    has_matrix = mistakes.classes <= MAX_MATRIX
    slide = Slide(
        f"{caption(model, 60)} gets {mistakes.outcomes.errors.by_image.percent} of {which} wrong",
        f"Left: {'how often each label got each prediction' if has_matrix else 'the pairs most often confused'}. "
        "Right: the mistakes with the highest loss, with label → prediction. They are often wrongly labelled.",
        1080,
    )
    (_draw_matrix if has_matrix else _draw_pairs)(slide, mistakes)
    for place, mistake in enumerate(mistakes.worst[:PHOTOS]):
        x, y = 900 + place % 4 * 250, TOP + place // 4 * 314
        assert mistake.photo is not None
        slide.picture(mistake.photo, x, y, 200)
        slide.text(x, y + 206, caption(mistake.label, 19), SMALL, weight="bold")
        predicted = f"→ {caption(mistake.prediction, 18)} ({mistake.probability:.0%})"
        slide.text(x, y + 230, predicted, 17, color="firebrick")
        folder, slash, name = mistake.path.rpartition("/")
        slide.text(x, y + 254, f"{caption(folder + slash, 28)}\n{caption(name, 28)}".lstrip(), 14, color=FAINT)
    return slide


def _draw_matrix(slide: Slide, mistakes: Mistakes) -> None:
    counts, names = mistakes.matrix()
    axes, size = slide.chart(MARGIN + 210, TOP, 620, 680), min(24, 1000 / len(names) / len(str(counts.max())))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for label in range(mistakes.classes):
        axes.add_patch(Rectangle((label - 0.5, label - 0.5), 1, 1, fill=False))
    for label, prediction in np.argwhere(counts):
        colour = "white" if shares[label, prediction] > 0.55 else "black"
        style = {"ha": "center", "va": "center", "color": colour, "size": 0.9 * size * POINTS_PER_PIXEL}
        axes.text(prediction, label, str(counts[label, prediction]), style)
    names = [caption(name, 18) for name in names]
    _name_rows(axes, names[: mistakes.classes])
    axes.set_xticks([])
    for prediction, name in enumerate(names):
        place = {"transform": axes.get_xaxis_transform(), "rotation": 50, "rotation_mode": "anchor"}
        axes.text(prediction, -0.01, name, place, ha="right", va="top", size=SMALL * POINTS_PER_PIXEL)
    slide.text(MARGIN + 520, TOP + 880, "A row is a label, and a column a prediction.", 22, ha="center", color=FAINT)


def _draw_pairs(slide: Slide, mistakes: Mistakes) -> None:
    pairs, axes = mistakes.confused_pairs(), slide.chart(MARGIN + 450, TOP, 380, 850)
    axes.bar_label(axes.barh(range(len(pairs)), [count for _, _, count in pairs]), size=14, padding=4)
    _name_rows(axes, [f"{caption(a, 18)} → {caption(b, 18)}" for a, b, _ in pairs])
    axes.set_ylim(PAIRS - 0.5, -0.5)
    axes.set_xlabel("photos with that label → prediction", size=16, color=FAINT)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Uses plain text, since matplotlib rewrites tick labels at each drawing and would undo their escapes."""
    axes.set_yticks([])
    for row, name in enumerate(names):
        place = axes.get_yaxis_transform()
        axes.text(-0.015, row, name, transform=place, ha="right", va="center", size=SMALL * POINTS_PER_PIXEL)
