"""Calling the command line, and reading what a run leaves behind."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

_COMMAND = (sys.executable, "-m", "alexnet_cupy.cli")


def start_training(run: Path, *flags: object) -> subprocess.Popen[bytes]:
    """A run that has been started before continues, so an experiment may be interrupted too."""
    return subprocess.Popen(list(map(str, (*_COMMAND, "train", "--run", run, *flags))), stdout=sys.stderr)


def run_command(*words: object) -> str:
    """Returns what it printed. A command that fails has said why, and ends the experiment."""
    result = subprocess.run(list(map(str, (*_COMMAND, *words))), stdout=subprocess.PIPE, encoding="utf-8")
    if result.returncode:
        sys.exit(f"`alexnet-cupy {words[0]}` failed.")
    return result.stdout


def history(run: Path) -> list[dict[str, float]]:
    metrics = run / "metrics.jsonl"
    return [json.loads(line) for line in metrics.read_text("utf-8").splitlines()] if metrics.exists() else []


def read_scores(folder: Path) -> dict[str, Any]:
    file = folder / "scores.json"
    return json.loads(file.read_text("utf-8")) if file.exists() else {}


def add_score(folder: Path, name: str, value: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / "scores.temporary"
    temporary.write_text(json.dumps(read_scores(folder) | {name: value}) + "\n", "utf-8")
    temporary.replace(folder / "scores.json")


@dataclass(frozen=True)
class Run:
    """Of its folder, only `metrics.jsonl` and `scores.json` are needed."""

    folder: Path

    @cached_property
    def scores(self) -> dict[str, Any]:
        return read_scores(self.folder)

    def curve(self, metric: str) -> list[float]:
        return [epoch[metric] for epoch in history(self.folder)]

    def epochs_to(self, training_error: float) -> int | None:
        return next((i for i, error in enumerate(self.curve("train_top1_error"), 1) if error <= training_error), None)

    def colour_gaps(self) -> list[float]:
        """Between the columns, in points, from epoch 0."""
        return [100 * abs(first - second) for first, second in self.scores["colour"]]
