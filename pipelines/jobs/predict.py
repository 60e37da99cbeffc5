"""`predict`: classifies loose photos, and writes the table and the figure that were requested."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from alexnet_cupy.figures import BARS, MAX_PHOTOS
from alexnet_cupy.files.outputs import Row, growing_csv
from alexnet_cupy.inference.classifier import Ensemble
from alexnet_cupy.inference.metrics import top_predictions
from alexnet_cupy.pipelines.dataset.images import Batches, Images
from alexnet_cupy.pipelines.jobs.data import as_each_sees
from alexnet_cupy.text import composed, storable


def predict(
    ensemble: Ensemble, images: Images, crops: int, top: int, csv: Path | None, figure: Path | None
) -> Iterator[dict[str, Any]]:
    """Yields each photo's result, as `--json` prints it."""
    keys, names, nets = ensemble.classes, ensemble.class_names, ensemble.members
    ranks, drawn = range(1, min(top, len(keys)) + 1), list[Any]()
    header = ["file", *(f"{what}{rank}" for rank in ranks for what in ("guess", "name", "probability"))]
    with growing_csv(csv, header) if csv else nullcontext() as add_rows:
        for rows, squares in Batches(images, ensemble.batch_size, "Classifying"):
            mean = ensemble.probabilities(as_each_sees(nets, images, rows, squares), crops).mean(axis=0)
            best, results = top_predictions(mean, max(top, BARS)), []
            for row, square, predictions, probabilities in zip(rows, squares, *best, strict=True):
                listed = zip(predictions[:top], probabilities[:top].tolist(), strict=True)
                ranking = [{"class": keys[label], "name": names[label], "probability": p} for label, p in listed]
                results.append({"file": images.paths[row], "predictions": ranking})
                if figure and len(drawn) < MAX_PHOTOS:
                    label = _label_from_path(Path(images.paths[row]), keys)
                    drawn.append((images.preprocessing.picture(square), label, predictions, probabilities))
            if add_rows:
                add_rows(map(_as_row, results))
            yield from results
    if figure and drawn:
        from alexnet_cupy.figures.drawing import save_photos  # matplotlib is slow to import
        from alexnet_cupy.figures.predictions import draw_predictions

        save_photos(draw_predictions(drawn, nets[0].short_names), len(drawn), figure, images.on_error)


def _as_row(result: dict[str, Any]) -> Row:
    guesses = [(guess["class"], guess["name"], round(guess["probability"], 6)) for guess in result["predictions"]]
    return [result["file"], *chain(*guesses)]


def _label_from_path(path: Path, classes: Sequence[str]) -> int | None:
    """Returns the label if the photo is in its class's folder, or else is named like ImageNet's n01440764_18.JPEG."""
    wnid = re.match(r"n\d{8}(?=_)", path.name)
    keys = (storable(path.absolute().parent.name), wnid and wnid[0])
    spelt = [composed(key) for key in classes]
    return next((spelt.index(composed(key)) for key in keys if key and composed(key) in spelt), None)
