"""Photos above their five likeliest classes, as on the left of Figure 4."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from alexnet_cupy.figures import BARS
from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.models.geometry import ceil_div

Classified = tuple[NDArray[np.uint8], int | None, NDArray[np.int64], NDArray[np.float32]]
"""A photo, its true label if that is known, its top predictions and their probabilities."""


def draw_predictions(photos: Sequence[Classified], class_names: Sequence[str]) -> Figure:
    """A known true label is written under its photo, and has a red bar."""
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
