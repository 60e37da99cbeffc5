"""Follows an ONNX graph from its input to its output, and turns the operators into a model's layers and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from alexnet_cupy.interchange.exporting import MAX_PARAMETERS
from alexnet_cupy.models.geometry import Shape, ceil_div
from alexnet_cupy.models.schema import SlidingSpec
from alexnet_cupy.models.shapes import slide
from alexnet_cupy.models.weights import Weights

MAX_NODES = 5000

Table = dict[str, Any]


@dataclass(frozen=True)
class Operator:
    """An ONNX node on the path from the input to the output."""

    type: str
    name: str
    attributes: dict[str, Any]
    operands: list[NDArray[Any] | None]
    """The constant inputs, such as weights. An omitted input is None."""

    def operand(self, index: int) -> NDArray[Any] | None:
        return self.operands[index] if index < len(self.operands) else None

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"its {self.type} operator ({self.name}) {reason}")


@dataclass(frozen=True)
class Chain:
    input_name: str
    input_shape: list[int]
    """A dynamic dimension is 0."""
    operators: list[Operator]


def read_chain(graph: GraphProto) -> Chain:
    """Walks back from the output to the input. Raises a ValueError that says what cannot be read."""
    if len(graph.node) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} operators")
    if len(graph.output) != 1:
        raise ValueError(f"it has {len(graph.output)} outputs, not one")
    walker = _Walker(graph)
    value, operators = graph.output[0].name, list[Operator]()
    while value in walker.producers:
        if len(operators) > len(graph.node):
            raise ValueError("it runs in a circle")
        value, op = walker.step_back(walker.producers[value])
        operators.append(op)
    input = next((input for input in graph.input if input.name == value), None)
    if input is None or value in walker.constants:
        raise ValueError("its output does not come from an input")
    return Chain(value, [side.dim_value for side in input.type.tensor_type.shape.dim], operators[::-1])


class _Walker:
    def __init__(self, graph: GraphProto) -> None:
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.producers: dict[str, NodeProto] = {}
        for node in graph.node:  # constant folding; ONNX lists the nodes in topological order
            if node.op_type in _FOLDS and all(name in self.constants for name in node.input):
                operands = [self.constants[name] for name in node.input]
                self.constants[node.output[0]] = np.asarray(_FOLDS[node.op_type](_attributes(node), *operands))
            else:
                self.producers[node.output[0]] = node

    def step_back(self, node: NodeProto) -> tuple[str, Operator]:
        """Returns the name of the node's data input, and the node as an Operator."""
        if node.op_type == "Concat" and (by_column := self._lrn_by_column(node)):
            return by_column
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        first, *others = node.input or [""]
        if kind in ("Add", "Mul") and first in self.constants:
            first, others = others[0], [first]
        op = Operator(kind, node.name or node.output[0], _attributes(node), list(map(self.constants.get, others)))
        # A Reshape's target is often computed, from the size of the batch.
        if kind != "Reshape" and any(name and name not in self.constants for name in others):
            raise op.refusal("joins two branches, or computes its weights; only a chain of layers can be read")
        return first, op

    def _lrn_by_column(self, concat: NodeProto) -> tuple[str, Operator] | None:
        """Recognises LRN as `export` writes it: slices of the channels, each normalised by itself and joined again."""
        norms = [self.producers.get(name, NodeProto()) for name in concat.input]
        if any(norm.op_type != "LRN" or _attributes(norm) != _attributes(norms[0]) for norm in norms):
            return None
        cuts = [self.producers.get(norm.input[0], NodeProto()) for norm in norms]
        if any(cut.op_type != "Slice" or cut.input[0] != cuts[0].input[0] for cut in cuts):
            return None
        bounds = [[np.ravel(self.constants.get(name, [])).tolist() for name in cut.input[1:]] for cut in cuts]
        attributes = _attributes(norms[0]) | {"slices": bounds, "axis": _attributes(concat).get("axis")}
        return cuts[0].input[0], Operator("LRN", norms[0].name, attributes, [])


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    # A float32 is shown with the digits that it was written with: 0.0001, not 9.99999974e-05.
    return {name: float(str(np.float32(v))) if isinstance(v, float) else v for name, v in values.items()}


