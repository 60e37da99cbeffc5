"""Figure 4: on its left, photos above their likeliest labels; on its right, photos beside their neighbours."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.models.geometry import ceil_div

MAX_PHOTOS, MAX_NEIGHBOURS, BARS = 32, 12, 5

Titled = tuple[NDArray[np.uint8], str]


class ClassifiedPhoto(NamedTuple):
    square: NDArray[np.uint8]
    label: int | None
    predictions: NDArray[np.int64]
    probabilities: NDArray[np.float32]


def draw_predictions(photos: Sequence[ClassifiedPhoto], class_names: Sequence[str]) -> Figure:
    """Draws each photo above its bars. The true label, if it is known, is written under the photo and has a red bar."""
    across = min(len(photos), 4 if len(photos) <= 8 else 8)
    down = ceil_div(len(photos), across)
    figure = Figure(figsize=(2 * across, 3.3 * down), dpi=100)
    for number, (square, label, predictions, probabilities) in enumerate(photos):
        row, place = divmod(number, across)
        left, bottom, width = (place + 0.03) / across, 1 - (row + 1) / down, 0.94 / across
        photo = figure.add_axes((left, bottom + 0.41 / down, width, 0.57 / down), xticks=[], yticks=[])
        photo.imshow(square)
        if label is not None:
            photo.set_xlabel(caption(class_names[label], 20), labelpad=3, weight="bold")

        bars = figure.add_axes((left, bottom + 0.02 / down, width, 0.32 / down), xticks=[], yticks=[])
        bars.set(xlim=(0, 1), ylim=(BARS - 0.5, -0.5))
        for rank, prediction in enumerate(predictions[:BARS]):
            bars.barh(rank, probabilities[rank], 0.9, color="lightcoral" if prediction == label else "lightsteelblue")
            bars.text(0.98, rank, caption(class_names[prediction], 24), ha="right", va="center", size=9)
    return figure


def draw_neighbours(rows: Sequence[Sequence[Titled]]) -> Figure:
    """Draws a row for each query: the query first, and then its neighbours."""
    across, down = len(rows[0]), len(rows)
    figure = Figure(figsize=(1.4 * across + 0.2, 1.6 * down), dpi=100)
    width = 1.4 / figure.get_figwidth()
    for row, images in enumerate(rows):
        for place, (square, title) in enumerate(images):
            left = 1 - (across - place) * width if place else 0  # the spare width sets the query apart
            axes = figure.add_axes((left + 0.02 * width, 1 - (row + 0.98) / down, 0.96 * width, 0.84 / down))
            axes.imshow(square)
            axes.set_title(caption(title, 20), size=8, pad=3)
            axes.set_axis_off()
    return figure
