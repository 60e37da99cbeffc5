"""`export`: a weights file as ONNX or as safetensors.

The ONNX graph takes the (N, 3, crop, crop) pixels that the net sees, on 0..255, and returns probabilities.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, assert_never

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from pydantic import Base64Bytes, BaseModel, FiniteFloat, Json, model_validator

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.outputs import SIGNATURE
from alexnet_cupy.models.schema import BatchNormSpec, DropoutSpec, LrnSpec, ModelSpec, NamedSpec, PoolSpec
from alexnet_cupy.models.shapes import ShapedLayer, layers_by_stage, shape_layers, unused_name
from alexnet_cupy.models.weights import by_full_name

OPSET, IR_VERSION = 13, 7  # old enough for any runtime
MAX_PARAMETERS = 500_000_000  # a protocol buffer holds 2 GiB


class Metadata(BaseModel):
    """The metadata that both formats carry, as `import` reads it."""

    model: Json[ModelSpec]
    classes: Json[list[str]]
    class_names: Json[list[str]]
    sample_ranges: Json[dict[str, tuple[FiniteFloat, FiniteFloat]]] = {}
    digests: Base64Bytes = b""
    """Only files of release 0.2.0 have these hashes of the training photos."""

    @model_validator(mode="after")
    def _names_every_class(self) -> Self:
        if len(self.class_names) != len(self.classes):
            raise ValueError("its classes and their names differ in number")
        return self

    def applied_to(self, file: WeightsFile) -> WeightsFile:
        file = replace(file, classes=self.classes, class_names=self.class_names, sample_ranges=self.sample_ranges)
        return file.having_learnt(np.frombuffer(self.digests, "<u8"))


def export_weights(file: WeightsFile, path: Path) -> None:
    metadata = {
        "producer": SIGNATURE,
        "model": file.model.model_dump_json(),
        "classes": json.dumps(file.classes),
        "class_names": json.dumps(file.class_names),
    }
    if file.sample_ranges:
        metadata["sample_ranges"] = json.dumps(file.sample_ranges)
    if path.suffix.lower() == ".onnx":
        graph, opsets = build_graph(file), [helper.make_opsetid("", OPSET)]
        proto = helper.make_model(graph, producer_name=SIGNATURE, opset_imports=opsets, ir_version=IR_VERSION)
        helper.set_model_props(proto, metadata)
        contents = proto.SerializeToString()
    else:
        contents = safetensors.numpy.save(by_full_name(file.weights) | {"mean": file.mean}, metadata)
    with replacing(path) as stream:
        stream.write(contents)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}:{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def name_last(self, name: str) -> str:
        """Names the newest tensor as `to_torch` names the module that computes it."""
        taken = {"images", "probabilities", "mean", "scale", *(node.output[0] for node in self.nodes)}
        self.nodes[-1].output[0] = name = unused_name(name, taken)
        return name

    def constant(self, values: ArrayLike, name: str = "", dtype: type = np.float32) -> str:
        name = name or f"constant:{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, dtype=np.int64)


def build_graph(file: WeightsFile) -> GraphProto:
    model, layers, graph = file.model, shape_layers(file.model, len(file.classes)), _Graph()
    if local := [layer.name for layer in layers if layer.spec.type == "local"]:
        raise AlexNetError(f"{local[0]} is locally connected, and ONNX has no such layer. Export to .safetensors.")
    if sum(layer.parameters for layer in layers) > MAX_PARAMETERS:
        raise AlexNetError(f"{model.name} is too large for one ONNX file. Export to .safetensors.")

    crop, corner = model.input.crop, (model.input.size - model.input.crop) // 2
    bounds = graph.integers(corner, corner), graph.integers(corner + crop, corner + crop), graph.integers(1, 2)
    mean = graph.constant(file.mean.transpose(2, 0, 1), "mean")  # whole, so that `import` loses nothing
    x = graph.add("Sub", "images", graph.add("Slice", mean, *bounds))
    x = graph.add("Mul", x, graph.constant(np.reshape(model.input.channel_scales, (3, 1, 1)), "scale"))
    is_flat = False
    for stage, own_layers in layers_by_stage(model, len(file.classes)):
        for layer in own_layers:
            if layer.spec.type not in ("dropout", "batch_norm") and is_flat != (layer.spec.type == "dense"):
                is_flat = not is_flat
                x = graph.add("Flatten", x) if is_flat else graph.add("Unsqueeze", x, graph.integers(2, 3))
            x = _add_layer(graph, x, layer, file)
            if isinstance(spec := layer.spec, NamedSpec):
                x = graph.name_last(f"{stage.name}.{spec.type}")
                x = x if spec.activation == "none" else graph.add(spec.activation.title(), x)
        x = graph.name_last(stage.name)
    graph.nodes.append(helper.make_node("Softmax", [x], ["probabilities"], "softmax", axis=1))

    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", 3, crop, crop])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", len(file.classes)])
    return helper.make_graph(graph.nodes, model.name, [images], [probabilities], graph.constants)


def _add_layer(graph: _Graph, x: str, layer: ShapedLayer, file: WeightsFile) -> str:
    spec = layer.spec
    if isinstance(spec, NamedSpec):
        arrays = [graph.constant(file.weights[spec.name][part], f"{spec.name}.{part}") for part in layer.arrays]
        if isinstance(spec, BatchNormSpec):
            return graph.add("BatchNormalization", x, *arrays, epsilon=spec.epsilon)
        if spec.type == "dense":
            return graph.add("Gemm", x, *arrays, transB=1)
        return graph.add("Conv", x, *arrays, group=layer.groups, **_window(layer))
    if isinstance(spec, DropoutSpec):
        return graph.add("Mul", x, graph.constant(1 - spec.probability)) if spec.rescale == "test" else x
    if isinstance(spec, LrnSpec):
        return _add_lrn(graph, x, spec, layer.input.channels, file.model.columns if spec.reads == "own" else 1)
    if isinstance(spec, PoolSpec):
        return graph.add("MaxPool" if spec.type == "max_pool" else "AveragePool", x, **_window(layer))
    assert_never(spec)


def _add_lrn(graph: _Graph, x: str, spec: LrnSpec, channels: int, columns: int) -> str:
    """Adds an operator for each column. ONNX divides alpha by n, and its runtime refuses an alpha or beta of 0."""
    if not (spec.alpha and spec.beta):
        return graph.add("Mul", x, graph.constant(spec.k**-spec.beta))
    width, halves = channels // columns, []
    for start in range(0, channels, width):
        column = graph.add("Slice", x, graph.integers(start), graph.integers(start + width), graph.integers(1))
        halves.append(graph.add("LRN", column, size=spec.n, alpha=spec.alpha * spec.n, beta=spec.beta, bias=spec.k))
    return graph.add("Concat", *halves, axis=1)


def _window(layer: ShapedLayer) -> dict[str, list[int]]:
    """Returns a window's attributes. Rounding up becomes padding, which every runtime reads alike."""
    (size, stride), (top, bottom, left, right) = layer.window[:2], layer.overhang
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [top, left, bottom, right]}
