"""Starting runs and reading their metrics."""

import json
import subprocess
import sys
from pathlib import Path


def start_training(run: Path, *flags: object) -> subprocess.Popen[bytes]:
    """A run that has been started before continues, so an experiment may be interrupted too."""
    command = [sys.executable, "-m", "alexnet_cupy.cli", "train", "--run", run, *flags]
    return subprocess.Popen(list(map(str, command)), stdout=sys.stderr)


def history(run: Path) -> list[dict[str, float]]:
    metrics = run / "metrics.jsonl"
    return [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
