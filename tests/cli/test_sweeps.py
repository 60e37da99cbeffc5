import csv
import re
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from tests.commands import metrics, refusal, succeed, train_words
from tests.nets import TINY_FILE


@pytest.fixture
def train(tiny_set, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda run, *flags: succeed(*train_words(tiny_set, run, "--epochs", 2, *flags)) and run


def compare(*runs):
    """The table of runs, that of means, and the CSV."""
    *lines, _ = succeed("compare", "--cpu", *runs, "--csv", "runs.csv").stdout.splitlines()
    cells = [re.split(r"\s{2,}", line.strip()) for line in lines]
    with Path("runs.csv").open(encoding="utf-8", newline="") as stream:
        return cells[: len(runs) + 1], cells[len(runs) + 2 :], list(csv.DictReader(stream))


def best(run):
    return min(line["val_top1_error"] for line in metrics(Path(run)))


def edited(old, new):
    Path("tiny.toml").write_text(TINY_FILE.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    return "--model", "tiny.toml"


def test_rates_and_seeds(train):
    grid = [(lr, seed) for lr in ("0.003", "0.01", "0.0100001") for seed in "01"]
    runs = [train(f"={number}", "--lr", lr, "--seed", seed) for number, (lr, seed) in enumerate(grid)]
    (header, *rows), (titles, *means), written = compare(*runs)
    assert (header[:4], [tuple(row[1:3]) for row in rows]) == (["run", "lr", "seed", "top-1 error"], grid)
    assert titles == ["lr", "seeds", "mean top-1 error", "standard deviation"]
    pairs = {grid[first][0]: [best(run) for run in runs[first : first + 2]] for first in (0, 2, 4)}
    assert means == [[lr, "2", f"{fmean(errors):.1%}", f"{stdev(errors):.1%}"] for lr, errors in pairs.items()]
    assert any(map(stdev, pairs.values()))
    found = [(row["run"], row["lr"], row["seed"], float(row["top1_error"]), row["images"]) for row in written]
    assert found == [(f"'{run}", *flags, best(run), "16") for run, flags in zip(runs, grid, strict=True)]


def test_a_flag_has_its_python_name_and_stands_for_what_follows_from_it(train):
    changes = ("--batch-size", 4, "--without", "lrn", "--activation", "tanh", "--fit", "crop", "--keep-epochs", 1)
    written = compare(train("a"), train("b", *changes))[2]
    assert [list(row.items())[1:5] for row in written] == [
        [("batch_size", "8"), ("without", "none"), ("activation", "relu"), ("top1_error", str(best("a")))],
        [("batch_size", "4"), ("without", "lrn"), ("activation", "tanh"), ("top1_error", str(best("b")))],
    ]


def test_only_repeats_of_one_experiment_are_averaged(train):
    train("base")
    train("slowed", "--seed", 1, "--lr", 0.1, "--steps", 3)
    others = {
        train("decayed", "--seed", 1, *edited("[training]", "[training]\nweight_decay = 0.1")): ["weight_decay"],
        train("narrow", "--seed", 1, *edited("64, weight_std", "32, weight_std")): ["fc6"],
        train("strided", "--seed", 1, *edited("stride = 2 }", "stride = 1 }")): ["pool1", "pool3"],
        train("normed", "--seed", 1, *edited('"lrn", k = 1, alpha = 0.1', '"batch_norm"')): ["norm1", "norm1b"],
        train("slowed", "--seed", 1, "--lr", 0.01): ["lr_changed_at_step"],
        train("unfinished", "--seed", 1, "--steps", 5): [],
    }
    for run, columns in others.items():
        (header, *_), means, _ = compare("base", run)
        assert (header[1 : header.index("top-1 error")], means) == (["seed", *columns], [])
    train("raised", "--seed", 2, "--lr", 1e-4, "--steps", 3)
    assert not compare("slowed", train("raised", "--seed", 2, "--lr", 0.01))[1]
    assert not compare("base", shutil.copytree("base", "copy"))[1]
    assert compare("base", train("again", "--seed", 1, "--keep-epochs", "all"))[1][1][0] == "2"


def test_it_replaces_only_its_own_table(train):
    for runs in ([train("a")], ["a", train("b", "--seed", 1)], ["a"]):
        assert len(compare(*runs)[2]) == len(runs)
    Path("runs.csv").write_text("run,lr\r\n", encoding="utf-8")
    assert "did not write" in refusal("compare", "a", "--csv", "runs.csv")


def test_default_milestones_follow_the_files_epochs(train, tiny_set):
    model = edited("epochs = 4\nbias_rate_factor = 2\nmilestones = [2, 3]", "epochs = 10")
    assert "never fall" not in succeed(*train_words(tiny_set, "run", *model)).stderr
    assert read_weights(Path("run/last.h5")).state.schedule.milestones == [14, 29, 44]  # of 50 steps
    assert [line["lr"] for line in metrics(Path("run"))][1::4] == pytest.approx([1e-2, 1e-4, 1e-5])

    succeed(
        "train", "--cpu", "--data", tiny_set, "--init", "run", "--schedule", "steps", "--steps", 0, "--run", "tuned"
    )
    assert read_weights(Path("tuned/last.h5")).state.schedule.milestones == [14, 29, 44]


def test_milestones_that_a_file_gives_stay_where_they_are(train, tiny_set):
    model = edited("epochs = 4\nbias_rate_factor = 2\nmilestones = [2, 3]", "epochs = 60\nmilestones = [25, 51, 79]")
    succeed(*train_words(tiny_set, "long", *model, "--steps", 0))
    assert read_weights(Path("long/last.h5")).state.schedule.milestones == [125, 255, 395]
    assert "learning rate will never fall" in succeed(*train_words(tiny_set, "run", *edited("[2, 3]", "[15]"))).stderr
    assert [line["lr"] for line in metrics(Path("run"))] == [0.01] * 4
