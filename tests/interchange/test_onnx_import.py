"""Imported graphs against ONNX Runtime on the same file."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper, version_converter
from torch import nn

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights
from tests.commands import refusal, succeed
from tests.interchange.model_zoo import LIGHT, trained_convolutions, zoo_graph
from tests.interchange.test_exporting import MODELS, onnx_probabilities
from tests.nets import TINY, assert_close, save_random_weights
from tests.outside_data import unpack_outside
from tests.pipelines.photos import central_square, decode

PREPARE = {
    "caffe": lambda pixels: pixels[..., ::-1] - [104.0, 116.7, 122.7],
    "torchvision": lambda pixels: (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "0..1": lambda pixels: pixels / 255,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(folder, *flags):
    (folder / "net.h5").unlink(missing_ok=True)
    succeed("import", "net.onnx", "--out", "net.h5", *flags)
    return read_weights(folder / "net.h5")


def noise(size):
    squares = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
    squares[1] //= np.uint8([1, 2, 4])
    return squares


def assert_agrees(file, preprocessing, squares=None):
    session, (size, crop) = onnxruntime.InferenceSession("net.onnx"), (file.model.input.size, file.model.input.crop)
    squares, region = noise(size) if squares is None else squares, slice((size - crop) // 2, (size + crop) // 2)
    inputs = np.float32(PREPARE[preprocessing](squares[:, region, region]))
    inputs = inputs.transpose(0, 3, 1, 2) if session.get_inputs()[0].shape[1] == 3 else inputs
    expected = np.concatenate([session.run(None, {session.get_inputs()[0].name: own[None]})[0] for own in inputs])
    found = load("net.h5", "cpu").predict(squares)
    assert np.abs(np.log(found / expected)).max() < 1e-4 < 0.01 < np.abs(np.log(expected[0] / expected[1])).max()


def test_the_zoos_alexnet_with_its_trained_convolutions(tmp_path):
    """The published file has opset 12."""
    onnx.save(version_converter.convert_version(zoo_graph("bvlc_alexnet", trained_convolutions(), 256), 12), "net.onnx")
    file, photos = imported(tmp_path, "--preprocessing", "caffe"), unpack_outside("ilsvrc2012-val.tar.gz", tmp_path)
    squares = [central_square(decode(path), 256) for path in sorted(photos.rglob("*.JPEG"))[:4]]
    assert_agrees(file, "caffe", np.stack(squares))
    assert (file.model.columns, file.model.layers[1].reads, file.model.layers[1].alpha) == (2, "all", 2e-5)
    assert (list(file.weights)[4:6], file.classes[0]) == (["conv5", "fc6"], "0")  # any net may have 1,000 outputs
    assert imported(tmp_path, "--preprocessing", "caffe", "--classes", "imagenet").classes[0] == "n01440764"
    assert "82% in column 0, 12% in column 1" in succeed("dump-filters", "conv1", "--weights", "net.h5").stdout


def as_caffenet(model):
    """It is the same net, but pools before it normalises."""
    nodes = model.graph.node
    for place in [place for place, node in enumerate(nodes) if node.op_type == "LRN"]:
        norm, pool = nodes[place : place + 2]
        swapped = [onnx.NodeProto(op_type=node.op_type, attribute=node.attribute) for node in (pool, norm)]
        for node, other in zip((norm, pool), swapped, strict=True):
            node.CopyFrom(
                onnx.NodeProto(op_type=other.op_type, attribute=other.attribute, input=node.input, output=node.output)
            )
    return model


@pytest.mark.parametrize("name", ["zfnet512", "caffenet"])
def test_the_zoos_other_chains(name, tmp_path):
    model = zoo_graph("bvlc_alexnet" if name == "caffenet" else name, hidden=16, classes=5)
    onnx.save(as_caffenet(model) if name == "caffenet" else model, "net.onnx")
    assert_agrees(file := imported(tmp_path, "--preprocessing", "caffe"), "caffe")
    assert file.classes == list("01234")


class View(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)


def export_from_pytorch(*layers, side=20, **options):
    torch.manual_seed(0)
    net = nn.Sequential(*layers, nn.Softmax(1))
    for name, array in net.state_dict().items():
        if array.ndim == 1:
            array.uniform_(*((0.5, 2) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    options |= {"input_names": ["x"], "dynamic_axes": {"x": {0: "images"}}, "dynamo": False}
    torch.onnx.export(net.eval(), torch.zeros(1, 3, side, side), "net.onnx", **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("folds", [True, False], ids=["folded", "unfolded"])
def test_what_pytorch_exports(folds, tmp_path):
    export_from_pytorch(
        *(nn.Conv2d(3, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.ReLU()),
        *(nn.Conv2d(8, 6, 3, groups=2, bias=False), nn.Tanh(), nn.BatchNorm2d(6), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(4), View(), nn.Linear(96, 10), nn.BatchNorm1d(10), nn.Sigmoid(), nn.Dropout()),
        nn.Linear(10, 4, bias=False),
        do_constant_folding=folds,
    )
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="net.data", size_threshold=500)
    assert_agrees(imported(tmp_path, "--preprocessing", "torchvision"), "torchvision")
    (tmp_path / "net.data").unlink()
    assert "lacks its file of weights" in refusal("import", "net.onnx", "--out", "x.h5", "--preprocessing", "caffe")


class Mean(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "average", [Mean(), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())], ids=["mean", "pool"]
)
@pytest.mark.parametrize("dynamo", [False, True])
def test_lrn_padding_and_global_averages_from_both_of_pytorchs_exporters(dynamo, average, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.LocalResponseNorm(5, 2, 0.75, 2), nn.ZeroPad2d((1, 0, 0, 1))),
        *(nn.MaxPool2d(2), nn.ZeroPad2d((1, 1, 2, 0)), nn.Conv2d(8, 6, 3), nn.LocalResponseNorm(3, 1, 1, 0.5)),
        *(average, nn.Linear(6, 3), nn.Softmax(1)),
    ).eval()
    any_batch = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    images, options = (1, {}) if isinstance(average, Mean) else (2, any_batch)
    torch.onnx.export(net, (torch.zeros(images, 3, 20, 20),), "net.onnx", dynamo=dynamo, **options)
    assert_agrees(file := imported(tmp_path, "--preprocessing", "torchvision"), "torchvision")
    norms = [(layer.n, layer.k, layer.alpha, layer.beta) for layer in file.model.layers if layer.type == "lrn"]
    assert norms == [(5, 2, 0.4, 0.75), (3, 0.5, pytest.approx(1 / 3), 1)]


def save_chain(shape, *steps):
    """Each step is an operator, its attributes, and its constant inputs. A tuple there is the shape of random ones."""
    random, nodes, constants = np.random.default_rng(0), [], []
    for number, (operator, attributes, *operands) in enumerate([*steps, ("Softmax", {})]):
        names = [f"c{number}.{place}" for place in range(len(operands))]
        for name, own in zip(names, operands, strict=True):
            values = np.float32(random.normal(0, 0.4, own)) if isinstance(own, tuple) else np.asarray(own)
            constants.append(numpy_helper.from_array(values, name))
        nodes.append(helper.make_node(operator, [f"x{number}", *names], [f"x{number + 1}"], **attributes))
    ends = [[helper.make_tensor_value_info(name, 1, own)] for name, own in (("x0", shape), (f"x{len(nodes)}", None))]
    graph = helper.make_graph(nodes, "net", *ends, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), "net.onnx")


FIRST, LAST, RELU = ("Transpose", {"perm": [0, 3, 1, 2]}), ("Transpose", {"perm": [0, 2, 3, 1]}), ("Relu", {})
CONV, POOL = ("Conv", {"strides": [2, 2]}, (4, 3, 3, 3), (4,)), ("MaxPool", {"kernel_shape": [2, 2]})
KERAS_NORM = [("Mul", {}, (1, 4, 1, 1)), ("Add", {}, (1, 4, 1, 1))]


@pytest.mark.parametrize("preprocessing", ["0..1", "torchvision"])
@pytest.mark.parametrize(
    ("steps", "units"),
    [
        ([FIRST, CONV, RELU, *KERAS_NORM, POOL, LAST, ("Reshape", {}, [1, -1])], 4 * 4 * 4),
        ([("Pad", {}, [0, 2, 0, 0, 0, 0, 1, 0]), FIRST, CONV, *KERAS_NORM, RELU, LAST, ("Flatten", {})], 6 * 6 * 4),
        ([FIRST, CONV, LAST, ("Add", {}, (4,)), RELU, ("ReduceMax", {"keepdims": 0}, [1, 2])], 4),
    ],
)
def test_channels_last_as_from_keras(steps, units, preprocessing, tmp_path):
    dense = [("MatMul", {}, (units, 5)), ("Tanh", {}), ("Mul", {}, (5,)), ("Add", {}, (5,)), ("MatMul", {}, (5, 3))]
    save_chain([1, 12, 12, 3], *steps, *dense)
    assert_agrees(imported(tmp_path, "--preprocessing", preprocessing), preprocessing)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([CONV, ("Pad", {}, [0, 0, 1, 1] * 2), POOL], "fills in 0, which would count in the MaxPool"),
        ([("Pad", {}, [0, 0, 1, 1] * 2, np.float32(1)), CONV], "fills in 1"),
        ([("Pad", {"mode": "reflect"}, [0, 0, 1, 1] * 2), CONV], "does not fill in a constant"),
        ([("Pad", {}, [0, 1, 0, 0] * 2), CONV], "other than the height and the width"),
        ([CONV, ("Pad", {}, [0, 0, 1, 1] * 2), RELU], "is not followed by a Conv or a MaxPool"),
        ([CONV, ("ReduceMean", {}, [1])], "is not over the height and the width"),
        ([CONV, ("Transpose", {"perm": [0, 1, 3, 2]})], "other than move the channels"),
        ([CONV, LAST, POOL], "whose channels are last"),
        ([CONV, ("Mul", {}, (5,))], "one value for each channel"),
    ],
)
def test_what_only_looks_like_a_layer_is_refused(steps, cause):
    save_chain([1, 3, 12, 12], *steps)
    assert cause in refusal("import", "net.onnx", "--out", "net.h5", "--preprocessing", "caffe")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("ending", [[], [nn.Sigmoid()]], ids=["logit", "sigmoid"])
def test_one_logit_makes_two_classes(ending, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 18 * 18, 1))
    torch.onnx.export(nn.Sequential(*net, *ending), torch.zeros(1, 3, 20, 20), "net.onnx", dynamo=False)
    (tmp_path / "names.txt").write_text("sound\ncracked\n")
    assert imported(tmp_path, "--preprocessing", "torchvision", "--classes", "names.txt").classes[1] == "cracked"
    pixels = np.float32(PREPARE["torchvision"]((squares := noise(22))[:, 1:21, 1:21]).transpose(0, 3, 1, 2))
    high = net(torch.from_numpy(pixels)).sigmoid().detach().numpy()
    assert_close(load("net.h5", "cpu").predict(squares), np.hstack([1 - high, high]), 1e-5)
    (tmp_path / "names.txt").write_text("cracked\n")
    assert "one logit" in refusal(
        "import", "net.onnx", "--out", "x.h5", "--classes", "names.txt", "--preprocessing", "caffe"
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_export_comes_back_whole_and_computes_the_same_without_its_metadata(name, tmp_path):
    file = save_random_weights(tmp_path / "w.h5", MODELS[name])
    succeed("export", "--weights", "w.h5", "--out", "net.onnx")
    back = imported(tmp_path)
    assert (back.model, back.classes) == (file.model, file.classes)
    assert_close(back.weights, file.weights, 0)
    assert_close(back.mean, file.mean, 0)

    (bare := onnx.load("net.onnx")).ClearField("metadata_props")
    onnx.save(bare, "net.onnx")
    squares = noise(imported(tmp_path).model.input.size)
    assert_close(load("net.h5", "cpu").predict(squares), onnx_probabilities("net.onnx", squares), 1e-5)


def edit(change):
    change((model := onnx.load("net.onnx")).graph)
    onnx.save(model, "net.onnx")


def first(graph, operator):
    return next(node for node in graph.node if node.op_type == operator)


def test_of_an_edited_export_the_graph_counts(tmp_path):
    file = save_random_weights(tmp_path / "w.h5", TINY)
    succeed("export", "--weights", "w.h5", "--out", "net.onnx")
    edit(lambda graph: setattr(first(graph, "Relu"), "op_type", "Tanh"))
    back = imported(tmp_path)
    assert (back.model.layers[0].activation, back.classes) == ("tanh", file.classes)


def test_the_first_releases_exports_hold_only_the_crops_mean(tmp_path):
    file = save_random_weights(tmp_path / "w.h5", TINY)
    succeed("export", "--weights", "w.h5", "--out", "net.onnx")

    def crop_the_mean(graph):
        (mean,) = (tensor for tensor in graph.initializer if tensor.name == "mean")
        mean.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(mean)[:, 2:26, 2:26], "mean"))
        graph.node.remove(first(graph, "Slice"))
        first(graph, "Sub").input[1] = "mean"

    edit(crop_the_mean)
    assert imported(tmp_path).model == file.model
    assert_close(load("net.h5", "cpu").predict(noise(28)), load("w.h5", "cpu").predict(noise(28)), 0)


def setting(operator, **attributes):
    return lambda graph: first(graph, operator).attribute.extend(helper.make_attribute(*x) for x in attributes.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: setattr(first(graph, "Relu"), "op_type", "LeakyRelu"), "its LeakyRelu operator (Relu:4) is not"),
        (lambda graph: setattr(first(graph, "Conv"), "domain", "com.other"), "com.other.Conv operator"),
        (setting("Conv", dilations=[2, 2]), "is dilated"),
        (setting("Conv", strides=[1, 2]), "not square"),
        (setting("MaxPool", strides=[1, 1]), "Gemm operator"),
        (setting("Flatten", axis=2), "other than flatten"),
        (setting("Conv", pads=[1]), "cannot be imported"),
        (setting("Conv", group="two"), "cannot be imported"),
        (lambda graph: first(graph, "Conv").input.__setitem__(0, first(graph, "Relu").output[0]), "in a circle"),
        (lambda graph: graph.output.append(graph.input[0]), "2 outputs"),
        (lambda graph: graph.initializer[5].ClearField("raw_data"), "cannot be imported"),
    ],
)
def test_what_cannot_be_read_is_named(change, cause, tmp_path):
    save_random_weights(tmp_path / "w.h5", TINY)
    succeed("export", "--weights", "w.h5", "--out", "net.onnx")
    edit(change)
    assert cause in refusal("import", "net.onnx", "--out", "net.h5")
    assert not (tmp_path / "net.h5").exists()


def test_bad_input(tmp_path):
    def refused(path, *flags):
        return refusal("import", path, "--out", "net.h5", *flags)

    assert "Give --preprocessing caffe" in refused(LIGHT / "light_bvlc_alexnet.onnx")
    assert "its Sum operator" in refused(LIGHT / "light_resnet50.onnx", "--preprocessing", "torchvision")
    assert "its Concat operator" in refused(LIGHT / "light_squeezenet.onnx", "--preprocessing", "caffe")
    save_random_weights(tmp_path / "w.h5", TINY)
    for name in ("own.onnx", "own.safetensors"):
        succeed("export", "--weights", "w.h5", "--out", name)
        assert "Leave out --preprocessing" in refused(name, "--preprocessing", "caffe")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:6b0d\nsize 243863787\n"
    for contents in ((tmp_path / "own.onnx").read_bytes()[:5000], pointer, b""):
        (tmp_path / "bad.onnx").write_bytes(contents)
        assert "is damaged" in refused("bad.onnx", "--preprocessing", "caffe")
