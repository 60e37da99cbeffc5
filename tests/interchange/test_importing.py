import json
import sys
from argparse import Namespace
from collections import defaultdict
from datetime import date

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from alexnet_cupy import load
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.interchange.importing import import_weights
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import FIGURES, synthetic_set
from tests.commands import refusal, run, succeed
from tests.interchange.test_exporting import onnx_probabilities
from tests.nets import assert_close, logits
from tests.pipelines.photos import tar


def torchvision_alexnet(classes):
    """Its definition, with weights large enough for the image to reach the logits."""
    torch.manual_seed(0)
    features = []
    for shape, is_pooled in [
        ((3, 64, 11, 4, 2), True),
        ((64, 192, 5, 1, 2), True),
        ((192, 384, 3, 1, 1), False),
        ((384, 256, 3, 1, 1), False),
        ((256, 256, 3, 1, 1), True),
    ]:
        features += [nn.Conv2d(*shape), nn.ReLU(), *[nn.MaxPool2d(3, 2)] * is_pooled]
    hidden = [layer for inputs in (9216, 4096) for layer in (nn.Dropout(), nn.Linear(inputs, 4096), nn.ReLU())]
    net = nn.Sequential()
    net.features, net.flatten = nn.Sequential(*features), nn.Flatten()
    net.classifier = nn.Sequential(*hidden, nn.Linear(4096, classes))
    for weight in net.parameters():
        if weight.ndim > 1:
            weight.data *= 2.2
    return net.eval().requires_grad_(False)


