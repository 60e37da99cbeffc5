import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from scipy.stats import binomtest

from alexnet_cupy.checkpoint.state import Scored
from alexnet_cupy.inference.estimates import Errors
from alexnet_cupy.pipelines.jobs import verdict as verdicts
from alexnet_cupy.pipelines.jobs.compare import Run
from tests.commands import metrics, refusal, succeed, train_words
from tests.pipelines.photos import photo, write_tree


def test_two_runs(tiny_set, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(*train_words(tiny_set, "_$\\frac{$", "--epochs", 2, "--without", "lrn"))
    _, first, second, _ = (line.split() for line in succeed("compare", tiny_run, "_$\\frac{$").stdout.splitlines())
    assert (first[1:3], second[1:3]) == (["10", "none"], ["2", "lrn"])
    del first[1:3], second[1:3]
    best = min(reversed(metrics(tiny_run)), key=lambda line: line["val_top1_error"])
    assert (first[1], first[5], *first[7:10]) == (f"{best['val_top1_error']:.1%}", "16", str(best["epoch"]), "of", "10")
    assert (second[0], second[9]) == ("_$\\frac{$", "2")
    assert Image.open("compare.png").size == (1300, 380)


def test_bad_input(tiny_set, tmp_path):
    assert "not a run folder" in refusal("compare", tmp_path)
    succeed(*train_words(tiny_set, tmp_path, "--steps", 1))
    assert "has not finished an epoch" in refusal("compare", tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"epoch": 1')
    assert "is damaged" in refusal("compare", tmp_path)


def verdict(*words):
    return succeed("compare", "--cpu", *words).stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("top1", "per_class", "said"),
    [
        ((0.85, 0.4), (None, None), "The better run is b: its top-1 error is 40.0%, against 85.0% for a,"),
        (
            (0.4, 0.42),
            (0.9, None),
            "told apart: on the same 600 photos, by top-1 error, a has 40.0%, b has 42",
        ),
        ((0.1, 0.2), (0.5, 0.3), "is b: its mean error per class is 30.0%, against 50.0% for a,"),
        ((0.4, 0.4), (None, None), "cannot be told apart"),
    ],
)
def test_the_verdict_goes_by_class_only_if_every_run_can(top1, per_class, said):
    runs = [Run(Path(name), name, None, []) for name in "ab"]
    for run, by_image, by_class in zip(runs, top1, per_class, strict=True):
        run.errors = Errors(by_image, None, by_class, Scored(images=600, independent=600, by_class=600, key="same"))
    assert said in verdicts.verdict(runs)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """`run` has learnt to tell red from green."""
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path, {f"photos/{n % 2}/{n}.jpg": photo(n % 2, n) for n in range(120)})
    write_tree(tmp_path, {f"fresh/{n % 2}/{n}.jpg": photo(n % 2, n) for n in range(200, 240)})
    succeed(*train_words("photos", "run", "--epochs", 3))
    return "photos"


def test_a_net_does_not_beat_itself(photos):
    succeed("adapt", "--cpu", "--weights", "run", "--data", "fresh", "--run", "adapted")
    succeed("train", "--cpu", "--init", "adapted", "--data", "fresh", "--epochs", 1, "--run", "tuned")
    _, adapted, tuned, said = succeed("compare", "--cpu", "adapted", "tuned").stdout.splitlines()
    assert (adapted.split()[1], tuned.split()[1]) == ("run", "adapted")  # what each began with
    assert adapted.split()[2:7:4] == tuned.split()[2:7:4] == ["0.0%", "4"]
    assert said.startswith("These runs cannot be told apart: on the same 4 photos")
    assert said.endswith("the same photos right. It would take about 990 photos to show a lead of 1 point.")
    assert "`adapt`, which measured 0.0% on 40 photos" in succeed("eval", "--cpu", "--weights", "adapted").stdout

    shutil.rmtree("fresh")
    assert "cannot be told apart, since their errors are not known to be on the same" in verdict("adapted", "tuned")


def test_a_clear_lead_wins_with_or_without_the_photos_and_on_new_ones(photos):
    write_tree(Path("swapped"), {f"{n % 2}/{n}.jpg": photo(1 - n % 2, n) for n in range(300, 420)})
    succeed(*train_words("swapped", "misled", "--epochs", 3))
    succeed(*train_words(photos, "idle", "--init", "misled", "--epochs", 1, "--lr", 1e-9))
    won = "The better run is run: its top-1 error is 0.0%, against 100.0% for idle, on the same {} photos."
    assert verdict("idle", "run", "--data", "fresh") == won.format(40)
    assert "no prepared set in gone" in refusal("compare", "idle", "run", "--cpu", "--data", "gone")
    shutil.rmtree(photos)
    assert verdict("idle", "run") == won.format(12)


def test_all_commands_state_one_interval_that_allows_for_the_choice_of_the_epoch(tiny_set, tiny_run, tmp_path):
    report = json.loads(succeed("eval", "--cpu", "--weights", tiny_run, "--json").stdout)
    low, high = report["top1_interval"]
    plain = binomtest(round(16 * report["top1_error"]), 16).proportion_ci()
    assert (low, high > plain.high + 0.01) == (pytest.approx(plain.low), True)
    copy = shutil.copytree(tiny_run, tmp_path / "run")
    stated = f"{report['top1_error']:.1%} on 16 photos (95% interval {low:.0%} to {high:.0%})"
    assert stated in succeed(*train_words(tiny_set, copy, "--epochs", 10)).stdout
    assert stated in succeed("info", copy).stdout
    assert stated in verdict(copy, "--out", tmp_path / "curves.png")