def _filled(attributes: dict[str, Any], shape: NDArray[Any]) -> NDArray[Any]:
    if prod(shape.tolist()) > MAX_PARAMETERS:
        raise ValueError(f"it has an array of more than {MAX_PARAMETERS:,} values")
    value = numpy_helper.to_array(attributes["value"]).reshape(()) if "value" in attributes else np.float32(0)
    return np.broadcast_to(value, shape.tolist())


def _constant(attributes: dict[str, Any]) -> Any:
    ((kind, value),) = attributes.items()
    return numpy_helper.to_array(value) if kind == "value" else value


def _sliced(attributes: dict[str, Any], values: NDArray[Any], *bounds: NDArray[Any]) -> NDArray[Any]:
    starts, ends, *more = bounds or (attributes["starts"], attributes["ends"])
    axes = more[0] if more else attributes.get("axes", range(len(starts)))
    index = [slice(None)] * values.ndim
    for axis, *limits in zip(axes, starts, ends, *more[1:], strict=True):
        index[axis] = slice(*limits)
    return values[tuple(index)]


_FOLDS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Identity": lambda attributes, values: values,
    "Reshape": lambda attributes, values, shape: values.reshape(shape),
    "Slice": _sliced,
    "Transpose": lambda attributes, values: values.transpose(attributes.get("perm")),
}


def read_layers(operators: Sequence[Operator], crop: int) -> tuple[Table, Weights]:
    """Returns the model's `columns` and `layers`, and its weights. Raises a ValueError that names a bad operator."""
    reader = _Reader(crop)
    for op in operators:
        if op.type not in _OPERATORS:
            raise op.refusal("is not among the layers that a model can have")
        if reader.has_ended and op.type not in _RESHAPES:
            raise op.refusal("comes after the softmax")
        _OPERATORS[op.type](reader, op)
    return reader.finish(), reader.weights


