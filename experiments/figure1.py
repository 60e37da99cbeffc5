"""Figure 1: the epochs that ReLU and tanh take to reach 25% training error on CIFAR-10.

Each gets the learning rate, in steps of half a decade, with the lowest training error in its fourth epoch. After
only two epochs, one that soon stalls may still be ahead. If the chosen one stalls later, the next best is used.
Flags that are not listed here go to `train`.
"""

import argparse
import subprocess
import sys
from contextlib import suppress
from math import ceil
from pathlib import Path

from alexnet_cupy.pipelines import open_split
from experiments.lab import Lab
from experiments.runs import Run, history, start_training

RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
TRIAL_EPOCHS, BATCH_SIZE, TARGET = 4, 128, 0.25


def epochs_to_target(run: Path) -> int | None:
    return Run(run).epochs_to(TARGET)


def finished_run(activation: str, lab: Lab) -> Run:
    out = lab.results / "relu"
    kept = next((run for run in out.glob(f"{activation}-*") if epochs_to_target(run)), None)
    return Run(kept or tune_and_train(activation, lab.data(), out, list(lab.device_flags)))


def tune_and_train(activation: str, data: Path, out: Path, more_flags: list[str]) -> Path:
    def start(lr: float, *flags: object) -> tuple[Path, subprocess.Popen[bytes]]:
        run = out / f"{activation}-{lr}"
        settings = ("--data", data, "--model", "cifar-figure1", "--activation", activation, "--lr", lr)
        return run, start_training(run, *settings, "--batch-size", BATCH_SIZE, *flags, *more_flags)

    trials: dict[int, float] = {}

    def trial_error(rung: int) -> float:
        if rung not in trials:
            steps = TRIAL_EPOCHS * ceil(len(open_split(data, "train")) / BATCH_SIZE)
            run, process = start(RATES[rung], "--steps", steps)
            trials[rung] = 1.0 if process.wait() else history(run)[TRIAL_EPOCHS - 1]["train_top1_error"]
            outcome = "failed" if process.returncode else f"{trials[rung]:.1%}"
            print(f"{activation} at {RATES[rung]}: {outcome}", flush=True)
        return trials[rung]

    def train_to_target(rung: int) -> Path:
        run, process = start(RATES[rung])
        while process.poll() is None and not epochs_to_target(run):
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        process.terminate()
        process.wait()
        return run

    best, before = RATES.index(0.003), None
    while best != before:
        before, best = best, min([best, *(r for r in (best - 1, best + 1) if 0 <= r < len(RATES))], key=trial_error)

    if not epochs_to_target(run := train_to_target(best)):
        runner_up = train_to_target(min(trials.keys() - {best}, key=trial_error))
        run = runner_up if epochs_to_target(runner_up) else run
    if not history(run):
        sys.exit(f"No learning rate trained with {activation}.")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10, prepared with --size 32")
    parser.add_argument("--out", type=Path, default=Path("figure1"))
    parser.add_argument("--only", choices=["relu", "tanh"])
    flags, rest = parser.parse_known_args()
    for activation in [flags.only] if flags.only else ["relu", "tanh"]:
        run = tune_and_train(activation, flags.data, flags.out, rest)
        epochs = epochs_to_target(run) or f"more than {len(history(run))}"
        print(f"{run}: {epochs} epochs to {TARGET:.0%} training error", flush=True)
