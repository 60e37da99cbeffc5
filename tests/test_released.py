"""Every release opens the weights, models and commands of every earlier one. Never make these files again."""

import hashlib
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import alexnet_cupy
import alexnet_cupy.pipelines
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.training.filter_history import read_filter_history
from tests.commands import metrics, succeed

VERSION_1 = Path(__file__).parent / "released" / "v1"
BATCH_NORM = VERSION_1 / "batch-norm"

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


def digest(*groups):
    arrays = (array for group in groups for array in by_full_name(group).values())
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def first_prediction(weights):
    image = alexnet_cupy.pipelines.open_split(VERSION_1 / "prepared", "val").image(0)
    return alexnet_cupy.load(weights, "cpu").predict([image])[0].tolist()


def test_version_1_weights_open_whole():
    file = read_weights(VERSION_1 / "weights.h5", with_momentum=True)
    assert (file.step, file.model) == (4, read_model(str(VERSION_1 / "model.toml")))
    assert (file.classes[1], file.class_names[1]) == ("n01751748", "sea snake")
    assert (file.settings.epochs, file.state.schedule.milestones, file.state.best_step) == (3, [4], 4)
    assert digest(file.weights, file.momentum) == "31fc24a9b661803de2cf2749abdc920cdd5a346b9d76b2e1043a189cea5164b4"


def test_they_still_compute_what_they_did():
    file, split = (
        read_weights(VERSION_1 / "weights.h5"),
        alexnet_cupy.pipelines.open_split(VERSION_1 / "prepared", "val"),
    )
    network = Network(file.model, 3, file.mean, choose_devices(cpu=True), 6, learning=False)
    network.assign(file.weights)
    network.infer(
        PixelBatch(split.labels, Augmentations.central(6, 16, 14), np.stack([split.image(i) for i in range(6)]))
    )
    assert network.collect()[0].mean_loss == pytest.approx(file.state.history[-1].val_loss, rel=1e-3)


def test_and_their_run_continues(tmp_path):
    shutil.copy(VERSION_1 / "weights.h5", tmp_path / "last.h5")
    succeed("train", "--cpu", "--data", VERSION_1 / "prepared", "--model", VERSION_1 / "model.toml", "--run", tmp_path)
    assert [(line["step"], line["lr"]) for line in metrics(tmp_path)] == [(2, 0.01), (4, 0.01), (6, 0.001)]


def test_batch_normalisation_opens_whole():
    file = read_weights(BATCH_NORM / "last.h5", with_momentum=True)
    assert (file.step, file.model) == (3, read_model(str(BATCH_NORM / "model.toml")))
    assert digest(file.weights, file.momentum) == "aa7be16d207d6cdba4bcb12c21fe2bb2cac01f3a61fecab6b62825c5de6a11e9"
    assert first_prediction(BATCH_NORM / "last.h5") == pytest.approx([0.4176946, 0.3810973, 0.2012082], rel=1e-4)


def test_its_run_continues_with_its_filter_history(tmp_path):
    run = shutil.copytree(BATCH_NORM, tmp_path / "run")
    succeed("train", "--cpu", "--data", VERSION_1 / "prepared", "--model", run / "model.toml", "--run", run)
    last = metrics(run)[-1]
    assert (last["step"], last["lr"], last["val_loss"]) == pytest.approx((4, 0.01464466, 1.03766), rel=1e-4)
    history = read_filter_history(run, read_weights(run / "last.h5"))
    assert list(history) == [0, 1, 2, 3, 4]
    released = {str(epoch): history[epoch] for epoch in range(4)}
    assert digest({"conv1": released}) == "91bebe963821e26b907f96ff48a9bb6e59383a30bd2ffb76fa451f788ea319ed"


def test_an_adapted_net_opens_whole():
    file = read_weights(VERSION_1 / "adapted.h5")
    assert file.trained_on == alexnet_cupy.pipelines.open_split(VERSION_1 / "prepared", "val").fingerprint
    made = file.adaptation
    assert (made.train_images, made.origin, made.penalty, made.val_top1_error) == (6, "run/last.h5", 0.01, 0)
    assert digest(file.weights) == "b3a4f2279469661b354cc5f2f64313299571df2702cbb9eca7c621eadda3802c"
    assert first_prediction(VERSION_1 / "adapted.h5") == pytest.approx([0.0637107, 0.8853479, 0.0509415], rel=1e-4)


@pytest.mark.parametrize(
    ("weights", "made_from"),
    [
        ("weights.h5", b"f1e576feee7fc27cb2af1e1262be7b8d517437446ef10ad4c1f892745afdc8a3"),
        ("batch-norm/last.h5", b"e7121c48ba3ed0209684edd6f1ea0e2eb1532a5f2b02a46f4e41997853bcd597"),
    ],
)
def test_a_released_search_index_stays_valid(weights, made_from, tmp_path):
    """With another digest, every stored index would be built again."""
    Image.new("RGB", (16, 16)).save(photo := tmp_path / "a.png")
    files = ("--weights", VERSION_1 / weights, "--data", VERSION_1 / "prepared", "--index", tmp_path / "index.h5")
    succeed("neighbours", photo, "--cpu", *files)
    with h5py.File(tmp_path / "index.h5") as index:
        assert index.attrs["made_from"] == made_from


@pytest.mark.parametrize("command", FLAGS)
def test_released_flags_remain(command):
    assert set(FLAGS[command].split()) <= set(succeed(command, "--help").stdout.split())


def test_released_names_remain():
    assert {"AlexNetError", "Model", "load"} <= set(alexnet_cupy.__all__)
    assert {"open_split"} <= set(alexnet_cupy.pipelines.__all__)
