import json
import re
import shutil
from types import SimpleNamespace

import onnx
import psutil
import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines.preparing.synthetic import draw_photos
from tests.commands import refusal, succeed
from tests.interchange.model_zoo import convolutions_alone
from tests.nets import TINY, TINY_MODERN, assert_close, save_random_weights
from tests.outside_data import unpack_outside

ADAPT = ["adapt", "--cpu", "--weights", "net.h5", "--data"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random_weights(tmp_path / "net.h5", TINY, 3)


def test_thirty_photos_a_class_give_84_percent(tmp_path):
    onnx.save(convolutions_alone(classes=8), "convolutions.onnx")
    for folder in unpack_outside("imagenette.tar.gz", tmp_path).glob("imagenette/*/*"):
        for photo in sorted(folder.iterdir())[30:]:
            photo.unlink()
    succeed("import", "convolutions.onnx", "--preprocessing", "caffe", "--out", "convolutions.h5")
    succeed("adapt", "--cpu", "--weights", "convolutions.h5", "--data", "imagenette/train")
    report = json.loads(succeed("eval", "--cpu", "--data", "imagenette/val", "--json").stdout)
    assert report["images"] == 300
    assert report["top1_error"] <= 0.16


@pytest.mark.parametrize("model", [TINY, TINY_MODERN], ids=["after dropout", "on maps"])
def test_only_the_last_layer_is_new_and_eval_agrees(model, tiny_set, tmp_path):
    donor = save_random_weights(tmp_path / "net.h5", model, 3)
    said = succeed(*ADAPT, tiny_set).stdout
    adapted = read_weights(tmp_path / "run/best.h5")
    assert adapted.weights.pop("fc8")["bias"].shape == (8,)
    assert_close(adapted.weights, {name: donor.weights[name] for name in adapted.weights}, 0)
    error = json.loads(succeed("eval", "--cpu", "--data", tiny_set, "--json").stdout)["top1_error"]
    assert f"validation error {error:.1%}" in said
    assert f"adapted from net.h5 to 40 images; validation error {error:.1%}" in succeed("info", "run").stdout


def test_two_cards_fit_what_the_cpu_does(tiny_set, tmp_path, gpus):
    succeed(*ADAPT, tiny_set)
    succeed("adapt", "--gpus", *gpus, "--batch-size", 32, "--weights", "net.h5", "--data", tiny_set, "--run", "cards")
    assert_close(*(read_weights(tmp_path / run / "best.h5").weights for run in ("cards", "run")), 1e-3)


def test_it_replaces_only_its_own_work_on_the_same_classes(tiny_set, tiny_run, tmp_path):
    draw_photos(tmp_path / "photos", 28, train=4, val=0)
    shutil.move("photos/train/disc", "disc")
    succeed(*ADAPT, "photos/train")
    assert "was trained on most of these photos" in succeed("eval", "--cpu", "--data", "photos/train").stderr
    shutil.move("disc", "photos/train/disc")
    succeed(*ADAPT, "photos/train")
    shutil.rmtree("photos/train/stripes")
    assert "knows classes that these photos lack: stripes" in refusal(*ADAPT, "photos/train")
    assert len(read_weights(tmp_path / "run/best.h5").classes) == 8
    shutil.copy(tiny_run / "best.h5", "run")
    assert "holds trained weights" in refusal(*ADAPT, tiny_set)


def test_it_says_what_its_error_does_not_show(tmp_path):
    draw_photos(tmp_path / "photos", 28, train=12, val=0)
    for photo in sorted((tmp_path / "photos/train/disc").iterdir())[1:]:
        photo.unlink()
    result = succeed(*ADAPT, "photos/train")
    assert "learn well from: disc (1). Add more" in result.stderr
    assert "No validation photo is of disc, so" in result.stderr
    error, low, high = map(float, re.search(r"error (.+?)%.*may be (\d+)% to (\d+)%", result.stdout, re.S).groups())
    assert low <= error <= high > low + 30  # of seven photos
    assert "is from `adapt`" in refusal("compare", "run")

    held_out = ["eval", "--cpu", "--data", "photos/train", "--split", "val"]
    assert "learnt from other photos" not in succeed(*held_out).stderr
    min((tmp_path / "photos/train/stripes").iterdir()).unlink()
    assert "learnt from other photos" in succeed(*held_out).stderr


def test_bad_input(tiny_set, tmp_path, monkeypatch):
    assert "There is no folder 'nowhere'" in refusal("adapt", "--cpu", "--data", "nowhere")
    draw_photos(tmp_path / "photos", 28, train=4, val=0)
    shutil.copytree("photos/train/disc", "one/disc")
    assert "a single class" in refusal(*ADAPT, "one")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    assert "GB of memory" in refusal(*ADAPT, tiny_set)
    assert not (tmp_path / "run").exists()
