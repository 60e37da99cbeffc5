"""Every release opens the weights, models and commands of every earlier one. Never make these files again."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import alexnet_cupy
import alexnet_cupy.pipelines
from alexnet_cupy.backends.choice import choose_devices
from alexnet_cupy.batch import PixelBatch, Views
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.network.network import Network
from tests.commands import metrics, succeed

VERSION_1 = Path(__file__).parent / "released" / "v1"

DEVICE_FLAGS = "--gpus --cpu --batch-size"
FEED_FLAGS = "--loader --workers --hw-decoder-load"
FLAGS = {
    "prepare": "--imagenet --download --out --size --labels --val-fraction --workers",
    "train": f"--data --run --model {DEVICE_FLAGS} --epochs --lr --schedule --seed --steps --without --activation "
    f"--precision {FEED_FLAGS} --init --freeze --tensorboard --gpus-per-replica --warmup",
    "eval": f"--weights --crops --data --split --per-class --predictions --json {DEVICE_FLAGS}",
    "predict": f"--weights --crops --top --figure --json {DEVICE_FLAGS}",
    "neighbours": f"--weights --data --top --codes --index --figure --json {DEVICE_FLAGS}",
    "compare": "--out",
    "import": "--out --classes",
    "export": "--weights --out",
    "dump-filters": "--weights --out",
    "demo": DEVICE_FLAGS,
    "info": "",
    "check": f"{DEVICE_FLAGS} --model --precision",
    "bench": f"{DEVICE_FLAGS} --model --precision --data {FEED_FLAGS} --json",
}


def test_version_1_weights_open_whole():
    file = read_weights(VERSION_1 / "weights.h5", with_momentum=True)
    assert (file.step, file.model) == (4, read_model(str(VERSION_1 / "model.toml")))
    assert (file.classes[1], file.class_names[1]) == ("n01751748", "sea snake")
    assert (file.settings.epochs, file.state.schedule.milestones, file.state.best_step) == (3, [4], 4)
    arrays = b"".join(a.tobytes() for group in (file.weights, file.momentum) for a in by_full_name(group).values())
    assert hashlib.sha256(arrays).hexdigest() == "31fc24a9b661803de2cf2749abdc920cdd5a346b9d76b2e1043a189cea5164b4"


def test_they_still_compute_what_they_did():
    file, split = (
        read_weights(VERSION_1 / "weights.h5"),
        alexnet_cupy.pipelines.open_split(VERSION_1 / "prepared", "val"),
    )
    network = Network(file.model, 3, file.mean, choose_devices(cpu=True), 6, learning=False)
    network.assign(file.weights)
    network.infer(PixelBatch(split.labels, Views.central(6, 16, 14), np.stack([split.image(i) for i in range(6)])))
    assert network.collect()[0].mean_loss == pytest.approx(file.state.history[-1].val_loss, rel=1e-3)


def test_and_their_run_continues(tmp_path):
    shutil.copy(VERSION_1 / "weights.h5", tmp_path / "last.h5")
    succeed("train", "--cpu", "--data", VERSION_1 / "prepared", "--model", VERSION_1 / "model.toml", "--run", tmp_path)
    assert [(line["step"], line["lr"]) for line in metrics(tmp_path)] == [(2, 0.01), (4, 0.01), (6, 0.001)]


@pytest.mark.parametrize("command", FLAGS)
def test_released_flags_remain(command):
    assert set(FLAGS[command].split()) <= set(succeed(command, "--help").stdout.split())


def test_released_names_remain():
    assert {"AlexNetError", "Model", "load"} <= set(alexnet_cupy.__all__)
    assert {"open_split"} <= set(alexnet_cupy.pipelines.__all__)