class _Reader:
    def __init__(self, crop: int) -> None:
        self.layers: list[Table] = []
        self.weights: Weights = {}
        self.maps, self.is_flat, self.columns, self.has_ended = Shape(crop, crop, 3), False, 1, False

    def finish(self) -> Table:
        if not self.layers or self.layers[-1]["type"] != "dense":
            raise ValueError("it does not end in a dense layer")
        if (last := self.layers[-1])["units"] == 1 and last["activation"] == "sigmoid":  # the softmax of two classes
            last["activation"] = "none"
        del last["units"], last["weight_std"]
        layers = [{k: v for k, v in layer.items() if k != "reads" or self.columns == 2} for layer in self.layers]
        return {"columns": self.columns, "layers": layers}

    def conv(self, op: Operator) -> None:
        weight, groups = _floats(op, 0), op.attributes.get("group", 1)
        if weight.ndim != 4 or weight.shape[1] * groups != self.maps.channels:
            raise op.refusal(f"has filters of shape {weight.shape}, but its input is {self.maps}")
        if groups > 2:
            raise op.refusal(f"has {groups} groups, and a model has at most two columns")
        self.columns, window = max(self.columns, groups), self._window(op, weight.shape[2:], len(weight))
        layer = {"type": "conv", "filters": len(weight), "reads": "own" if groups == 2 else "all", **window}
        self._add_weighted("conv", layer, weight, _floats(op, 1, [len(weight)], missing=0))

    def dense(self, op: Operator) -> None:
        attributes, weight = op.attributes, _floats(op, 0)
        weight = (weight if attributes.get("transB") else weight.T) * attributes.get("alpha", 1)
        is_row = self.is_flat or self.maps.units == self.maps.channels
        if attributes.get("transA") or not is_row or weight.shape[1:] != (self.maps.units,):
            raise op.refusal(f"has weights of shape {weight.shape}, but its input is {self.maps}")
        bias = _floats(op, 1, [len(weight)], missing=0) * attributes.get("beta", 1)
        self._add_weighted("fc", {"type": "dense", "units": len(weight)}, weight, bias)
        self.maps, self.is_flat = Shape(1, 1, len(weight)), False

    def add(self, op: Operator) -> None:
        """Reads a bias that comes as a separate operator."""
        last, addend = self.layers[-1] if self.layers else {}, _floats(op, 0)
        axes = addend.shape[-3:] if last.get("type") == "conv" else addend.shape[-1:]
        per_channel = (self.maps.channels, 1, 1) if last.get("type") == "conv" else (self.maps.channels,)
        if "weight_std" not in last or last["activation"] != "none" or axes != per_channel:
            raise op.refusal("is not a layer's bias")
        self.weights[last["name"]]["bias"] += _floats(op, 0, [self.maps.channels])

    def activation(self, op: Operator) -> None:
        """Attaches it to the last layer with weights. It is monotonic, so it may move ahead of max pooling."""
        for layer in reversed(self.layers):
            if layer.get("activation") == "none":
                layer["activation"] = op.type.lower()
                return
            if layer["type"] != "max_pool" and layer.get("rescale") != "training":
                break
        raise op.refusal("does not follow a layer that has weights")

    def batch_norm(self, op: Operator) -> None:
        self._require_channels(op)
        names, channels = ("gain", "bias", "mean", "variance"), [self.maps.channels]
        arrays = {name: _floats(op, index, channels) for index, name in enumerate(names)}
        if (arrays["variance"] < 0).any() or op.attributes.get("training_mode"):
            raise op.refusal("has a negative variance, or was exported in training mode")
        if self.layers and "weight_std" in (last := self.layers[-1]) and last["activation"] == "none":
            arrays["mean"] -= self.weights[last["name"]].pop("bias")  # here such a layer has none
        name = f"norm{self._weighted_count}"
        name += "b" * sum(other.startswith(name) for other in self.weights)
        epsilon = op.attributes.get("epsilon", 1e-5)
        self.layers.append({"type": "batch_norm", "name": name, "activation": "none", "epsilon": epsilon})
        self.weights[name] = arrays

    def lrn(self, op: Operator) -> None:
        self._require_channels(op)
        attributes, channels = op.attributes, self.maps.channels
        halves = [[[0], [channels // 2], [1]], [[channels // 2], [channels], [1]]]
        by_column = attributes.get("slices") == halves
        if attributes.get("slices") not in (None, halves, [[[0], [channels], [1]]]) or attributes.get("axis", 1) != 1:
            raise op.refusal("works on a slice that is not a column")
        self.columns, n = max(self.columns, 1 + by_column), attributes["size"]
        constants = {"k": attributes.get("bias", 1.0), "n": n, "beta": attributes.get("beta", 0.75)}
        alpha = float(f"{attributes.get('alpha', 1e-4) / n:.7g}")  # ONNX divides alpha by n
        self.layers.append({"type": "lrn", **constants, "alpha": alpha, "reads": "own" if by_column else "all"})

    def pool(self, op: Operator) -> None:
        window = self._window(op, op.attributes.get("kernel_shape", self.maps[:2]), self.maps.channels)
        if op.attributes.get("count_include_pad") and window["padding"]:
            raise op.refusal("counts its padding towards the average")
        if (window["kernel"], window["stride"]) != (1, 1):  # PyTorch's adaptive pooling leaves such a one
            self.layers.append({"type": "max_pool" if "Max" in op.type else "average_pool", **window})

    def dropout(self, op: Operator) -> None:
        ratio = op.attributes.get("ratio", 0.5) if (given := op.operand(0)) is None else round(given.item(), 6)
        if self.layers:
            self.layers.append({"type": "dropout", "probability": ratio, "rescale": "training"})

    def multiply(self, op: Operator) -> None:
        """Reads a scalar factor: the paper's dropout at test time, or an LRN whose alpha is 0."""
        if (factor := _floats(op, 0)).size != 1 or factor.item() <= 0 or not self.layers:
            raise op.refusal("is not a layer's scaling by one positive number")
        if factor.item() <= 1:
            self.layers.append({"type": "dropout", "probability": 1 - factor.item()})
        else:
            self.layers.append({"type": "lrn", "k": 1 / factor.item(), "alpha": 0.0, "beta": 1.0})

    def reshape(self, op: Operator) -> None:
        """Accepts only flattening each image. The dense layer that follows checks the row's length."""
        target = op.operand(0) if op.type == "Reshape" else None
        if op.attributes.get("axis", 1) not in (1, -1) or (target is not None and (target[1:] > 1).sum() > 1):
            raise op.refusal("does something other than flatten each image")
        self.is_flat = self.maps.units != self.maps.channels

    def softmax(self, op: Operator) -> None:
        if op.attributes.get("axis", 1) not in (1, -1):
            raise op.refusal("is not over the classes")
        self.has_ended = True

    @property
    def _weighted_count(self) -> int:
        return sum("weight" in arrays for arrays in self.weights.values())

    def _add_weighted(self, kind: str, layer: Table, weight: NDArray[Any], bias: NDArray[Any]) -> None:
        """Adds a layer with weights, numbered as in the paper: conv5, then fc6."""
        name = f"{kind}{self._weighted_count + 1}"
        self.layers.append(layer | {"name": name, "activation": "none", "weight_std": "he"})
        self.weights[name] = {"weight": np.ascontiguousarray(weight), "bias": bias}

    def _require_channels(self, op: Operator) -> None:
        if self.is_flat:
            raise op.refusal("works on maps that have been flattened")

    def _window(self, op: Operator, kernel: Sequence[int], channels: int) -> Table:
        """Returns a sliding window's settings, and sets `self.maps` to the shape of its output."""
        self._require_channels(op)
        attributes, strides = op.attributes, op.attributes.get("strides", [1, 1])
        if len(kernel) != 2 or len(set(kernel)) > 1 or len(set(strides)) > 1:
            raise op.refusal("has a window or a stride that is not square")
        if set(attributes.get("dilations", [1])) != {1}:
            raise op.refusal("is dilated")
        size, stride, (top, left, bottom, right) = kernel[0], strides[0], attributes.get("pads", [0] * 4)
        if (rule := attributes.get("auto_pad", b"")).startswith(b"SAME"):
            totals = [max((ceil_div(side, stride) - 1) * stride + size - side, 0) for side in self.maps[:2]]
            top, left = ((total + (rule == b"SAME_LOWER")) // 2 for total in totals)
            bottom, right = totals[0] - top, totals[1] - left
        padding = top if top == bottom == left == right else (top, bottom, left, right)
        rounding = "ceil" if attributes.get("ceil_mode") else "floor"
        table: Table = {"kernel": size, "stride": stride, "padding": padding, "rounding": rounding}
        if size > (15 if "Pool" in op.type else 64) or max(top, bottom, left, right) >= size:
            raise op.refusal("has a larger window, or more padding, than a model allows")
        window = slide(SlidingSpec(**table), self.maps)
        if min(window.out_height, window.out_width) < 1:
            raise op.refusal(f"has a window that is larger than its input, {self.maps}")
        self.maps = Shape(window.out_height, window.out_width, channels)
        return table


def _floats(op: Operator, index: int, shape: Sequence[int] = (), missing: float | None = None) -> NDArray[np.float32]:
    """Returns a float32 copy of an operand, with `shape` if that is given."""
    if (operand := op.operand(index)) is None:
        if missing is None:
            raise op.refusal("lacks an input")
        return np.full(shape, missing, np.float32)
    if operand.dtype.kind in "biucO" or not np.isfinite(values := operand.astype(np.float32)).all():
        raise op.refusal("holds values that are not finite floating-point numbers")
    if shape and values.size != np.prod(shape):
        raise op.refusal(f"has {values.size:,} values where its input has {np.prod(shape):,} channels")
    return values.reshape(shape) if shape else values


_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Identity")
_OPERATORS = {
    "Conv": _Reader.conv,
    **dict.fromkeys(("Gemm", "MatMul"), _Reader.dense),
    "Add": _Reader.add,
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid"), _Reader.activation),
    "BatchNormalization": _Reader.batch_norm,
    "LRN": _Reader.lrn,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _Reader.pool),
    "Dropout": _Reader.dropout,
    "Mul": _Reader.multiply,
    **dict.fromkeys(_RESHAPES, _Reader.reshape),
    "Identity": lambda reader, op: None,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _Reader.softmax),
}
