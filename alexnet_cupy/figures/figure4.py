"""Figure 4: on its left, photos above their likeliest labels; on its right, photos beside their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.models.geometry import ceil_div

MAX_PHOTOS = 32
MAX_NEIGHBOURS = 12
BARS = 5

Titled = tuple[NDArray[np.uint8], str]


@dataclass(frozen=True)
class Verdict:
    square: NDArray[np.uint8]
    label: int | None
    predictions: NDArray[np.int64]
    probabilities: NDArray[np.float32]


def draw_verdicts(verdicts: Sequence[Verdict], class_names: Sequence[str]) -> Figure:
    """The true label, where it is known, stands under the photo, and its bar is red."""
    across = min(len(verdicts), 4 if len(verdicts) <= 8 else 8)
    down = ceil_div(len(verdicts), across)
    figure = Figure(figsize=(2 * across, 3.3 * down), dpi=100)
    for number, verdict in enumerate(verdicts):
        row, place = divmod(number, across)
        left, bottom, width = (place + 0.03) / across, 1 - (row + 1) / down, 0.94 / across
        photo = figure.add_axes((left, bottom + 0.41 / down, width, 0.57 / down), xticks=[], yticks=[])
        photo.imshow(verdict.square)
        if verdict.label is not None:
            photo.set_xlabel(caption(class_names[verdict.label], 20), labelpad=3, weight="bold")

        bars = figure.add_axes((left, bottom + 0.02 / down, width, 0.32 / down), xticks=[], yticks=[])
        bars.set(xlim=(0, 1), ylim=(BARS - 0.5, -0.5))
        for rank, (guess, probability) in enumerate(
            zip(verdict.predictions[:BARS], verdict.probabilities, strict=False)
        ):
            bars.barh(rank, probability, 0.9, color="lightcoral" if guess == verdict.label else "lightsteelblue")
            bars.text(0.98, rank, caption(class_names[guess], 24), ha="right", va="center", size=9)
    return figure


def draw_neighbours(rows: Sequence[Sequence[Titled]]) -> Figure:
    """Each row is a query and then its neighbours."""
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
