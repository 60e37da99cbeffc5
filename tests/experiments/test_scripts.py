"""The scripts of `docs/paper.md`, started in the clone as it says, on a tiny net."""

import runpy
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

from tests.commands import ROOT, metrics, succeed
from tests.nets import TINY_FILE


def experiment(name, data, out, *flags):
    words = [sys.executable, "-m", f"experiments.{name}", data, "--out", out, "--model", TINY_FILE, "--cpu", *flags]
    result = subprocess.run(list(map(str, words)), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_figure1_continues_the_best_trial_past_its_fourth_epoch(tiny_set, tmp_path):
    report = experiment("figure1", tiny_set, tmp_path, "--only", "relu", "--epochs", 6)[-1]
    runs = {str(run): metrics(run) for run in tmp_path.iterdir()}
    chosen = runs.pop(report.partition(": ")[0])
    assert len(runs) >= 2
    assert all(len(trial) == 4 for trial in runs.values())
    assert all(trial[3]["train_top1_error"] >= chosen[3]["train_top1_error"] for trial in runs.values())
    assert report.endswith("more than 6 epochs to 25% training error")


def test_each_ablation_is_another_run_and_is_averaged_over_its_seeds(tiny_set, tmp_path, monkeypatch, capsys):
    def train_here(run, *flags):
        """Fifteen processes would spend most of a minute starting. The test above starts real ones."""
        return SimpleNamespace(wait=lambda: succeed("train", "--run", run, *flags).exit_code)

    monkeypatch.setattr("experiments.runs.start_training", train_here)
    words = ["", tiny_set, "--out", tmp_path, "--model", TINY_FILE, "--cpu", "--epochs", 1]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    runpy.run_module("experiments.ablations", run_name="__main__")
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["all", "no-lrn", "no-overlap", "no-dropout", "no-lighting"]
    assert len({metrics(run)[-1]["train_loss"] for run in tmp_path.iterdir()}) == 15
    for name, _, printed, *_ in map(str.split, rows):
        assert printed == f"{fmean(metrics(run)[-1]['val_top1_error'] for run in tmp_path.glob(f'{name}-*')):.1%}"