def normalised(squares):
    pixels = (squares[:, 16:240, 16:240] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def net():
    return torchvision_alexnet(8)


@pytest.fixture(scope="module")
def imported(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    safetensors.torch.save_file(net.state_dict(), folder / "net.safetensors")
    (folder / "names.txt").write_text("\n".join(FIGURES) + "\n\n", "utf-8-sig", newline="\r\n")
    succeed("import", folder / "net.safetensors", "--classes", folder / "names.txt", "--out", folder / "net.h5")
    return folder / "net.h5"


def test_the_logits_are_pytorchs(net, imported, tmp_path):
    file, squares = read_weights(imported), np.random.default_rng(0).integers(0, 256, (3, 256, 256, 3), np.uint8)
    squares[1] //= 3
    network = Network(file.model, 8, file.mean, choose_devices(cpu=True), 3, learning=False)
    network.assign(file.weights)
    expected = net(normalised(squares))
    found = logits(network, PixelBatch(np.zeros(3, np.int32), Augmentations.central(3, 256, 224), squares))
    assert np.abs(found - expected.numpy()).max() < 1e-4 < 0.1 < expected.std(0).max()
    assert file.classes == list(FIGURES)

    succeed("export", "--weights", imported, "--out", tmp_path / "net.onnx")
    assert np.abs(onnx_probabilities(tmp_path / "net.onnx", squares) - expected.softmax(1).numpy()).max() < 1e-4


def test_they_work_in_every_command(net, imported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, common = synthetic_set(tmp_path, 256, 1, 1), ["--cpu", "--batch-size", 8, "--weights", imported]
    split = open_split(data, "val")
    expected = net(normalised(np.stack([split.image(i) for i in range(8)]))).softmax(1).numpy()
    Image.fromarray(split.image(0)).save("photo.png")

    report = json.loads(succeed("eval", *common, "--json").stdout)
    assert report["top1_error"] == (expected.argmax(axis=1) != split.labels).mean()
    (result,) = json.loads(succeed("predict", "photo.png", *common, "--json").stdout)
    assert result["predictions"][0]["probability"] == pytest.approx(expected[0].max(), abs=1e-4)
    assert len(succeed("neighbours", "photo.png", *common).stdout.splitlines()) == 7
    assert "the 64 filters" in succeed("dump-filters", "conv1", "--weights", imported).stdout
    succeed("train", "--cpu", "--init", imported, "--freeze", "fc7", "--batch-size", 8, "--steps", 1, "--epochs", 1)
    assert_close(load("run/last.h5", "cpu").features("photo.png"), load(imported, "cpu").features("photo.png"), 0)


def test_a_training_scripts_checkpoint(net, imported, tmp_path):
    wrapped = {name.replace("features.", "features.module."): t.bfloat16() for name, t in net.state_dict().items()}
    torch.save({"epoch": 90, "state_dict": wrapped, "args": Namespace(lr=0.01, data=tmp_path)}, tmp_path / "net.pth")
    lines = ['n01440764,"tench, Tinca tinca"', *["crane"] * 7]  # as a spreadsheet saves them
    (names := tmp_path / "names.txt").write_text("".join(f"{number},{line}\n" for number, line in enumerate(lines)))
    succeed("import", tmp_path / "net.pth", "--out", tmp_path / "net.h5", "--classes", names)
    file = read_weights(tmp_path / "net.h5")
    assert_close(file.weights, read_weights(imported).weights, 2**-8)
    assert (file.classes[:2], file.class_names[0]) == (["n01440764", "crane"], "tench, Tinca tinca")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def small_state(classes=3):
    """Each array repeats one value, its own number, so it takes no room in a file."""
    shapes = [(64, 3, 11, 11), (192, 64, 5, 5), (384, 192, 3, 3), (256, 384, 3, 3), (256, 256, 3, 3)]
    shapes += [(4096, 9216), (4096, 4096), (classes, 4096)]
    parts = [(f"net.{n}.{part}", own) for n, s in enumerate(shapes) for part, own in (("weight", s), ("bias", s[:1]))]
    return {name: torch.tensor(float(number)).expand(shape) for number, (name, shape) in enumerate(parts)}


def with_everything(state, trap):
    optimiser = {"state": {n: {"exp_avg": -own[:1]} for n, own in enumerate(state.values())}}
    history = defaultdict(list, loss=[np.float32(1), np.arange(3)])
    more = {"criterion.weight": torch.ones(3), "mean": torch.ones(1, 3, 1, 1), "alias.weight": state["net.0.weight"]}
    return {"optimiser": optimiser, "log": history, "when": date.today(), "trap": trap, "saved": {"best": state | more}}


@pytest.mark.parametrize(
    ("arrange", "classes", "is_zip"),
    [
        (with_everything, 3, True),
        (lambda state, _: {"ema": small_state(5), "state_dict": state, "best": np.mean([1, 0])}, 3, False),
        (lambda state, _: {f"p{n}": own for n, own in enumerate(state.values())}, 4096, True),
        (lambda state, _: dict(reversed(state.items())), 3, True),
    ],
)
def test_the_layers_are_found_by_shape_among_anything_else(arrange, classes, is_zip, tmp_path):
    contents = arrange(small_state(classes), Trap(tmp_path / "sprung"))
    torch.save(contents, tmp_path / "net.pth", _use_new_zipfile_serialization=is_zip)
    file = import_weights(tmp_path / "net.pth", None)
    assert [array.flat[0] for array in by_full_name(file.weights).values()] == list(range(16))
    assert (len(file.classes), (tmp_path / "sprung").exists()) == (classes, False)


def test_what_could_be_part_of_the_net_is_not_ignored(tmp_path):
    state = small_state()
    for contents, cause in [
        (state | {"net.bn.running_mean": torch.ones(192)}, "net.bn.running_mean, which looks like a further layer"),
        (state | {"net.prelu.weight": torch.ones(1)}, "a further layer"),
        (state | {"head.weight": torch.ones(2, 3)}, "a further layer"),
        (state | {"head.weight": torch.ones(2, 4096)}, "a further layer"),
        (state | {"other.weight": torch.ones(256, 256, 3, 3)}, "could be the same layer as net.4.weight"),
        ({"teacher": state, "student": dict(state)}, "several nets, as teacher and student"),
        (dict(list(state.items())[:-2]), "no weights of shape (classes, 4096), for fc8"),
        (nn.Linear(2, 2), "torch.save(model.state_dict(), path)"),
    ]:
        torch.save(contents, tmp_path / "net.pth")
        assert cause in refusal("import", tmp_path / "net.pth", "--out", tmp_path / "net.h5")


@pytest.mark.parametrize(
    ("release", "is_safe"), [("1.13.1", False), ("2.6.0", False), ("2.9.1+cu128", False), ("2.10.0", True)]
)
def test_a_pytorch_that_a_file_could_make_run_code_is_refused(release, is_safe, tmp_path, monkeypatch):
    torch.save(small_state(), tmp_path / "net.pth")
    monkeypatch.setattr(torch, "__version__", release)
    result = run("import", tmp_path / "net.pth", "--out", tmp_path / "out.h5")
    assert ((tmp_path / "out.h5").exists(), "needs PyTorch 2.10" in result.stderr) == (is_safe, not is_safe)


def test_bad_input(imported, tmp_path, monkeypatch):
    def refused(name, *more):
        return refusal("import", tmp_path / name, "--out", tmp_path / "out.h5", *more)

    (tmp_path / "old.pth").write_bytes(tar({"sys_info": b"", "pickle": b"", "tensors": b"", "storages": b""}))
    assert "alexnet-owt-7be5be79.pth" in refused("old.pth")
    torch.save({"args": Namespace(trap=Trap(tmp_path / "sprung"))}, tmp_path / "trap.pth")
    assert "more than plain tensors" in refused("trap.pth")
    for weight, cause in [
        (torch.zeros(64, 3, 3, 3), "no weights of shape (64, 3, 11, 11), for conv1"),
        (torch.full((64, 3, 11, 11), torch.nan, dtype=torch.bfloat16), "not finite"),
        (torch.zeros(64, 3, 11, 11), "it has no net.0.bias"),
    ]:
        others = {name: own for name, own in small_state().items() if name != "net.0.bias"}
        torch.save(others | {"net.0.weight": weight}, tmp_path / "other.pth")
        assert cause in refused("other.pth")
    safetensors.torch.save_file({"weight": weight}, tmp_path / "other.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "other.safetensors").read_bytes()[:1000])
    assert "is damaged" in refused("cut.safetensors")
    assert "There is no file" in refused("gone.pth")
    (tmp_path / "two.txt").write_text("cat\ndog\n")
    assert "names 2 classes" in refused(imported.with_suffix(".safetensors"), "--classes", tmp_path / "two.txt")
    assert "may hold trained weights" in refusal("import", tmp_path / "trap.pth", "--out", imported)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs PyTorch" in refused("trap.pth")
    assert not {"sprung", "out.h5"} & {path.name for path in tmp_path.iterdir()}
