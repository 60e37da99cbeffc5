"""Training, scoring and continuing, with the tiny set standing in for CIFAR-10."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.figures.filters import colour_shares
from alexnet_cupy.pipelines import open_split
from experiments.arms import Arm
from experiments.lab import Lab
from tests.commands import assert_same_run, metrics, succeed
from tests.nets import TINY_FILE

ARM = Arm("tiny/all", TINY_FILE, 3, on_few_images=True, seeds=(0, 1), scores=("test", "train", "ten_crops", "colour"))


@pytest.fixture
def lab(tiny_set, tmp_path, monkeypatch):
    def train_here(run, *flags):
        return SimpleNamespace(wait=lambda: succeed("train", "--run", run, *flags).exit_code)

    monkeypatch.setattr("experiments.lab.start_training", train_here)
    for module in ("lab", "few_images"):
        monkeypatch.setattr(f"experiments.{module}.run_command", lambda *words: succeed(*words).stdout)
    monkeypatch.setattr("experiments.lab.CIFAR_10", (40, 28, 8))
    monkeypatch.setattr("experiments.few_images.TRAINING_PER_CLASS", 4)
    return Lab(tmp_path / "results", tiny_set, ("--cpu",))


def error(split, *runs, crops=1):
    images = [split.image(row) for row in range(len(split))]
    probabilities = sum(load(run.folder / "last.h5", "cpu").predict(images, crops) for run in runs)
    return np.mean(probabilities.argmax(axis=1) != split.labels)


def test_the_scores_are_those_of_each_seeds_last_weights(lab):
    runs = lab.runs(ARM)
    train, test = (open_split(lab.data(few_images=True), name) for name in ("train", "test"))
    assert metrics(runs[0].folder) != metrics(runs[1].folder)
    for run in runs:
        expected = {"test": error(test, run), "train": error(train, run), "ten_crops": error(test, run, crops=10)}
        assert {name: run.scores[name] for name in expected} == expected
        shares = colour_shares(read_weights(run.folder / "last.h5").weights["conv1"]["weight"], 2)
        assert run.colour_gaps()[3:] == [pytest.approx(100 * abs(shares[0] - shares[1]), abs=0.01)]
    assert lab.ensemble_error(ARM) == error(test, *runs, crops=10)


def test_a_run_on_the_whole_set_is_scored_on_the_split_that_holds_its_test_images(lab):
    run = lab.run(replace(ARM, on_few_images=False, scores=("test", "ten_crops")), 0)
    test = open_split(lab.cifar, "val")
    assert run.scores == {"test": error(test, run), "ten_crops": error(test, run, crops=10)}


def test_the_few_images_keep_validation_apart_from_training_and_test(lab):
    few = {name: open_split(lab.data(few_images=True), name) for name in ("train", "val", "test")}
    assert [np.bincount(split.labels).tolist() for split in few.values()] == [[4] * 8, [1] * 8, [2] * 8]
    assert len({*few["train"].names, *few["val"].names}) == 40
    source = open_split(lab.cifar, "val")
    for row, name in enumerate(few["test"].names):
        original = int(name.removesuffix(".png"))
        assert few["test"].labels[row] == source.labels[original]
        assert np.abs(few["test"].image(row).astype(int) - source.image(original)).mean() < 1


def test_a_run_that_was_stopped_continues(lab, tmp_path):
    arm = replace(ARM, on_few_images=False, scores=())
    assert len(metrics(lab.run(replace(arm, epochs=1), 0).folder)) == 1
    assert_same_run(lab.run(arm, 0).folder, replace(lab, results=tmp_path / "whole").run(arm, 0).folder)


def test_missing_and_wrong_data_are_named_before_anything_is_written(tiny_set, tmp_path):
    with pytest.raises(SystemExit, match="prepare --download cifar10 --out"):
        Lab(tmp_path / "results", tmp_path / "cifar").runs(ARM)
    with pytest.raises(SystemExit, match="has 40 training images of 28 pixels in 8 classes, but CIFAR-10 has 50,000"):
        Lab(tmp_path / "results", tiny_set).runs(ARM)
    assert not list(tmp_path.iterdir())
