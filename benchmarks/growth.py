"""Two costs that grow with the run or the data, and must stay small: saving on short epochs, and ranking many classes.

python -m benchmarks.growth saving 1000 10000          epochs of 40 drawn pictures
python -m benchmarks.growth eval 22000 220000          images, in 22,000 classes
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import alexnet_cupy
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.inference.classifier import Classifier, Ensemble
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.images import Scoring
from alexnet_cupy.pipelines.dataset.prepare import prepare
from alexnet_cupy.pipelines.jobs import evaluate
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.training.checkpointer import Checkpointer
from benchmarks.inference_rate import untrained

MODEL = str(Path(__file__).parents[1] / "tests" / "tiny.toml")
CLASSES = 22_000
SPENT: Counter[str] = Counter()
train = partial(alexnet_cupy.train, model=MODEL, cpu=True)


def time_calls(owner: object, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*arguments, **options)
        finally:
            SPENT[name] += time.perf_counter() - start

    setattr(owner, name, timed)


def report(what: str, work: Callable[..., object], *arguments: object) -> None:
    SPENT.clear()
    start = time.perf_counter()
    work(*arguments)
    total = time.perf_counter() - start
    print(f"{what}: {SPENT.total():.1f} s of {total:.1f} s, {SPENT.total() / total:.1%}", flush=True)


def saving(counts: list[int], scratch: Path) -> None:
    """The writer's thread counts in full, though training goes on beside it."""
    for name in ("save", "keep_best", "keep_filters", "_write", "finish"):
        time_calls(Checkpointer, name)
    data = synthetic_set(scratch, size=28, train=5, val=2)
    for epochs in counts:
        report(f"saving and drawing, {epochs:,} epochs", partial(train, data, run=scratch / str(epochs), epochs=epochs))


def ranking(counts: list[int], scratch: Path) -> None:
    time_calls(evaluate, "top_predictions")
    for images in counts:
        photos, data, weights = (scratch / f"{name}{images}" for name in ("photos", "data", "weights"))
        for number in range(CLASSES):
            (folder := photos / str(number)).mkdir(parents=True)
            Image.new("RGB", (8, 8), number * 701).save(folder / "val.jpg")
            for copy in range(images // CLASSES):
                (folder / f"{copy}.jpg").hardlink_to(folder / "val.jpg")
        prepare(photos, data, 28, Flags(val_fraction=1e-6))
        split = open_split(data, "train")
        write_weights(weights, untrained(read_model(MODEL), split.classes))
        ensemble = Ensemble([Classifier(read_weights(weights), choose_devices(cpu=True))])
        batches = Scoring(split, ensemble.batch_size, [])
        report(f"ranking, {len(split):,} images", evaluate.score_split, ensemble, batches, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["saving", "eval"])
    parser.add_argument("counts", nargs="+", type=int)
    options = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        (saving if options.mode == "saving" else ranking)(options.counts, Path(folder))
