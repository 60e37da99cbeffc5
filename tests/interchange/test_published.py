"""Weights by name, from a local server. The published files themselves are never fetched."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.interchange.pretrained import PRETRAINED
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from tests.commands import refusal, succeed
from tests.interchange.model_zoo import host_small_caffe
from tests.interchange.test_importing import torchvision_alexnet
from tests.nets import TINY, save_random_weights

PREDICT = ["predict", "cat.jpg", "--cpu", "--batch-size", 1, "--json", "--weights"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_photo(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    Image.effect_noise((300, 260), 60).save("cat.jpg")
    host_small_caffe(server, monkeypatch)


def test_caffe_is_fetched_once_and_works_in_every_command(server, tmp_path, user_cache):
    (tmp_path / "caffe").mkdir()  # only a file wins
    first = succeed(*PREDICT, "caffe")
    assert "Fetching http://" in first.stderr
    model, (result,) = load("caffe", "cpu"), json.loads(first.stdout)
    assert (model.classes[281], model.class_names[281], len(model.classes)) == ("n02123045", "tabby, tabby cat", 1000)
    assert result["predictions"][0]["name"] == model.class_names[model.predict("cat.jpg").argmax()]

    assert "the 96 filters of conv1 in caffe." in succeed("dump-filters", "conv1", "--weights", "caffe").stdout
    succeed("export", "--weights", "caffe", "--out", "caffe.safetensors")
    data = ["--cpu", "--batch-size", 8, "--data", synthetic_set(tmp_path, 256, 1, 1)]
    succeed("neighbours", "cat.jpg", "--weights", "caffe", *data)
    assert "the weights lack" in refusal("eval", "--weights", "caffe", *data)
    assert "fc7 from caffe" in succeed("train", "--init", "caffe", "--steps", 0, *data).stderr
    (tmp_path / "caffe").rmdir()
    assert "caffe: two columns" in succeed("info", "caffe").stdout

    (user_cache / "weights/caffe.h5").write_bytes(b"cut short")
    assert succeed(*PREDICT, "caffe").stdout == first.stdout
    assert server.requests == 1


def test_caffe_has_the_maps_that_it_was_trained_with_even_if_it_was_cached_without(server, user_cache):
    def widths(name):
        return [
            own.shape[-1] for own in load(name, "cpu").activations([], ["conv1", "conv2", "conv5", "pool5"]).values()
        ]

    succeed("import", server.folder / "bvlcalexnet-12.onnx", "--preprocessing", "caffe", "--out", "zoo.h5")
    assert (widths("zoo.h5"), widths("caffe")) == ([54, 26, 12, 6], [55, 27, 13, 6])
    fresh = read_weights(cached := user_cache / "weights/caffe.h5")
    earlier = read_weights(Path("zoo.h5")).model.model_copy(update={"name": "caffe"})
    write_weights(cached, replace(fresh, model=earlier))
    stale = cached.read_bytes()
    assert ["Importing it" in succeed(*PREDICT, "caffe").stderr for _ in range(2)] == [True, False]
    assert (widths("caffe"), cached.read_bytes() == stale, server.requests) == ([55, 27, 13, 6], True, 1)


def test_a_file_of_that_name_wins(server, tmp_path):
    save_random_weights(tmp_path / "caffe", TINY)
    assert "class0" in succeed(*PREDICT, "caffe", "--top", 7).stdout
    assert server.requests == 0


def test_with_no_network_the_file_can_be_put_in_place(server, user_cache):
    served, place = server.folder / "bvlcalexnet-12.onnx", user_cache / "weights/bvlcalexnet-12.onnx"
    contents = served.read_bytes()
    served.write_bytes(contents[:-1])
    assert "fails its checksum" in refusal(*PREDICT, "caffe")
    assert all(path.suffix == ".lock" for path in place.parent.iterdir())
    served.unlink()
    message = refusal(*PREDICT, "caffe")
    assert f"Cannot download {PRETRAINED['caffe'].urls[0]}" in message
    assert f"save it as {place}" in message
    place.write_text("<html>")
    assert f"{place} is a web page" in refusal(*PREDICT, "caffe")
    place.write_bytes(contents)
    succeed(*PREDICT, "caffe")


def test_torchvision_needs_pytorch_only_the_first_time(server, tmp_path, user_cache, monkeypatch):
    torch.save(torchvision_alexnet(1000).half().state_dict(), "net.pth")
    monkeypatch.setitem(PRETRAINED, "torchvision", server.offer("owt.pth", (tmp_path / "net.pth").read_bytes()))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert ("needs PyTorch" in refusal(*PREDICT, "torchvision"), server.requests) == (True, 0)
    succeed(*PREDICT, "torchvision")
    monkeypatch.setitem(sys.modules, "torch", None)
    succeed(*PREDICT, "torchvision")
    assert read_weights(user_cache / "weights/torchvision.h5", with_weights=False).classes[0] == "n01440764"
