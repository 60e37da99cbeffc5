import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import pdist, squareform

from alexnet_cupy import load
from alexnet_cupy.pipelines import open_split
from tests.commands import refusal, run, succeed
from tests.nets import TINY, assert_close, save_random_weights

FEATURES = ["features", "--weights", "net.h5", "--batch-size", 3]
NAMES = [f"stimuli/{kind}/{number}.png" for kind in ("faces", "é $x$") for number in (1, 2, 3, 10)]


@pytest.fixture(autouse=True)
def stimuli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random_weights(tmp_path / "net.h5", TINY)
    pixels = np.random.default_rng(0).integers(0, 256, (len(NAMES), 24, 24, 3), np.uint8)
    for name, image in zip(NAMES, pixels, strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(name)
    return pixels


def read(path="features.h5"):
    with h5py.File(path) as file:
        groups = ({name: own[()] for name, own in file.get(group, {}).items()} for group in ("features", "rdm"))
        return list(file["files"].asstr()), *groups


@pytest.mark.parametrize("place", ["cpu", "two gpus"])
def test_every_layer_for_exactly_the_pixels_given_in_the_stated_order(place, stimuli, request):
    device = ["--cpu"] if place == "cpu" else ["--gpus", *request.getfixturevalue("gpus")]
    result = succeed(*FEATURES, NAMES[5], "stimuli", *device)
    (files, features, rdms), model = read(), load("net.h5", "cpu")
    assert (files, list(features), rdms) == ([NAMES[5], *NAMES], model.output_names, {})
    for name, expected in model.activations(stimuli[[5, *range(8)]], model.output_names, fit="whole").items():
        assert (features[name].shape, features[name].dtype) == (expected.shape, np.float32)
        assert_close(features[name], expected, 1e-5)
    assert f"will take {sum(own.nbytes for own in features.values()) / 1000:.1f} kB" in result.stderr


@pytest.mark.parametrize("side", [1, 3, 4, 7])
def test_pooling_is_pytorchs_and_leaves_smaller_maps(side):
    succeed(*FEATURES, "stimuli", "--cpu", "--layers", "fc6, conv1,pool1,conv1", "--pool", side, "--fit", "crop")
    _, features, _ = read()
    assert list(features) == ["fc6", "conv1", "pool1"]
    for name, maps in load("net.h5", "cpu").activations(NAMES, list(features)).items():
        if maps.ndim == 4 and maps.shape[-1] > side:
            maps = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(maps), side).numpy()
        assert features[name].shape == maps.shape
        assert_close(features[name], maps, 1e-5)


@pytest.mark.parametrize("block", [3, 100])
def test_the_matrices_are_scipys_even_for_nearly_equal_stimuli(block, stimuli, monkeypatch):
    monkeypatch.setattr("alexnet_cupy.inference.rdm.BLOCK_ROWS", block)
    stimuli[0, 9, 9, 0] ^= 1
    Image.fromarray(stimuli[0]).save(NAMES[7])
    monkeypatch.chdir("stimuli")
    for _ in range(2):  # the first picture is not taken for a stimulus
        succeed(*FEATURES, ".", "--weights", "../net.h5", "--cpu", "--rdm", "--layers", "conv1,pool3")
    files, features, rdms = read()
    assert (len(files), list(rdms), Image.open("features.png").width) == (8, ["conv1", "pool3"], 1920)
    for name, rdm in rdms.items():
        expected = squareform(pdist(features[name].reshape(8, -1).astype(float), "correlation"))
        np.testing.assert_allclose(rdm, expected, rtol=1e-4, atol=1e-14)
        assert np.array_equal(rdm, rdm.T)
        assert not rdm.diagonal().any()
    assert 0 < rdms["conv1"][0, 7] < 1e-6


def test_a_layer_with_no_variance_has_no_correlation():
    load("net.h5", "cpu").without_units({"conv3": range(16)}).save("net.h5")
    result = succeed(*FEATURES, "stimuli", "--cpu", "--rdm", "--layers", "conv2,conv3")
    assert [np.isnan(rdm).mean() for rdm in read()[2].values()] == [0, 1]
    assert f"All units of conv3 respond alike to {NAMES[0]}" in result.stderr


