"""`features` for all of `alexnet`'s layers, beside `predict`: `python -m benchmarks.features_cost PHOTOS 300 3000`.

The commands take turns on the CPU, each in a new process. `features` writes 5 MB a photo to a temporary folder. It also
runs with its writes skipped, because a busy disk slows the rest of the work.
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import h5py

from alexnet_cupy.checkpoint.weights_file import write_weights
from alexnet_cupy.cli.main import main
from alexnet_cupy.models.reading import read_model
from benchmarks.growth import SPENT, time_calls
from benchmarks.inference_rate import untrained


def measure(words: list[str], writes: bool) -> tuple[float, float, float]:
    """Returns a command's seconds, those of them that it spent writing, and its peak memory in GB."""
    if not writes:
        h5py.Dataset.__setitem__ = lambda *_: None
    time_calls(h5py.Dataset, "__setitem__")
    time_calls(os, "fsync")
    start = time.perf_counter()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        main(words, standalone_mode=False)
    return time.perf_counter() - start, SPENT.total(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def compare(photos: list[Path], rounds: int, scratch: Path) -> None:
    common, out = [*map(str, photos), "--cpu", "--weights", str(scratch / "net.h5")], scratch / "features.h5"
    features = ["features", *common, "--out", str(out)]
    commands = {"predict": ["predict", *common], "unwritten features": features, "features": features}
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, words in commands.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results[name].append(process.submit(measure, words, name != "unwritten features").result())
            out.unlink(missing_ok=True)
    for name, runs in results.items():
        seconds, writing, memory = map(median, zip(*runs, strict=True))
        print(f"{len(photos):,} photos, {name}: {seconds:.1f} s, of which {writing:.1f} s writing; {memory:.3f} GB")
        if name != "predict":
            ratios = [(ours[0] - ours[1]) / theirs[0] for theirs, ours in zip(results["predict"], runs, strict=True)]
            print(f"  over predict, writing aside: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("counts", nargs="+", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    found = sorted(path for path in options.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    with tempfile.TemporaryDirectory() as folder:
        write_weights(Path(folder, "net.h5"), untrained(read_model("alexnet"), list(map(str, range(1000)))))
        for count in options.counts:
            compare(found[:count], options.rounds, Path(folder))
