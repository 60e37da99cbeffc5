import json
import re
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from PIL import Image, ImageDraw
from scipy.stats import binomtest

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import metrics, refusal, succeed, train_words
from tests.interchange.model_zoo import convolutions_alone
from tests.nets import TINY, TINY_MODERN, assert_close, save_random_weights
from tests.outside_data import unpack_outside
from tests.pipelines.photos import encode, lines, scene, write_tree

ADAPT = ["adapt", "--cpu", "--weights", "net.h5", "--data"]
FINE_TUNING = ["--init", "run/best.h5", "--freeze", "conv5", "--epochs", 3, "--run", "tuned"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random_weights(tmp_path / "net.h5", TINY, 3)


def test_thirty_photos_a_class_give_84_percent_as_reported_and_fine_tuning_keeps_that(tmp_path):
    onnx.save(convolutions_alone(classes=8), "convolutions.onnx")
    for folder in unpack_outside("imagenette.tar.gz", tmp_path).glob("imagenette/*/*"):
        for photo in sorted(folder.iterdir())[30:]:
            photo.unlink()
    succeed("import", "convolutions.onnx", "--preprocessing", "caffe", "--out", "convolutions.h5")
    said = succeed("adapt", "--cpu", "--weights", "convolutions.h5", "--data", "imagenette/train").stdout
    report = json.loads(succeed("eval", "--cpu", "--data", "imagenette/val", "--json").stdout)
    assert report["images"] == 300
    assert report["top1_error"] <= 0.16
    low, high = map(int, re.search(r"on 300 photos \(95% interval (\d+)% to (\d+)%", said, re.S).groups())
    assert high - 10 < low <= 100 * report["top1_error"] <= high
    assert read_weights(tmp_path / "run/best.h5").model.training.mirrors

    succeed("train", "--cpu", "--data", "imagenette/train", *FINE_TUNING)
    tuned = json.loads(
        succeed("eval", "--cpu", "--weights", "tuned/last.h5", "--data", "imagenette/val", "--json").stdout
    )
    assert tuned["top1_error"] <= report["top1_error"] + 0.02


@pytest.mark.parametrize("model", [TINY, TINY_MODERN], ids=["after dropout", "on maps"])
def test_only_the_last_layer_is_new_and_eval_agrees(model, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("alexnet_cupy.pipelines.jobs.adapt.ROUGH_BELOW", 16)
    pretrained = save_random_weights(tmp_path / "net.h5", model, 3)
    said = succeed(*ADAPT, tiny_set).stdout
    adapted = read_weights(tmp_path / "run/best.h5")
    assert adapted.weights.pop("fc8")["bias"].shape == (8,)
    assert_close(adapted.weights, {name: pretrained.weights[name] for name in adapted.weights}, 0)
    error = json.loads(succeed("eval", "--cpu", "--data", tiny_set, "--json").stdout)["top1_error"]
    assert f"On the validation photos alone it is {error:.1%} on 16 photos" in said
    overall = re.search(r"cross-validation error (.*?\))", said)[1]
    assert f"pretrained net.h5 to 40 images\ncross-validation error: {overall}" in succeed("info", "run").stdout


@pytest.mark.parametrize(("model", "layer"), [(TINY, "conv1"), (TINY, "norm1"), (TINY, "fc6"), (TINY_MODERN, "conv2")])
def test_an_earlier_layer_gives_a_net_that_every_command_can_use(model, layer, tiny_set, tmp_path, monkeypatch, gpus):
    monkeypatch.setattr("alexnet_cupy.inference.surgery.PROBE_FEATURES", 300)
    monkeypatch.setattr("alexnet_cupy.pipelines.jobs.adapt.ROUGH_BELOW", 1)
    save_random_weights(tmp_path / "net.h5", model, 3)
    said = succeed(*ADAPT, tiny_set, "--layer", layer).stdout
    Image.fromarray(open_split(tiny_set, "val").image(0)).save("photo.png")
    probe, whole = load("run/best.h5", "cpu"), load("net.h5", "cpu")
    assert probe.layer_names[-2:] == [layer.replace("norm", "conv"), whole.layer_names[-1]]
    assert_close(probe.activations("photo.png", layer), whole.activations("photo.png", layer), 0)
    assert 50 < probe.features("photo.png").size <= 300

    error = json.loads(succeed("eval", "--gpus", *gpus, "--data", tiny_set, "--json").stdout)["top1_error"]
    assert f"validation photos alone it is {error:.1%}" in said
    succeed("export")
    succeed("import", "model.onnx", "--out", "back.h5")
    assert_close(load("back.h5", "cpu").predict("photo.png"), probe.predict("photo.png"), 0)
    assert f"up to {layer}" in succeed("info", "run/best.h5").stdout
    succeed("train", "--cpu", "--data", tiny_set, "--init", "run/best.h5", "--epochs", 1, "--run", "tuned")
    if layer == "conv1":
        succeed("neighbours", "photo.png", "--cpu", "--data", tiny_set)
        succeed("report", "run", "--cpu", "--data", tiny_set)
        assert "is the layer that is replaced" in refusal(*ADAPT, tiny_set, "--layer", "fc8")
        assert "Choose from: conv1, norm1," in refusal(*ADAPT, tiny_set, "--layer", "conv9")


def test_two_cards_fit_what_the_cpu_does(tiny_set, tmp_path, gpus):
    succeed(*ADAPT, tiny_set)
    succeed("adapt", "--gpus", *gpus, "--batch-size", 32, "--weights", "net.h5", "--data", tiny_set, "--run", "cards")
    assert_close(*(read_weights(tmp_path / run / "best.h5").weights for run in ("cards", "run")), 1e-3)


def test_it_replaces_only_its_own_work_on_the_same_classes(tiny_set, tiny_run, tmp_path):
    draw_photos(tmp_path / "photos", 28, train=4, val=0)
    shutil.move("photos/train/disc", "disc")
    succeed(*ADAPT, "photos/train")
    shutil.move("disc", "photos/train/disc")
    succeed(*ADAPT, "photos/train")
    shutil.rmtree("photos/train/stripes")
    assert "knows classes that these photos lack: stripes" in refusal(*ADAPT, "photos/train")
    assert len(read_weights(tmp_path / "run/best.h5").classes) == 8
    shutil.copy(tiny_run / "best.h5", "run")
    assert "holds trained weights" in refusal(*ADAPT, tiny_set)


def class_rows(said):
    """Photos, wrong ones and the interval."""
    rows = re.findall(r"^(\w+) +(\d+) +(\d+) +\S+% +(\d+)% to (\d+)%$", said, re.M)
    return {name: tuple(map(int, numbers)) for name, *numbers in rows}


def test_every_photo_counts_towards_the_error_and_each_class_has_its_interval(tmp_path):
    draw_photos(tmp_path / "photos", 28, train=12, val=0)
    for photo in sorted((tmp_path / "photos/train/disc").iterdir())[1:]:
        photo.unlink()
    result = succeed(*ADAPT, "photos/train")
    assert "learn well from: disc (1). Add more" in result.stderr
    assert re.search(r"^disc +0 +- +- +-$", result.stdout, re.M)  # its only photo cannot be left out
    rows = class_rows(result.stdout)
    assert len(rows) == 7
    for photos, wrong, *interval in rows.values():
        assert (photos, interval) == (12, [round(100 * end) for end in binomtest(wrong, 12).proportion_ci()])
    assert f"error {sum(row[1] for row in rows.values()) / 84:.1%} on 84 photos" in result.stdout
    assert f"error {succeed('compare', 'run').stdout.splitlines()[1].split()[1]} on 84" in result.stdout


@pytest.mark.parametrize("kind", ["copies", "resized", "subjects"])
def test_related_photos_are_left_out_together(kind, tmp_path):
    """There is nothing to learn here, except each scene by heart."""
    table = ["file,label,patient"]
    for number, copy in product(range(40), range(3)):
        image, label = scene(number), "ab"[number % 2]
        if kind != "copies":
            image = (
                image.resize((96 - 9 * copy,) * 2) if kind == "resized" else image.point(lambda v, n=copy: v - 15 * n)
            )
        write_tree(tmp_path, {f"photos/{label}/{number}-{copy}.jpg": encode(image)})
        table.append(f"{label}/{number}-{copy}.jpg,{label},p{number}")
    if kind == "subjects":
        write_tree(tmp_path, {"photos/labels.csv": lines(table)})
    rows = class_rows(succeed(*ADAPT, "photos").stdout).values()
    assert sum(row[0] for row in rows) == 120
    assert sum(row[1] for row in rows) > 30
    assert all(high - low > 35 for *_, low, high in rows)  # as for 20 photos, not 60


def draw_arrows(folder, seeds):
    for seed in seeds:
        image, (x, y) = scene(seed).point(lambda v: v // 3), np.random.default_rng(seed).integers(42, 54, 2).tolist()
        way = (1, -1)[seed % 2]
        ImageDraw.Draw(image).polygon([(x + 35 * way, y), (x - 30 * way, y - 30), (x - 30 * way, y + 30)], "white")
        write_tree(folder, {f"{('right', 'left')[seed % 2]}/{seed}.jpg": encode(image)})


def test_left_is_told_from_right_by_adapt_ten_crops_and_fine_tuning(tmp_path):
    draw_arrows(tmp_path / "photos", range(60))
    draw_arrows(tmp_path / "new", range(100, 140))
    assert "Mirror images would confuse" in succeed(*ADAPT, "photos").stderr
    succeed("train", "--cpu", "--data", "photos", "--init", "run/best.h5", "--run", "tuned")
    for weights, crops in product(["run/best.h5", "tuned/last.h5"], [1, 10]):
        words = ["eval", "--cpu", "--weights", weights, "--data", "new", "--crops", crops, "--json"]
        assert json.loads(succeed(*words).stdout)["top1_error"] < 0.1


def test_opposite_tilts_get_no_mirrors_even_where_the_fit_could_bear_them(tmp_path):
    onnx.save(convolutions_alone(classes=8), "convolutions.onnx")
    succeed("import", "convolutions.onnx", "--preprocessing", "caffe", "--out", "convolutions.h5")
    random, (y, x) = np.random.default_rng(0), np.mgrid[:224, :224]
    for angle, number in product([45, 135], range(10)):
        along = x * np.cos(np.radians(angle)) + y * np.sin(np.radians(angle))
        grey = 128 + random.uniform(50, 100) * np.sin(2 * np.pi * along / random.uniform(6, 8))
        write_tree(tmp_path, {f"photos/{angle}/{number}.png": encode(Image.fromarray(np.uint8(grey)), "PNG")})
    succeed(*ADAPT, "photos", "--weights", "convolutions.h5", "--layer", "conv1")
    said = succeed("eval", "--cpu", "--data", "photos", "--split", "train", "--crops", 10, "--json").stdout
    assert json.loads(said)["top1_error"] == 0


def test_fine_textures_are_not_taken_for_copies_of_one_grey_photo(tmp_path):
    large = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": 96, "crop": 84})})
    save_random_weights(tmp_path / "net.h5", large, 3)
    for contrast in range(60, 120, 5):
        stripes = np.tile(np.uint8([128 + contrast, 128 - contrast, 128]), (96, 32))
        for name, grey in {"upright": stripes, "level": stripes.T}.items():
            write_tree(tmp_path, {f"photos/{name}/{contrast}.png": encode(Image.fromarray(grey), "PNG")})
    rows = class_rows(succeed(*ADAPT, "photos").stdout).values()
    assert [(photos, wrong, high) for photos, wrong, *_, high in rows] == [(12, 0, 26)] * 2


def test_and_by_training_without_mirrors(tmp_path):
    draw_arrows(tmp_path / "photos/train", range(60))
    draw_arrows(tmp_path / "photos/val", range(100, 140))
    for run, flags in (("with", ["--mirrors"]), ("without", [])):
        succeed(*train_words("photos", run, "--epochs", 12, *flags))
    mirrored, unmirrored = (metrics(tmp_path / run)[-1]["val_top1_error"] for run in ("with", "without"))
    assert unmirrored < 0.1 < 0.25 < mirrored


def test_bad_input(tiny_set, tmp_path, monkeypatch):
    assert "There is no folder 'nowhere'" in refusal("adapt", "--cpu", "--data", "nowhere")
    draw_photos(tmp_path / "photos", 28, train=4, val=0)
    shutil.copytree("photos/train/disc", "one/disc")
    assert "a single class" in refusal(*ADAPT, "one")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    assert "GB of memory" in refusal(*ADAPT, tiny_set)
    assert not (tmp_path / "run").exists()
