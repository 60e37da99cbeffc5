"""`predict`: classifies loose photos, and writes the table and the figure that were requested."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import MAX_PHOTOS, caption, save_picture
from alexnet_cupy.files.outputs import Row, growing_csv
from alexnet_cupy.inference.classifier import Ensemble, Floats, Pixels
from alexnet_cupy.inference.metrics import top_predictions
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.jobs.data import OnError, find_photos, read_photos
from alexnet_cupy.text import composed, storable

log = logging.getLogger(__name__)

BARS = 5

_Classified = tuple[Pixels, int | None, NDArray[np.int64], Floats]
"""A photo, its true label if that is known, its top predictions and their probabilities."""


def predict(
    ensemble: Ensemble,
    places: Sequence[Path],
    crops: int,
    top: int,
    csv: Path | None,
    figure: Path | None,
    on_error: OnError,
) -> Iterator[dict[str, Any]]:
    """Yields each photo's result, as `--json` prints it."""
    keys, names, paths = ensemble.classes, ensemble.class_names, find_photos(places, on_error)
    ranks, drawn, done = range(1, min(top, len(keys)) + 1), list[_Classified](), 0
    header = ["file", *(f"{what}{rank}" for rank in ranks for what in ("guess", "name", "probability"))]
    with progress("Classifying") as show, growing_csv(csv, header) if csv else nullcontext() as add_rows:
        for readable, squares in read_photos(paths, ensemble.members, on_error, ensemble.batch_size):
            best, results = top_predictions(ensemble.probabilities(squares, crops), max(top, BARS)), []
            for path, square, predictions, probabilities in zip(readable, squares[0], *best, strict=True):
                listed = zip(predictions[:top], probabilities[:top].tolist(), strict=True)
                ranking = [{"class": keys[label], "name": names[label], "probability": p} for label, p in listed]
                results.append({"file": str(path), "predictions": ranking})
                if figure and len(drawn) < MAX_PHOTOS:
                    drawn.append((square, _label_from_path(path, keys), predictions, probabilities))
            if add_rows:
                add_rows(map(_as_row, results))
            yield from results
            done += len(results)
            show(done, len(paths), "")
    if figure and drawn:
        save_figure(_draw_predictions(drawn, ensemble.members[0].short_names), len(drawn), figure, on_error)


def save_figure(figure: Figure, photos: int, path: Path, on_error: OnError) -> None:
    """A failure is reported but not raised, so that the results are still printed."""
    try:
        save_picture(figure, path)
        log.info("%s: the first %d photo(s).", path, photos)
    except AlexNetError as error:
        on_error(error)


def _as_row(result: dict[str, Any]) -> Row:
    cells = [result["file"]]
    for prediction in result["predictions"]:
        cells += [prediction["class"], prediction["name"], round(prediction["probability"], 6)]
    return cells


def _draw_predictions(photos: Sequence[_Classified], class_names: Sequence[str]) -> Figure:
    """Draws the left of Figure 4. A known true label is written under its photo, and has a red bar."""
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


def _label_from_path(path: Path, classes: Sequence[str]) -> int | None:
    """Returns the label if the photo is in its class's folder, or else is named like ImageNet's n01440764_18.JPEG."""
    wnid = re.match(r"n\d{8}(?=_)", path.name)
    keys = (storable(path.absolute().parent.name), wnid and wnid[0])
    spelt = [composed(key) for key in classes]
    return next((spelt.index(composed(key)) for key in keys if key and composed(key) in spelt), None)
