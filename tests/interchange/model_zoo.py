"""The ONNX model zoo's real graphs, which the `onnx` package ships without their weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from alexnet_cupy.interchange.pretrained import PRETRAINED
from tests.outside_data import require_outside

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def trained_convolutions():
    """By their names in the zoo's AlexNet."""
    with np.load(require_outside("caffe-alexnet-convolutions.npz")) as arrays:
        return {f"{name[:5]}_{name[6]}_0": arrays[name] for name in arrays if name != "mean"}


def zoo_graph(name, given=None, hidden=None, classes=1000):
    """Weights that are not `given` are random. With `hidden`, the dense layers have only that many units."""
    model, random = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        graph.node.remove(node)
        (array,), shape = node.output, shapes[node.input[0]]
        if hidden and "fc" in array:
            shape = [classes if "fc8" in array else hidden, *(side if "fc6" in array else hidden for side in shape[1:])]
        # On pixels of 0..255, these keep the logits at a few units.
        deviation = (0.05 if "fc8" in array else 1) / np.sqrt(np.prod(shape[1:])) if shape[1:] else 0.1
        values = given[array] if array in (given or {}) else random.standard_normal(shape, np.float32) * deviation
        graph.initializer.append(numpy_helper.from_array(np.float32(values), array))
        graph.input.append(onnx.helper.make_tensor_value_info(array, onnx.TensorProto.FLOAT, shape))
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = classes
    return model


def convolutions_alone(classes=1000):
    """The zoo's AlexNet with its trained convolutions, and one dense layer on top of them."""
    model = zoo_graph("bvlc_alexnet", trained_convolutions(), hidden=classes, classes=classes)
    *earlier, softmax = nodes = list(model.graph.node)
    first = next(place for place, node in enumerate(nodes) if node.op_type == "Gemm")
    softmax.input[0] = nodes[first].output[0]
    for node in earlier[first + 1 :]:
        model.graph.node.remove(node)
    return model


def host_small_caffe(server, monkeypatch):
    """The name caffe then stands for the real graph, with random weights and narrow dense layers."""
    model = zoo_graph("bvlc_alexnet", hidden=64)
    monkeypatch.setitem(PRETRAINED, "caffe", server.offer("bvlcalexnet-12.onnx", model.SerializeToString()))
    return model
