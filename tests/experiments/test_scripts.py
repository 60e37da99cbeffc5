"""The scripts of `docs/paper.md`, started in the clone as it says, on a tiny net."""

import runpy
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import pytest

from experiments import figure1
from tests.commands import ROOT, metrics, succeed
from tests.nets import TINY_FILE


@pytest.mark.parametrize(
    ("reaching", "chosen", "lengths"),
    [
        ({0.03: 7, 0.01: 6}, 0.03, {0.03: 7}),
        ({0.01: 6}, 0.01, {0.03: 9, 0.01: 6}),
        ({}, 0.03, {0.03: 9, 0.01: 9}),
    ],
    ids=["the best trial", "the runner-up", "neither"],
)
def test_which_rates_figure1_continues(reaching, chosen, lengths, tiny_set, tmp_path, monkeypatch):
    after_trial = {0.001: 0.6, 0.003: 0.5, 0.01: 0.41, 0.03: 0.4, 0.1: 0.7}

    def made_up_training(run, *flags):
        rate = flags[flags.index("--lr") + 1]
        errors = [after_trial[rate]] * (4 if "--steps" in flags else reaching.get(rate, 9))
        if rate in reaching and "--steps" not in flags:
            errors[-1] = 0.25
        run.mkdir(exist_ok=True)
        (run / "metrics.jsonl").write_text("".join(f'{{"train_top1_error": {error}}}\n' for error in errors))
        return SimpleNamespace(wait=lambda: 0, poll=lambda: 0, terminate=lambda: None, returncode=0)

    monkeypatch.setattr(figure1, "start_training", made_up_training)
    assert figure1.tune_and_train("tanh", tiny_set, tmp_path, []).name == f"tanh-{chosen}"
    found = {rate: len(metrics(tmp_path / f"tanh-{rate}")) for rate in after_trial}
    assert found == dict.fromkeys(after_trial, 4) | lengths


def test_figure1_continues_the_best_trial_past_its_fourth_epoch(tiny_set, tmp_path):
    flags = ["--out", tmp_path, "--model", TINY_FILE, "--cpu", "--only", "relu", "--epochs", 6]
    words = [sys.executable, "-m", "experiments.figure1", tiny_set, *flags]
    result = subprocess.run(list(map(str, words)), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report, runs = result.stdout.splitlines()[-1], {str(run): metrics(run) for run in tmp_path.iterdir()}
    chosen = runs.pop(report.partition(": ")[0])
    assert sorted(map(len, runs.values())) == [*[4] * (len(runs) - 1), 6]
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
