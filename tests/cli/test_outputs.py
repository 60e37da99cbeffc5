"""A command replaces only what alexnet-cupy wrote, keeps what it has finished, and writes no private path."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy

from alexnet_cupy.inference.classifier import Ensemble
from tests.commands import ROOT, before_call, refusal, run, succeed, train_words
from tests.marks import posix_only
from tests.pipelines.photos import encode, photo, scene, write_tree

TABLE = b"file,label\r\n0.jpg,cat\r\n"


def strangers(ending):
    return {
        ".csv": TABLE,
        ".jsonl": b'{"epoch":1,"step":5,"loss":0.5}\n',
        ".png": encode(scene(0), "PNG"),
        ".onnx": onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch").SerializeToString(),
        ".safetensors": safetensors.numpy.save({"weight": np.ones(2)}),
    }.get(ending, b"mine")


@pytest.fixture(autouse=True)
def _in_a_folder(tiny_set, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run, "run")
    shutil.copytree(tiny_set, "prepared")
    shutil.copytree(tiny_set.parent / "photos/val", "photos")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval --cpu --per-class labels.csv", "labels.csv"),
        ("eval --cpu --predictions labels.csv", "labels.csv"),
        ("predict photos --cpu --csv labels.csv", "labels.csv"),
        ("export", "model.onnx"),
        ("export --out model.safetensors", "model.safetensors"),
        ("dump-filters conv1", "conv1.png"),
        ("neighbours photos --cpu --index data.h5", "data.h5"),
    ],
)
def test_only_its_own_file_is_replaced(command, name, tmp_path):
    (path := tmp_path / name).write_bytes(theirs := strangers(path.suffix))
    assert f"would replace {name}" in refusal(*command.split())
    assert path.read_bytes() == theirs
    path.unlink()
    succeed(*command.split())
    succeed(*command.split())


@pytest.mark.parametrize("name", ["metrics.jsonl", "curves.png", "filter_history.h5"])
def test_a_new_run_leaves_the_users_files(name, tmp_path):
    write_tree(tmp_path, {f"new/{name}": (theirs := strangers(os.path.splitext(name)[1]))})  # noqa: PTH122
    assert f"would replace new{os.sep}{name}" in refusal(*train_words("prepared", "new", "--epochs", 1))
    assert (tmp_path / "new" / name).read_bytes() == theirs
    shutil.copy(f"run/{name}", "new")  # as after deleting a run's weights
    succeed(*train_words("prepared", "new", "--epochs", 1))


@pytest.mark.parametrize("name", ["skipped.csv", "copies.csv"])
def test_prepare_neither_deletes_nor_replaces_the_users_table(name, tmp_path):
    write_tree(tmp_path, {"a": {name: TABLE}, "b": {name: TABLE}})
    succeed("prepare", "--imagenet", "photos", "--size", 8, "--out", "a")
    write_tree(tmp_path / "photos", {"disc/bad.jpg": "x", "disc/same.jpg": photo(0), "ring/same.jpg": photo(0)})
    assert f"would replace b{os.sep}{name}" in refusal("prepare", "--imagenet", "photos", "--size", 8, "--out", "b")
    assert {(tmp_path / out / name).read_bytes() for out in "ab"} == {TABLE}


def files_in(path):
    with path.open() as stream:
        return [row["file"] for row in csv.DictReader(stream) if row["probability5"]]


def test_an_interrupted_predict_keeps_its_finished_rows_and_showed_progress(tmp_path, monkeypatch):
    words = ["predict", "photos", "--cpu", "--batch-size", 5, "--csv", "a.csv", "--json"]
    succeed(*words)
    everything = files_in(tmp_path / "a.csv")
    monkeypatch.setattr("alexnet_cupy.console.SECONDS_BETWEEN_LOG_LINES", 0)
    before_call(monkeypatch, Ensemble, "probabilities", 3, lambda: signal.default_int_handler(signal.SIGINT, None))
    result = run(*words)
    assert result.exit_code != 0
    assert "Classifying 10/16" in result.stderr
    assert files_in(tmp_path / "a.csv") == everything[:10]


@posix_only
def test_and_so_does_one_that_is_killed(tmp_path):
    os.mkfifo("never.jpg")
    words = [sys.executable, "-m", "alexnet_cupy.cli", "predict", "photos", "never.jpg", "--cpu", "--csv", "a.csv"]
    with (
        subprocess.Popen(words, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=subprocess.DEVNULL) as process,
        (tmp_path / "never.jpg").open("w"),  # which returns once the command has come to it
    ):
        process.kill()
    assert len(files_in(tmp_path / "a.csv")) == 16


def test_weights_and_reports_hold_no_absolute_path(tiny_run, tmp_path):
    home = tmp_path / "home-of-someone"
    photos, pretrained = shutil.move("photos", home / "photos"), shutil.move("run", home / "old/run") / "best.h5"
    succeed("adapt", "--cpu", "--data", photos, "--weights", pretrained, "--run", home / "new/run")
    succeed("train", "--cpu", "--data", photos, "--init", pretrained, "--epochs", 1, "--run", home / "tuned")
    with h5py.File(shutil.copytree(home / "tuned", home / "earlier") / "last.h5", "r+") as file:
        file.attrs["settings"] = json.dumps(json.loads(file.attrs["settings"]) | {"init": str(pretrained)})
    (home / "earlier/best.h5").write_bytes(b"damaged")
    succeed(
        "report", *(home / folder for folder in ("old/run", "new/run", "tuned", "earlier")), "--cpu", "--data", photos
    )

    for path in (tmp_path / "report.html", *home.glob("tuned/*"), *home.glob("new/run/*")):
        assert b"home-of" not in path.read_bytes(), path
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"old{os.sep}run, new{os.sep}run, tuned, earlier" in page
    assert "<code>disc/<wbr>000" in page


def test_two_pretrained_nets_of_one_name_are_told_apart_also_in_a_run_that_stored_the_path(tmp_path):
    shutil.copytree("run", "other")
    words = ["train", "--cpu", "--run", "tuned", "--epochs", 2, "--init"]
    succeed(*words, "run/best.h5", "--steps", 1)
    assert "by another path" in refusal(*words, "other/best.h5")
    with h5py.File("tuned/last.h5", "r+") as file:
        file.attrs["settings"] = json.dumps(
            json.loads(file.attrs["settings"]) | {"init": "run/best.h5", "init_key": None}
        )
    assert "by another path" in refusal(*words, "other/best.h5")
    succeed(*words, "run/best.h5")
