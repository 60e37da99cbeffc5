import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import ROOT, metrics, refusal, succeed, train_words
from tests.conftest import SIMULATED
from tests.marks import posix_only
from tests.nets import TINY, TINY_FILE, assert_close
from tests.outside_data import OUTSIDE_DATA

DRAWS_CURVES = True

IMAGENETTE = OUTSIDE_DATA / "imagenette.tar.gz"


@pytest.mark.gpu
def test_the_three_commands_with_the_full_network(tmp_path):
    """On real photos where they are at hand, else on drawn ones."""
    if IMAGENETTE.exists():
        with tarfile.open(IMAGENETTE) as archive:
            archive.extractall(tmp_path, filter="data")
        for folder in (photos := tmp_path / "imagenette").glob("*/*"):
            for spare in sorted(folder.iterdir())[2:]:
                spare.unlink()
    else:
        draw_photos(photos := tmp_path / "photos", 64, train=3, val=1)

    def command(*words):
        program = ["-m", "tests.gpusim"] if SIMULATED else ["-m", "alexnet_cupy.cli"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        result = subprocess.run(
            [sys.executable, *program, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stderr

    def train(run, *flags):
        ids = ("0", "1" if SIMULATED else "0")
        log = command("train", "--gpus", *ids, "--steps", "2", "--batch-size", "4", "--run", run, *flags)
        assert "Training alexnet on GPU 0" in log
        assert (log.count("Warning"), "photos are too few" in log) == (1, True)
        return log, read_weights(tmp_path / run / "last.h5", with_momentum=True)

    command("prepare", "--imagenet", photos, "--raw")
    log, cached = train("run")
    command("dump-filters", "conv1")
    assert "The cache will hold all" in log
    assert (cached.step, cached.settings.precision) == (2, "bf16")
    assert 1 < cached.state.current.scores.mean_loss < 10
    assert all(arrays["weight"].any() for arrays in cached.momentum.values())
    assert Image.open(tmp_path / "conv1.png").mode == "RGB"

    log, raw = train("raw", "--no-cache")
    assert "fed by the set's raw pixels" in log
    assert_close(raw.momentum, cached.momentum, 0)
    log, streamed = train("dali", "--cache-gb", "0.0025", "--loader", "dali")
    assert re.search(r"fed by DALI\. The cache will hold .*%.*, each on one GPU", log)
    assert streamed.state.current.scores.mean_loss == pytest.approx(cached.state.current.scores.mean_loss, rel=0.01)


def test_it_learns_and_fills_the_run_folder(tiny_set, tmp_path):
    result = succeed(*train_words(tiny_set, tmp_path, "--epochs", 12, "--schedule", "constant", "--without", "crops"))
    assert "on the CPU" in result.stderr
    assert {"last.h5", "best.h5", "metrics.jsonl", "curves.png"} <= {path.name for path in tmp_path.iterdir()}
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == list(range(5, 61, 5))
    assert lines[-1]["train_loss"] < 0.75 * lines[0]["train_loss"]
    best = min(reversed(lines), key=lambda line: line["val_top1_error"])
    assert read_weights(tmp_path / "best.h5").step == best["step"]
    assert f"epoch {best['epoch']}, validation error {best['val_top1_error']:.1%}" in result.stdout


@pytest.mark.parametrize("loader", ["pillow", "dali"])
def test_validation_counts_each_image_once(loader, tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 2, "--batch-size", 7, "--loader", loader, "--no-cache"))
    file, split = read_weights(tmp_path / "last.h5"), open_split(tiny_set, "val")
    network = Network(file.model, 8, file.mean, choose_devices(cpu=True), len(split), learning=False)
    network.assign(file.weights)
    squares = np.stack([split.image(i) for i in range(len(split))])
    network.infer(PixelBatch(split.labels, Augmentations.central(len(split), 28, 24), squares))
    (scores,), line = network.collect(), metrics(tmp_path)[-1]
    assert (line["val_top1_error"], line["val_top5_error"]) == (scores.top1_error, scores.top5_error)
    assert line["val_loss"] == pytest.approx(scores.mean_loss, rel=1e-5)


@pytest.mark.parametrize(("batch_size", "divisor"), [(13, 13), (39, 39), (64, 40)])
def test_every_image_has_the_same_weight(batch_size, divisor, tiny_set, tmp_path):
    """With no weights to speak of every class gets 1/8, so a balanced epoch's pushes on the biases cancel.

    Only if every image pushes as hard, that is: here the last batch has one image, or the set is one short batch.
    """
    (model := tmp_path / "flat.toml").write_text(
        "input = { size = 28, crop = 2, mean = [0, 0, 0], scale = 1e-3 }\n"
        'layers = [{ type = "dense", name = "fc", activation = "none", weight_std = 1e-20 }]\n'
        'training = { momentum = 0, crops = false, lighting = "none", epochs = 1, schedule = "constant" }'
    )
    succeed(*train_words(tiny_set, tmp_path, "--model", model, "--batch-size", batch_size, "--lr", 1e-6))
    split, found = open_split(tiny_set, "train"), read_weights(tmp_path / "last.h5").weights["fc"]
    crops = np.array([split.image(i)[13:15, 13:15].transpose(2, 0, 1).ravel() * 1e-3 for i in range(40)])
    assert_close(found["weight"], 1e-6 * (np.eye(8)[split.labels] - 1 / 8).T @ crops / divisor, 1e-4)
    assert np.abs(found["bias"]).max() < 1e-6 / divisor / 1000
    assert metrics(tmp_path)[0]["train_loss"] == pytest.approx(np.log(8))


def test_steps_0_saves_the_initial_weights(tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--steps", 0, "--seed", 3))
    assert_close(read_weights(tmp_path / "last.h5").weights, initial_weights(TINY, 8, 3), 0)


@pytest.mark.parametrize(
    "ids", [["--gpus", "0", "1"], ["--gpus", "0,1"], ["--gpus=0", "1"], ["--gpus", "0,", "1"], ["--gpus", "0 1"]]
)
def test_ways_to_write_gpu_ids(ids, tiny_set, tmp_path, machine):
    succeed("train", *ids, "--steps", 0, "--data", tiny_set, "--run", tmp_path, "--model", TINY_FILE)
    assert read_weights(tmp_path / "last.h5").settings.devices == "GPU 0 and GPU 1"


@pytest.mark.parametrize(("cards", "place"), [(2, "on GPU 0 (simulated) in bf16"), (0, "on the CPU")])
def test_with_no_device_flag_it_chooses_and_says_so(cards, place, tiny_set, tmp_path, machine):
    machine.hardware.gpus = cards
    assert place in succeed("train", "--steps", 0, "--data", tiny_set, "--run", tmp_path, "--model", TINY_FILE).stderr


@pytest.mark.parametrize(
    ("flags", "hardware", "cause"),
    [
        (["--data", "nowhere"], {}, "nowhere"),
        (["--model", "resnet"], {}, "The presets are alexnet, "),
        (["--model", "mini"], {}, "net takes 64-pixel images"),
        (["--lr", "nan"], {}, "nan is not a number"),
        (["--precision", "bf16"], {}, "The CPU computes in fp32"),
        (["--gpus", 0, "--cpu"], {}, "contradict"),
        (["--gpus", "first"], {}, "not a list of GPU ids"),
        (["--gpus", 0, 5], {}, "There is no GPU 5. Choose from: 0, 1"),
        (["--gpus", 0, 1], {"gpus": 1}, "--gpus 0 0"),
        (["--gpus", 0, 1, 0], {}, "3 GPUs do not make pairs"),
        (["--gpus", 0], {"gpus": 0}, "no NVIDIA driver"),
        (["--gpus", 0], {"driver_version": 11080}, "the driver supports only 11.8"),
        (["--gpus", 0], {"memory_bytes": 1 << 20}, "is out of memory"),
    ],
)
def test_bad_input_gets_one_line(flags, hardware, cause, tiny_set, tmp_path, machine):
    machine.reset(**hardware)
    assert cause in refusal(*train_words(tiny_set, tmp_path, *flags))
    assert not list(tmp_path.glob("*.h5"))


def test_too_little_host_memory(tiny_set, tmp_path, monkeypatch):
    import psutil

    scarce = psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    assert "Lower --batch-size" in refusal(*train_words(tiny_set, tmp_path))


def test_without_cupy_the_extra_is_named(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "alexnet_cupy.backends.cuda.device", raising=False)
    assert 'cupy cannot be imported. In the project folder run: pip install -e ".[cuda12]"' in refusal(
        *train_words(tiny_set, tmp_path, "--gpus", 0)
    )


def test_a_run_folder_that_is_a_file(tiny_set, tmp_path):
    (tmp_path / "taken").write_text("mine")
    assert "Choose another --run" in refusal(*train_words(tiny_set, tmp_path / "taken"))
    assert (tmp_path / "taken").read_text(encoding="utf-8") == "mine"


@posix_only
def test_names_stay_text(tiny_set, tmp_path):
    photos, name = (shutil.copytree(tiny_set.parent / "photos", tmp_path / "photos"), "\x1b[2J[bold]$\\frac{$ é猫")
    for split in photos.iterdir():
        (split / "disc").rename(split / name)
    (model := tmp_path / "model.toml").write_text(
        f"name = {json.dumps(name[:-2])}\n{TINY_FILE.read_text(encoding='utf-8')}", encoding="utf-8"
    )
    succeed("prepare", "--imagenet", photos, "--out", tmp_path / "set", "--size", 28, "--workers", 1)
    result = succeed(*train_words(tmp_path / "set", tmp_path / "run", "--epochs", 1, "--model", model))
    assert name in read_weights(tmp_path / "run/last.h5").classes
    for text in (result.stderr, succeed("info", tmp_path / "set").stdout, succeed("info", tmp_path / "run").stdout):
        assert "\\x1b[2J[bold]$\\frac{$" in text
        assert "\x1b" not in text


def test_of_equal_epochs_the_latest_is_best(tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 2, "--lr", 1e-20))
    first, second = metrics(tmp_path)
    assert first["val_top1_error"] == second["val_top1_error"]
    assert read_weights(tmp_path / "best.h5").step == second["step"]
