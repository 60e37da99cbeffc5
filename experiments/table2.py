"""The paper's Table 2: train five nets on ILSVRC-2012, one after another, and score them alone and together.

Stop it at any time: the same command continues. Flags that are not listed here go to `train`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev
from subprocess import TimeoutExpired
from typing import Any

from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.published import TABLE_2, TRAIN_IMAGES, VAL_IMAGES, is_ilsvrc_2012
from alexnet_cupy.training.signals import FROM_THE_FIRST_STEP, FROM_THE_START, Interruption
from experiments.runs import run_command, start_training
from experiments.tables import markdown_table

SEEDS = range(5)
PRETRAINED_ROWS = (("1 net, pretrained on Fall 2011", "39.0", "16.6"), ("7 nets, 2 of them pretrained", "36.7", "15.4"))
ERRORS = ("top1_error", "top5_error")


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m experiments table2", description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path("prepared"), metavar="DIR", help="ILSVRC-2012 (prepared)")
    parser.add_argument("--results", type=Path, default=Path("table2"), metavar="DIR", help="for the runs (table2)")
    parser.add_argument("--gpus", nargs="+", default=[], metavar="ID", help="each net trains on all of these")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    flags, train_flags = parser.parse_known_args(words)
    if any(word.partition("=")[0] in ("--seed", "--run") for word in train_flags):
        parser.error("each net gets its own --seed and --run. --results says where they go.")
    gpus = " ".join(flags.gpus).replace(",", " ").split()

    def devices(ids: Sequence[str]) -> list[str]:
        return [*["--cpu"] * flags.cpu, *(["--gpus", *ids] if ids else [])]

    runs = [flags.results / f"seed-{seed}" for seed in SEEDS]
    for seed, run in zip(SEEDS, runs, strict=True):
        print(f"Net {seed + 1} of {len(SEEDS)}, in {run}.", file=sys.stderr)
        _train(run, "--data", flags.data, "--seed", seed, "--no-balance", *devices(gpus), *train_flags)

    # Not best.h5: that epoch was chosen by the very images that are scored.
    weights = [run / "last.h5" for run in runs]
    scoring = ("--data", flags.data, "--crops", 10, "--json", *devices(gpus[:2]))
    scores = json.loads(run_command("eval", "--weights", *weights, *scoring))
    print(_table(scores), _describe(read_weights(weights[0], with_weights=False), scores["images"]), sep="\n\n")


def _train(run: Path, *flags: object) -> None:
    """Passes a signal on and waits for the run to be saved, so that the same command can continue at once."""
    with Interruption().by((*FROM_THE_START, *FROM_THE_FIRST_STEP)) as interruption:
        training = start_training(run, *flags)
        while training.poll() is None and not interruption.signal:
            with suppress(TimeoutExpired):
                training.wait(0.1)
        if interruption.signal:
            training.send_signal(interruption.signal)
        status = training.wait()
    if interruption.signal:
        sys.exit(128 + interruption.signal)
    if status:
        print(f"{run} did not finish.", file=sys.stderr)
        sys.exit(status if status > 0 else 128 - status)


def _table(scores: dict[str, Any]) -> str:
    alone = [[100 * member[error] for member in scores["members"]] for error in ERRORS]
    one, five = ([f"{100 * error:.1f}" for error in TABLE_2[nets]] for nets in (1, 5))
    rows = [
        ("1 net", *one, *(f"{fmean(errors):.1f} ± {stdev(errors):.1f}" for errors in alone)),
        ("5 nets", *five, *(f"{100 * scores[error]:.1f}" for error in ERRORS)),
        *((*row, "not run", "not run") for row in PRETRAINED_ROWS),
    ]
    return markdown_table(("error, %", "paper's top-1", "paper's top-5", "our top-1", "our top-5"), rows)


def _describe(net: WeightsFile, val_images: int) -> str:
    train_images, epochs = net.run_settings.train_images, len(net.run_state.history)
    text = (
        f"Ours are {net.title} after {epochs} epoch(s) of {train_images:,} images, with ten crops of {val_images:,} "
        "validation images. One net is the mean and standard deviation of the five."
    )
    if is_ilsvrc_2012(net.classes) and val_images == VAL_IMAGES and train_images > 0.99 * TRAIN_IMAGES:
        return text
    return (
        f"{text}\nThe paper's are on the whole of ILSVRC-2012, with {VAL_IMAGES:,} validation images, and ours are not."
    )
