import json

import numpy as np
import onnx
import onnxruntime
import pytest

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.reading import read_model
from tests.commands import refusal, succeed
from tests.nets import TINY, assert_close, save_random_weights
from tests.zoo import LOCAL, SMOOTH, ZOO

MODELS = {name: model for name, model in (ZOO | {"smooth": SMOOTH}).items() if model is not LOCAL}


def onnx_probabilities(path, squares):
    session = onnxruntime.InferenceSession(path)
    crop = session.get_inputs()[0].shape[2]
    corner = (squares.shape[1] - crop) // 2
    crops = squares[:, corner : corner + crop, corner : corner + crop].transpose(0, 3, 1, 2)
    return session.run(["probabilities"], {"images": crops.astype(np.float32)})[0]


@pytest.mark.parametrize(
    "name", ["alexnet", "alexnet-paper", "alexnet-half", "alexnet-conv6", "mini", "cifar-figure1", *MODELS]
)
def test_onnx_runtime_agrees_with_predict(name, tmp_path):
    model, classes = MODELS.get(name) or read_model(name), ["é猫", 'a "b"', "c"]
    save_random_weights(tmp_path / "w.h5", model, classes)
    succeed("export", "--weights", tmp_path / "w.h5", "--out", path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    squares = np.random.default_rng(0).integers(0, 256, (3, model.input.size, model.input.size, 3), np.uint8)
    assert np.abs(onnx_probabilities(path, squares) - load(tmp_path / "w.h5", "cpu").predict(squares)).max() < 1e-5
    assert json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}["classes"]) == classes
    for file in tmp_path.iterdir():  # half a gigabyte
        file.unlink()


def test_safetensors_holds_everything_and_comes_back(tmp_path):
    file = save_random_weights(tmp_path / "w.h5", LOCAL)
    succeed("export", "--weights", tmp_path / "w.h5", "--out", tmp_path / "w.safetensors")
    succeed("import", tmp_path / "w.safetensors", "--out", tmp_path / "back.h5")
    back = read_weights(tmp_path / "back.h5")
    assert (back.model, back.classes) == (file.model, file.classes)
    assert_close(back.weights, file.weights, 0)
    assert_close(back.mean, file.mean, 0)


def test_bad_input(tmp_path):
    save_random_weights(tmp_path / "local.h5", LOCAL)
    save_random_weights(tmp_path / "tiny.h5", TINY)
    words = ["export", "--out", tmp_path / "model.onnx", "--weights"]
    assert "layer2 is locally connected" in refusal(*words, tmp_path / "local.h5")
    assert "End it in .onnx or .safetensors" in refusal(*words, tmp_path / "tiny.h5", "--out", tmp_path / "tiny.h5")
    assert not (tmp_path / "model.onnx").exists()
