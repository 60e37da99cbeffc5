import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.errors import AlexNetError
from tests.commands import succeed, train_words
from tests.nets import assert_close


@pytest.fixture(scope="module")
def original(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    succeed(*train_words(tiny_set, folder, "--steps", 6))
    return folder / "last.h5"


@pytest.fixture
def path(original, tmp_path):
    return shutil.copy(original, tmp_path / "stranger.h5")


def test_h5py_alone_reads_it(original):
    with h5py.File(original) as file:
        assert (file.attrs["format_version"], file.attrs["step"]) == (1, 6)
        assert json.loads(file.attrs["model"])["input"]["crop"] == 24
        assert json.loads(file.attrs["settings"])["batch_size"] == 8
        assert json.loads(file.attrs["state"])["schedule"]["milestones"] == [10, 15]
        assert list(file["classes"].asstr())[:2] == list(file["class_names"].asstr())[:2] == ["checks", "cross"]
        assert file["mean"].shape == (28, 28, 3)
        for group in ("weights", "momentum"):
            shapes = {name: (layer["weight"].shape, layer["bias"].shape) for name, layer in file[group].items()}
            assert shapes["conv2"] == ((32, 8, 3, 3), (32,))
            assert shapes["fc8"] == ((8, 64), (8,))
            assert file[group]["conv1/weight"].dtype == np.float32


def test_it_is_the_same_whatever_wrote_it(tiny_set, tmp_path, gpus):
    for name, flags in {"cpu": [], "gpus": ["--gpus", *gpus]}.items():
        succeed(*train_words(tiny_set, tmp_path / name, "--steps", 0, *flags))
    assert_close(*(read_weights(tmp_path / name / "last.h5").weights for name in ("cpu", "gpus")), 0)


def _replace(file, name, *value, **options):
    del file[name]
    file.create_dataset(name, *value, **options)


def _link(file, name):
    del file[name]
    file[name] = h5py.ExternalLink("other.h5", name)


def _edit_model(file, old, new):
    file.attrs["model"] = file.attrs["model"].decode().replace(old, new)


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda f: f.attrs.modify("format_version", 2), "format version 2"),
        (lambda f: f.attrs.pop("kind"), "is not a weights file"),
        (lambda f: f.attrs.modify("step", -1), "negative step"),
        (lambda f: f.attrs.create("model", "__import__('os')"), "damaged"),
        (lambda f: f.attrs.create("model", "[" * 100_000), "damaged"),
        (lambda f: f.attrs.create("state", '{"schedule": 1}'), "schedule"),
        (lambda f: _edit_model(f, '"conv1"', '"a;#include</x>"'), "name: String should match"),
        (lambda f: _edit_model(f, '"units":64', '"units":1000000'), "fc6/weight has shape"),
        (lambda f: _edit_model(f, '"filters":32', '"filters":1000000000'), "filters"),
        (lambda f: f.pop("weights/conv3"), "conv3/weight is missing"),
        (lambda f: _replace(f, "weights/conv1/bias", data=np.zeros(3, "f4")), r"has shape \(3,\)"),
        (lambda f: _replace(f, "weights/conv1/bias", data=np.full(16, np.nan)), "not finite"),
        (lambda f: _replace(f, "class_names", data=[b"one"], dtype="S3"), "class_names has shape"),
        (lambda f: _replace(f, "classes", (10**11,), "S8", chunks=True), "larger than the file"),
        (lambda f: _replace(f, "mean", (28, 28, 3), "f4", external="other.raw"), "stored outside"),
        (lambda f: _link(f, "weights"), "link to elsewhere"),
        (lambda f: _link(f, "momentum"), "link to elsewhere"),
    ],
)
def test_a_strangers_file_is_refused_with_the_cause(tamper, cause, path):
    with h5py.File(path, "r+") as file:
        tamper(file)
    with pytest.raises(AlexNetError, match=cause) as refusal:
        read_weights(path, with_momentum=True)
    assert str(path) in str(refusal.value)


def test_a_prepared_set_is_not_weights(tiny_set):
    with pytest.raises(AlexNetError, match="is not a weights file"):
        read_weights(next(tiny_set.glob("*.h5")))


def test_damage_anywhere_is_either_noticed_or_harmless(original, path):
    good, data, chance, noticed = read_weights(original, True), original.read_bytes(), random.Random(0), 0
    for trial in range(120):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data) if trial % 2 else 12_000)] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            found = read_weights(path, True)
        except AlexNetError:
            noticed += 1
            continue
        assert (found.model, found.settings, found.state, found.classes) == (
            good.model,
            good.settings,
            good.state,
            good.classes,
        )
        assert_close(found.weights, good.weights, 0)
        assert_close(found.momentum, good.momentum, 0)
    assert noticed > 60


@pytest.fixture
def long_run(original, path):
    """After 400 epochs, with a model whose text is over 4 kB."""
    file = read_weights(original, True)
    state = file.state.model_copy(update={"history": file.state.history * 400})
    *first, dropout, last = file.model.layers
    model = file.model.model_copy(update={"layers": (*first, *[dropout] * 60, last)})
    write_weights(path, file := replace(file, state=state, model=model))
    return file


@pytest.mark.parametrize(
    ("text", "flipped"),
    [(b'"rate":0.01', b'"rate":0.09'), (b'"momentum":0.9', b'"momentum":0.8'), (b'"epoch":1', b'"epoch":3')],
)
def test_a_long_runs_attributes_have_a_checksum_too(text, flipped, long_run, path):
    assert read_weights(path).state == long_run.state
    path.write_bytes(path.read_bytes().replace(text, flipped, 1))
    with pytest.raises(AlexNetError, match="is damaged"):
        read_weights(path)


def test_a_long_run_of_an_early_release_has_none_and_opens(long_run, path):
    with h5py.File(path, "r+") as file:
        del file.attrs["attributes_crc32"]
    assert read_weights(path).state == long_run.state


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_it_opens_while_h5py_has_it_open(mode, path):
    with h5py.File(path, mode):
        assert read_weights(path).step == 6
        subprocess.run([sys.executable, "-m", "alexnet_cupy.cli", "info", path], check=True)
