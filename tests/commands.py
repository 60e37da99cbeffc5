"""Running the command line, in this process or in one of its own."""

import json
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.cli.main import main
from tests.nets import TINY_FILE, assert_close
from tests.optional import MPIEXEC, skip_if_missed

ROOT = Path(__file__).parents[1]
KILLED = signal.SIGTERM if sys.platform == "win32" else -signal.SIGKILL
"""The exit status after psutil's `kill`."""


def run(*words):
    """A traceback fails the test."""
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def succeed(*words):
    result = run(*words)
    assert result.exit_code == 0, result.output
    return result


def refusal(*words):
    """The one line of the error."""
    result = run(*words)
    assert result.exit_code != 0
    assert result.stderr.splitlines()[-1].startswith("Error: "), result.stderr
    return result.stderr.splitlines()[-1]


def train_words(data, folder, *more):
    device = [] if "--gpus" in more else ["--cpu"]
    return [str(word) for word in ("train", "--data", data, "--run", folder, "--model", TINY_FILE, *device, *more)]


def start(words, ranks=None, **faults):
    """A real process. `tests/training/faulty.py` explains the faults."""
    if ranks and not MPIEXEC.exists():
        pytest.skip("needs mpich")
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
    command = [*launcher, sys.executable, "-m", "tests.training.faulty", json.dumps(faults), *words]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def finish(process):
    """Its status and what it wrote to standard error. The time limit is only against hanging."""
    try:
        errors = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    skip_if_missed(errors)
    assert "Traceback" not in errors, errors
    return process.returncode, errors


def before_call(monkeypatch, owner, name, number, action):
    """`action` runs once, just before that call of `owner.name`."""
    original, calls = getattr(owner, name), count(1)

    def visit(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, visit)


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    timings = ("images_per_second", "data_wait_fraction", "elapsed_seconds")
    return [{key: value for key, value in line.items() if key not in timings} for line in lines]


def assert_same_run(folder, expected):
    for name in ("last.h5", "best.h5"):
        ours, theirs = (read_weights(run / name, with_momentum=True) for run in (folder, expected))
        assert ours.step == theirs.step
        assert_close(ours.weights, theirs.weights, 0)
        if name == "last.h5":
            assert_close(ours.momentum, theirs.momentum, 0)
    assert metrics(folder) == metrics(expected)
