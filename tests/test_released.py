"""Every release opens the weights, models and commands of every earlier one. Never make these files again."""

import hashlib
import json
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
from tests.commands import metrics, refusal, succeed

VERSION_1 = Path(__file__).parent / "released" / "v1"
BATCH_NORM, DEEP, ON_PHOTOS = VERSION_1 / "batch-norm", VERSION_1 / "deep", VERSION_1 / "on-photos"

DEVICE_FLAGS = "--gpus --cpu --batch-size"
FEED_FLAGS = "--loader --workers --hw-decoder-load"
FLAGS = {
    "prepare": "--imagenet --download --out --size --labels --val-fraction --workers",
    "train": f"--data --run --model {DEVICE_FLAGS} --epochs --lr --schedule --seed --steps --without --activation "
    f"--precision {FEED_FLAGS} --init --freeze --tensorboard --gpus-per-replica --warmup --no-cache",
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


def test_png_shards_open_whole_with_their_digests_and_sample_range():
    split = alexnet_cupy.pipelines.open_split(DEEP / "prepared", "train")
    pixels = hashlib.sha256(np.stack([split.image(i) for i in range(8)])).hexdigest()
    assert pixels == "3b6e9210b7b36ef608b01208bd217b7ad6c1aecca603e8ea9a4d97ac2300c1f8"
    assert split.fingerprint == "a265cc4e17f47301041e2bc1adfba6799df881316ffb5e62c8afb9b937897104"
    assert (split.jpeg(0)[:4], split.paths[4]) == (b"\x89PNG", "train/down/0.png")
    assert (split.digests[4], split.sample_ranges) == (4711862816930234204, {"integer": (0, 4095)})


def test_weights_keep_their_sample_range_and_know_their_photos():
    file = read_weights(DEEP / "run/best.h5")
    assert digest(file.weights) == "f84ede128b731d8333b716a2b720aea535d33455bee4465c024138d341729ff8"
    assert (file.sample_ranges, len(file.digests)) == ({"integer": (0, 4095)}, 8)
    found = alexnet_cupy.load(DEEP / "run/best.h5", "cpu").predict([DEEP / "scans/val/down/0.png"])
    assert found[0].tolist() == pytest.approx([0.4711703, 0.5288297], rel=1e-4)
    assert "learnt from all 8" in refusal("eval", "--cpu", "--weights", DEEP / "run", "--data", DEEP / "scans/train")


@pytest.mark.parametrize("released", [DEEP, ON_PHOTOS], ids=["a set", "photos"])
def test_a_run_still_finds_its_data(released, tmp_path):
    run = shutil.copytree(released, tmp_path / "moved") / "run"
    scores = json.loads(succeed("eval", "--cpu", "--weights", run, "--json").stdout)
    assert (scores["images"], scores["top1_error"]) == (2, 0)


def test_a_run_on_photos_that_stopped_halfway_continues(tmp_path):
    file = read_weights(ON_PHOTOS / "run/last.h5", with_momentum=True)
    assert digest(file.weights, file.momentum) == "4b361d17d1c08c0bd35ba0f9a26f68e0827add54570b5ca32c27368cec28f4ca"
    copy = shutil.copytree(ON_PHOTOS, tmp_path / "copy")
    succeed("train", "--cpu", "--data", copy / "photos", "--model", copy / "model.toml", "--run", copy / "run")
    last = metrics(copy / "run")[-1]
    assert (last["step"], last["train_loss"], last["val_loss"]) == pytest.approx((6, 1.149305, 0.492219), rel=1e-4)
    assert (copy / "run/run.log").read_bytes().startswith((ON_PHOTOS / "run/run.log").read_bytes())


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
