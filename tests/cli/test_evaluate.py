import csv
import json
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.published import IMAGENET
from tests.commands import metrics, refusal, succeed, train_words
from tests.nets import TINY, save_random_weights


def table(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("place", ["cpu", "gpus"])
def test_it_agrees_with_trainings_validation(place, tiny_set, tiny_run, request):
    device = ["--cpu"] if place == "cpu" else ["--gpus", *request.getfixturevalue("gpus")]
    words = ["eval", "--weights", tiny_run / "last.h5", "--data", tiny_set, "--batch-size", 7, *device]
    report, last = json.loads(succeed(*words, "--json").stdout), metrics(tiny_run)[-1]
    assert (report["images"], report["top1_error"], report["top5_error"]) == (
        16,
        last["val_top1_error"],
        last["val_top5_error"],
    )
    assert "ten crops, 40 train images" in succeed(*words, "--crops", 10, "--split", "train").stdout


def test_an_ensemble_averages_probabilities(tiny_set, tiny_run, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 3, "--seed", 1))
    members, split = [tiny_run / "last.h5", tmp_path / "last.h5"], open_split(tiny_set, "val")
    images = [split.image(i) for i in range(16)]
    expected = np.mean([load(path, "cpu").predict(images, crops=10) for path in members], axis=0)

    outputs = ["--predictions", tmp_path / "images.csv", "--per-class", tmp_path / "classes.csv"]
    words = ["eval", "--cpu", "--data", tiny_set, "--crops", 10, "--weights", members[0], "--weights"]
    result = succeed(*words, members[1], *outputs)
    misses = expected.argmax(axis=1) != split.labels
    assert f"top-1 error {misses.mean():.1%} (95% interval" in result.stdout
    assert "the ensemble of 2 nets" in result.stdout
    assert "Warning" not in result.stderr
    rows = table(tmp_path / "images.csv")
    assert [(row["file"], row["guess1"]) for row in rows] == [
        (name, split.classes[label]) for name, label in zip(split.names, expected.argmax(axis=1), strict=True)
    ]
    assert [float(row["probability2"]) for row in rows] == pytest.approx(np.sort(expected)[:, -2], abs=2e-6)
    assert [float(row["top1_error"]) for row in table(tmp_path / "classes.csv")] == [
        misses[split.labels == label].mean() for label in range(8)
    ]
    assert "both trained with seed 0" in succeed(*words, tiny_run / "best.h5").stderr


def test_the_same_classes_in_another_order_score_the_same(tiny_set, tiny_run, tmp_path):
    file, turn = read_weights(tiny_run / "last.h5"), np.roll(np.arange(8), 3)
    turned = file.weights | {"fc8": {name: array[turn] for name, array in file.weights["fc8"].items()}}
    write_weights(tmp_path / "w.h5", replace(file, weights=turned, classes=[file.classes[i] for i in turn]))

    def errors(*paths):
        words = [word for path in paths for word in ("--weights", path)]
        report = json.loads(succeed("eval", "--cpu", "--data", tiny_set, "--split", "train", "--json", *words).stdout)
        return report["top1_error"], report["top5_error"]

    assert errors(tmp_path / "w.h5") == errors(tmp_path / "w.h5", tiny_run / "last.h5") == errors(tiny_run / "last.h5")


def photos_in(folder, names):
    random = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).save(folder / name / "0.png")
    return [folder / name / "0.png" for name in names]