@pytest.mark.parametrize(("bits", "width", "given"), [(16, 12, None), (16, 1, None), (12, 12, (0, 4095))])
def test_stimuli_of_more_than_8_bits_keep_their_luminances(bits, width, given):
    bars = np.zeros((4, 24, 24), np.uint16)
    bars[:, :, 6 : 6 + width] = np.reshape([15, 60, 240, 255], (4, 1, 1))
    names, model = [Path(f"{number}.png") for number in range(4)], load("net.h5", "cpu", given)
    for name, bar in zip(names, bars, strict=True):
        Image.fromarray(bar << (bits - 8) | bar >> (16 - bits)).save(name)
    flags = ["--sample-range", *given] if given else []
    assert f"{2**bits - 1} is white" in succeed(*FEATURES, *names, "--cpu", *flags).stderr
    expected = model.activations(list(bars.astype(np.uint8)), ["conv1", "fc6"], fit="whole")
    assert_close(read()[1]["conv1"], expected["conv1"], 1e-5)
    assert_close(model.activations(iter(names), "conv1", fit="whole"), expected["conv1"], 0)
    assert_close(model.features(list(map(Image.open, names)), fit="whole"), expected["fc6"], 1e-5)


@pytest.mark.parametrize("mark", [-9999, -3.4e38])
def test_a_mark_for_no_data_does_not_set_the_scale(mark, stimuli):
    grey, model = stimuli[0, ..., 0].copy(), load("net.h5", "cpu")
    grey[:4] = 0
    marked = grey.astype(np.float32)
    marked[:4] = mark
    assert_close(model.features(Image.fromarray(marked), fit="whole"), model.features(grey, fit="whole"), 0)


def test_an_iterator_of_one_path_is_scaled_as_the_path_is():
    line, model = np.zeros((24, 24), np.uint16), load("net.h5", "cpu")
    line[:, 6] = 20_000
    Image.fromarray(line).save("line.png")
    assert_close(model.features(Path().glob("line.*"), fit="whole"), model.features("line.png", fit="whole"), 0)


def test_a_prepared_set(tiny_set):
    splits, model = [open_split(tiny_set, name) for name in ("train", "val")], load("net.h5", "cpu")
    images = [split.image(row) for split in splits for row in range(len(split))]
    succeed(*FEATURES, tiny_set, "--cpu", "--layers", "fc6")
    assert read()[0] == splits[0].paths + splits[1].paths
    assert_close(read()[1]["fc6"], model.features(images, fit="whole"), 1e-5)
    succeed(*FEATURES, tiny_set, "--cpu", "--layers", "fc6", "--split", "val", "--fit", "crop")
    assert_close(read()[1]["fc6"], model.features(images[40:]), 1e-5)


def test_a_bad_file_is_reported_and_the_rows_still_match_their_names(stimuli):
    Path(NAMES[1]).write_bytes(Path(NAMES[1]).read_bytes()[:200])
    result = run(*FEATURES, "stimuli", "--cpu", "--layers", "fc6", "--rdm")
    (files, features, rdms), kept = read(), [0, *range(2, 8)]
    assert (result.exit_code, f"Cannot read {NAMES[1]}" in result.stderr) == (1, True)
    assert (files, rdms["fc6"].shape) == ([NAMES[row] for row in kept], (7, 7))
    assert_close(features["fc6"], load("net.h5", "cpu").features(stimuli[kept], fit="whole"), 1e-5)


def test_its_memory_does_not_grow_with_the_images():
    def peak(copies):
        tracemalloc.start()
        succeed(*FEATURES, *["stimuli"] * copies, "--cpu", "--batch-size", 8)
        bytes_used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return bytes_used

    _, few, many = map(peak, (1, 4, 40))
    assert many - few < 0.1 * Path("features.h5").stat().st_size


def test_bad_input_loses_nothing(tiny_set, monkeypatch):
    succeed(*FEATURES, "stimuli", "--cpu")
    shutil.copy(NAMES[0], "mine.png")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for words, cause in [
        (["stimuli", "--layers", "conv1,relu1"], "no layer called relu1. Choose from: conv1, norm1, pool1,"),
        (["stimuli", "--out", "net.h5"], "which is a weights file"),
        (["stimuli", "--out", "mine.h5", "--rdm"], "would replace mine.png"),
        (["stimuli", "--split", "val"], "--split is for a prepared set"),
        ([tiny_set, "--split", "test"], "has no split 'test'"),
        ([NAMES[0], "--rdm"], "at least two"),
        (["stimuli", "--layers", "conv1", "pool1"], "There is no pool1. Check the path. Several --layers take commas"),
        (["net.h5"], "No image could be read"),
    ]:
        assert cause in refusal(*FEATURES, "--cpu", *words)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "its disk has 1.0 kB free" in refusal(*FEATURES, "stimuli", "--cpu")
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
