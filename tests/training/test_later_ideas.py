"""Whole runs with batch normalisation, the recipe's warm-up, and uneven classes."""

import json
import re

import numpy as np
import pytest

from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.pipelines.dataset.prepare import prepare
from alexnet_cupy.training.health import warn_of_idle_replicas
from tests.commands import assert_same_run, metrics, refusal, succeed, train_words
from tests.nets import TINY_MODERN, TINY_MODERN_FILE

MODERN = ["--model", TINY_MODERN_FILE]


@pytest.fixture(scope="module")
def uneven_set(tmp_path_factory):
    """30 training and 10 validation images of one figure, and a fifth as many of each of the others."""
    folder = tmp_path_factory.mktemp("uneven")
    draw_photos(folder / "photos", 28, train=30, val=10)
    for path in (folder / "photos").rglob("*.jpg"):
        if path.parent.name != "disc" and int(path.stem) % 5:
            path.unlink()
    prepare(folder / "photos", folder / "set", 28, workers=1)
    return folder / "set"


def test_a_normalised_and_balanced_run_resumes_exactly(uneven_set, tmp_path):
    succeed(*train_words(uneven_set, tmp_path / "whole", *MODERN, "--balance"))
    for steps in (["--steps", 4], ["--steps", 20], []):
        succeed(*train_words(uneven_set, tmp_path / "parts", *MODERN, "--balance", *steps))
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert read_weights(tmp_path / "parts/last.h5").weights["norm2"]["mean"].all()
    assert "--balance was on and is now off" in refusal(
        *train_words(uneven_set, tmp_path / "parts", *MODERN, "--no-balance")
    )


def test_a_new_run_is_balanced_if_its_classes_are_uneven_and_goes_on_as_it_began(uneven_set, tiny_run, tmp_path):
    succeed(*train_words(uneven_set, tmp_path / "default"))
    succeed(*train_words(uneven_set, tmp_path / "balanced", "--balance"))
    assert_same_run(tmp_path / "default", tmp_path / "balanced")
    succeed(*train_words(uneven_set, tmp_path / "plain", "--no-balance", "--steps", 1))
    succeed(*train_words(uneven_set, tmp_path / "plain"))
    runs = tmp_path / "default", tmp_path / "plain", tiny_run
    assert [read_weights(run / "last.h5").settings.balance for run in runs] == [True, False, False]


@pytest.mark.parametrize(
    ("flags", "epochs"), [([], 1), (["--warmup", 0], 0), (["--warmup", 3], 3), (["--epochs", 1], 0)]
)
def test_the_warm_up_defaults_to_the_models(flags, epochs, tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, *MODERN, "--steps", 0, *flags))
    assert read_weights(tmp_path / "last.h5").state.schedule.warmup == 5 * epochs


def edited(folder, old, new):
    text = TINY_MODERN_FILE.read_text(encoding="utf-8")
    assert old in text
    (folder / "edited.toml").write_text(text.replace(old, new), encoding="utf-8")
    return ["--model", folder / "edited.toml"]


def test_groups_too_small_for_a_variance(tiny_set, tmp_path):
    """norm2 gets maps of one pixel. There are 40 images, in groups of 4."""
    model = edited(tmp_path, "kernel = 3, reads", "kernel = 4, reads")

    def words(batch_size):
        return train_words(tiny_set, tmp_path / str(batch_size), *model, "--batch-size", batch_size, "--steps", 0)

    assert all("norm2 would normalise" in refusal(*words(size)) for size in (1, 5))
    assert ["only two images" in succeed(*words(size)).stderr for size in (6, 19, 8)] == [True, True, False]


def test_fine_tuning_takes_a_norm_only_with_what_it_measured(tiny_set, tmp_path):
    def log(run, pretrained, *model):
        words = train_words(tiny_set, tmp_path / run, *model, "--steps", 0)
        return succeed(*words, *["--init", tmp_path / pretrained / "last.h5"] * bool(pretrained)).stderr

    relu_first = edited(tmp_path, 'reads = "own", activation = "none"', 'reads = "own"')
    log("before", "", *MODERN), log("after", "", *relu_first)
    assert "Took conv1, norm1, conv2, norm2, fc8" in log("a", "before", *MODERN)
    assert "norm2 starts fresh: the file's measured another" in log("b", "after", *MODERN)
    assert "conv2 starts fresh: the file's works only with" in log("c", "before", *relu_first)


def test_a_replica_left_without_a_group_is_warned_of(caplog):
    world = ProcessGroup()
    world.size = 3
    warn_of_idle_replicas(TINY_MODERN, 9, world)
    assert not caplog.records
    warn_of_idle_replicas(TINY_MODERN, 8, world)
    assert "Raise --batch-size to 12" in caplog.text


def test_fine_tuning_follows_a_cosine_unless_the_run_began_otherwise(tiny_set, tiny_run, tmp_path):
    def rates(run, *flags):
        log = succeed(*train_words(tiny_set, tmp_path / run, "--init", tiny_run / "last.h5", *flags)).stderr
        return [line["lr"] for line in metrics(tmp_path / run)], log

    assert rates("new", "--epochs", 3)[0] == pytest.approx(0.0005 * (1 + np.cos(np.pi * np.array([4, 9, 14]) / 15)))
    rates("old", "--epochs", 4, "--schedule", "steps", "--steps", 1)
    assert rates("old")[0] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])
    rates("long", "--epochs", 4)
    assert "Give a new --lr too" in rates("long", "--epochs", 5)[1]


def test_uneven_classes_get_a_warning_and_their_mean_error(uneven_set, tiny_run, tmp_path):
    log = succeed(*train_words(uneven_set, tmp_path, "--epochs", 1, "--no-balance")).stderr
    assert "have 30 of 'disc' and 6 of" in log
    (line,), words = metrics(tmp_path), ["eval", "--cpu", "--data", uneven_set, "--weights", tmp_path / "best.h5"]
    assert f"mean per class {line['val_mean_class_error']:.1%}" in log
    report = json.loads(succeed(*words, "--json", "--per-class", tmp_path / "errors.csv").stdout)
    by_class = np.loadtxt(tmp_path / "errors.csv", delimiter=",", skiprows=1, usecols=3)
    assert report["mean_class_error"] == pytest.approx(by_class.mean()) == line["val_mean_class_error"]
    assert report["mean_class_error"] > report["top1_error"]
    assert "always wrong: " in succeed(*words).stdout
    assert "val_mean_class_error" not in metrics(tiny_run)[0]


@pytest.mark.parametrize(("flags", "best"), [(["--no-balance"], 3), ([], 2)])
def test_with_balance_that_mean_picks_the_best_epoch(flags, best, uneven_set, tmp_path, monkeypatch):
    """At so low a rate the plain errors tie, and the last epoch wins."""
    means = iter([0.5, 0.25, 0.75])
    monkeypatch.setattr("alexnet_cupy.training.loop.mean_class_error", lambda *_: next(means))
    log = succeed(*train_words(uneven_set, tmp_path, "--epochs", 3, "--lr", 1e-20, *flags)).stderr
    assert ("Warning: The classes are uneven" in log) == bool(flags)
    assert len(read_weights(tmp_path / "best.h5").state.history) == best
    lines = succeed("compare", tmp_path, "--out", tmp_path / "compare.png").stdout.splitlines()
    row = dict(zip(*(re.split(" {2,}", line) for line in lines[:2]), strict=True))
    assert [row["error per class"][:5], row["best epoch"]] == ["75.0%" if flags else "25.0%", f"{best} of 3"]