def test_the_whole_fit_in_eval_predict_and_show(tiny_set, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, split = load(tiny_run / "best.h5", "cpu"), open_split(tiny_set, "val")
    photos, flags = photos_in(tmp_path / "own", model.classes), ["--cpu", "--weights", tiny_run / "best.h5"]
    flags += ["--fit", "whole"]
    for data, images in (("own", photos), (tiny_set, list(map(split.image, range(16))))):
        said = succeed("eval", *flags, "--data", data, "--predictions", "guesses.csv").stdout
        found = [float(row["probability1"]) for row in table(tmp_path / "guesses.csv")]
        np.testing.assert_allclose(found, model.predict(images, fit="whole").max(axis=1), atol=1e-5)
        error = re.search(r"error ([\d.]+)%.* the whole image", said)[1]
        assert f"{float(error):.1f}% on" in succeed("show", "mistakes", *flags, "--data", data).stderr
    (result,) = json.loads(succeed("predict", photos[0], *flags, "--json", "--figure", "bars.png").stdout)
    assert result["predictions"][0]["probability"] == pytest.approx(model.predict(photos[0], fit="whole").max())
    succeed("show", "maps", photos[0], "--layer", "norm1", *flags)
    succeed("show", "focus", photos[0], "--layer", "pool3", *flags)
    succeed("show", "units", "pool1", "--data", tiny_set, *flags)
    assert "one or the other" in refusal("predict", photos[0], *flags, "--crops", 10)
    assert "one or the other" in refusal("eval", "--data", "own", *flags, "--crops", 10)


WNIDS = [line[:9] for line in IMAGENET.read_text(encoding="utf-8").splitlines()]


def test_numbered_folders_are_imagenets_classes_whatever_the_order_of_the_outputs(tmp_path):
    save_random_weights(tmp_path / "w.h5", TINY, WNIDS[::-1])
    photos = photos_in(tmp_path / "v2", list(map(str, range(1000))))
    words = ["eval", "--cpu", "--weights", tmp_path / "w.h5", "--data", tmp_path / "v2"]
    result = succeed(*words, "--json", "--predictions", tmp_path / "guesses.csv")
    guesses = 999 - load(tmp_path / "w.h5", "cpu").predict(photos).argmax(axis=1)
    assert {int(row["label"]): int(row["guess1"]) for row in table(tmp_path / "guesses.csv")} == dict(
        enumerate(guesses)
    )
    assert "taken to be ImageNet's" in result.stderr
    assert "top1_error_among_present" not in result.stdout
    (tmp_path / "v2/0").rename(tmp_path / "v2/1000")  # as the devkit numbers them, in another order
    assert "only if they are all of 0 to 999" in refusal(*words)


@pytest.mark.parametrize("form", ["{}", "{}-great_white", "{}_x", "{} x y"])
def test_the_error_among_the_datas_classes(form, tmp_path):
    file = save_random_weights(tmp_path / "w.h5", TINY, WNIDS[:40])
    file.weights["fc8"]["bias"][[5, 8]] = 40, 20  # its first guess is not in the data, and its second is
    write_weights(tmp_path / "w.h5", file)
    photos_in(tmp_path / "r", [form.format(WNIDS[output]) for output in (1, 8, 20, 33)])
    words = ["eval", "--cpu", "--weights", tmp_path / "w.h5", "--data", tmp_path / "r"]
    report = json.loads(succeed(*words, "--json").stdout)
    assert (report["top1_error"], report["top1_error_among_present"]) == (1, 0.75)
    assert "75.0% (19% to 99%) if it may choose only among the data's 4 classes" in succeed(*words).stdout
    photos_in(tmp_path / "r", [f"{WNIDS[8]}-again"])
    assert "are the same class of the net" in refusal(*words)


def test_bad_input(tiny_set, tiny_run, tmp_path):
    classes = open_split(tiny_set, "val").classes
    save_random_weights(other := tmp_path / "other.h5", TINY, ["cat", *classes[1:]])
    save_random_weights(larger := tmp_path / "mini.h5", read_model("mini"), classes)
    words, good = ["eval", "--cpu", "--data", tiny_set, "--weights"], tiny_run / "last.h5"
    assert "different classes (8 and 8; only the first has 'cat')" in refusal(*words, other)
    assert "cannot be averaged" in refusal(*words, good, "--weights", other)
    assert "net takes 64-pixel images" in refusal(*words, larger)
    assert "Choose from: train, val" in refusal(*words, good, "--split", "test")
    assert "End it in .csv" in refusal(*words, good, "--predictions", good)
    assert "not one of" in refusal(*words, good, "--crops", 5)


def test_slips_in_paths_are_named_before_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.csv").mkdir()
    assert "it is a folder" in refusal("eval", "--per-class", "folder.csv")
    assert "would both write" in refusal("eval", "--per-class", "a.csv", "--predictions", tmp_path / "a.csv")
    assert f"no folder.csv{os.sep}best.h5 or folder.csv{os.sep}last.h5" in refusal("export", "--weights", "folder.csv")
    assert "`alexnet-cupy import` converts" in refusal("export", "--weights", "net.safetensors")
