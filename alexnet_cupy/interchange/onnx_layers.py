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
from alexnet_cupy.models.weights import Arrays, Weights

MAX_NODES = 5000

Table = dict[str, Any]


@dataclass(frozen=True)
class ChainNode:
    """An operator on the way."""

    operator: str
    name: str
    attributes: dict[str, Any]
    operands: list[NDArray[Any] | None]
    """Its other inputs. None if one is left out."""

    def operand(self, place: int) -> NDArray[Any] | None:
        return self.operands[place] if place < len(self.operands) else None

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"its {self.operator} operator ({self.name}) {reason}")


@dataclass(frozen=True)
class Chain:
    input_name: str
    input_shape: list[int]
    """0 where it is left open."""
    links: list[ChainNode]


def read_chain(graph: GraphProto) -> Chain:
    """Raises a ValueError that says what cannot be read."""
    if len(graph.node) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} operators")
    if len(graph.output) != 1:
        raise ValueError(f"it has {len(graph.output)} outputs, not one")
    walker = _Walker(graph)
    value, links = graph.output[0].name, list[ChainNode]()
    while value in walker.makers:
        if len(links) > len(graph.node):
            raise ValueError("it runs in a circle")
        value, link = walker.step_back(walker.makers[value])
        links.append(link)
    input = next((input for input in graph.input if input.name == value), None)
    if input is None or value in walker.constants:
        raise ValueError("its output does not come from an input")
    return Chain(value, [side.dim_value for side in input.type.tensor_type.shape.dim], links[::-1])


class _Walker:
    def __init__(self, graph: GraphProto) -> None:
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.makers: dict[str, NodeProto] = {}
        for node in graph.node:  # ONNX lists them in order
            if node.op_type in _FOLDS and all(name in self.constants for name in node.input):
                operands = [self.constants[name] for name in node.input]
                self.constants[node.output[0]] = np.asarray(_FOLDS[node.op_type](_attributes(node), *operands))
            else:
                self.makers[node.output[0]] = node

    def step_back(self, node: NodeProto) -> tuple[str, ChainNode]:
        """The value that `node` works on, and what it does to it."""
        if node.op_type == "Concat" and (by_column := self._lrn_by_column(node)):
            return by_column
        operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        first, *others = node.input or [""]
        if operator in ("Add", "Mul") and first in self.constants:
            first, others = others[0], [first]
        link = ChainNode(
            operator, node.name or node.output[0], _attributes(node), list(map(self.constants.get, others))
        )
        # A Reshape's target is often computed, from the size of the batch.
        if operator != "Reshape" and any(name and name not in self.constants for name in others):
            raise link.refusal("joins two branches, or computes its weights; only a chain of layers can be read")
        return first, link

    def _lrn_by_column(self, concat: NodeProto) -> tuple[str, ChainNode] | None:
        """As `export` writes it: slices of the channels, each normalised by itself, and joined again."""
        norms = [self.makers.get(name, NodeProto()) for name in concat.input]
        if any(norm.op_type != "LRN" or _attributes(norm) != _attributes(norms[0]) for norm in norms):
            return None
        cuts = [self.makers.get(norm.input[0], NodeProto()) for norm in norms]
        if any(cut.op_type != "Slice" or cut.input[0] != cuts[0].input[0] for cut in cuts):
            return None
        bounds = [[np.ravel(self.constants.get(name, [])).tolist() for name in cut.input[1:]] for cut in cuts]
        attributes = _attributes(norms[0]) | {"slices": bounds, "axis": _attributes(concat).get("axis")}
        return cuts[0].input[0], ChainNode("LRN", norms[0].name, attributes, [])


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
    for axis, *own in zip(axes, starts, ends, *more[1:], strict=True):
        index[axis] = slice(*own)
    return values[tuple(index)]


_FOLDS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Identity": lambda attributes, values: values,
    "Reshape": lambda attributes, values, shape: values.reshape(shape),
    "Slice": _sliced,
    "Transpose": lambda attributes, values: values.transpose(attributes.get("perm")),
}


def read_layers(links: Sequence[ChainNode], crop: int) -> tuple[Table, Weights]:
    """The model file's `columns` and `layers`. Raises a ValueError that names an operator which cannot be read."""
    reader = _Reader(crop)
    for link in links:
        if link.operator not in _OPERATORS:
            raise link.refusal("is not among the layers that a model can have")
        if reader.has_ended and link.operator not in _RESHAPES:
            raise link.refusal("comes after the softmax")
        _OPERATORS[link.operator](reader, link)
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
        layers = [{k: v for k, v in own.items() if k != "reads" or self.columns == 2} for own in self.layers]
        return {"columns": self.columns, "layers": layers}

    def conv(self, link: ChainNode) -> None:
        weight, groups = _floats(link, 0), link.attributes.get("group", 1)
        if weight.ndim != 4 or weight.shape[1] * groups != self.maps.channels:
            raise link.refusal(f"has filters of shape {weight.shape}, but its input is {self.maps}")
        if groups > 2:
            raise link.refusal(f"has {groups} groups, and a model has at most two columns")
        self.columns, window = max(self.columns, groups), self._window(link, weight.shape[2:], len(weight))
        layer = {"type": "conv", "filters": len(weight), "reads": "own" if groups == 2 else "all", **window}
        self._add_weighted("conv", layer, weight, _floats(link, 1, [len(weight)], missing=0))

    def dense(self, link: ChainNode) -> None:
        attributes, weight = link.attributes, _floats(link, 0)
        weight = (weight if attributes.get("transB") else weight.T) * attributes.get("alpha", 1)
        is_row = self.is_flat or self.maps.units == self.maps.channels
        if attributes.get("transA") or not is_row or weight.shape[1:] != (self.maps.units,):
            raise link.refusal(f"has weights of shape {weight.shape}, but its input is {self.maps}")
        bias = _floats(link, 1, [len(weight)], missing=0) * attributes.get("beta", 1)
        self._add_weighted("fc", {"type": "dense", "units": len(weight)}, weight, bias)
        self.maps, self.is_flat = Shape(1, 1, len(weight)), False

    def add(self, link: ChainNode) -> None:
        """A bias that comes as an operator of its own."""
        last, addend = self.layers[-1] if self.layers else {}, _floats(link, 0)
        axes = addend.shape[-3:] if last.get("type") == "conv" else addend.shape[-1:]
        per_channel = (self.maps.channels, 1, 1) if last.get("type") == "conv" else (self.maps.channels,)
        if "weight_std" not in last or last["activation"] != "none" or axes != per_channel:
            raise link.refusal("is not a layer's bias")
        self.weights[last["name"]]["bias"] += _floats(link, 0, [self.maps.channels])

    def activation(self, link: ChainNode) -> None:
        """It never falls, so it makes no difference if it comes after a maximum."""
        for layer in reversed(self.layers):
            if layer.get("activation") == "none":
                layer["activation"] = link.operator.lower()
                return
            if layer["type"] != "max_pool" and layer.get("rescale") != "training":
                break
        raise link.refusal("does not follow a layer that has weights")

    def batch_norm(self, link: ChainNode) -> None:
        self._require_channels(link)
        names, channels = ("gain", "bias", "mean", "variance"), [self.maps.channels]
        arrays = {name: _floats(link, place, channels) for place, name in enumerate(names)}
        if (arrays["variance"] < 0).any() or link.attributes.get("training_mode"):
            raise link.refusal("has a negative variance, or was exported in training mode")
        if self.layers and "weight_std" in (last := self.layers[-1]) and last["activation"] == "none":
            arrays["mean"] -= self.weights[last["name"]].pop("bias")  # here such a layer has none
        name = f"norm{self._weighted_count}"
        name += "b" * sum(own.startswith(name) for own in self.weights)
        epsilon = link.attributes.get("epsilon", 1e-5)
        self.layers.append({"type": "batch_norm", "name": name, "activation": "none", "epsilon": epsilon})
        self.weights[name] = arrays

    def lrn(self, link: ChainNode) -> None:
        """ONNX divides alpha by n."""
        self._require_channels(link)
        attributes, channels = link.attributes, self.maps.channels
        halves = [[[0], [channels // 2], [1]], [[channels // 2], [channels], [1]]]
        by_column = attributes.get("slices") == halves
        if attributes.get("slices") not in (None, halves, [[[0], [channels], [1]]]) or attributes.get("axis", 1) != 1:
            raise link.refusal("works on a slice that is not a column")
        self.columns, n = max(self.columns, 1 + by_column), attributes["size"]
        constants = {"k": attributes.get("bias", 1.0), "n": n, "beta": attributes.get("beta", 0.75)}
        alpha = float(f"{attributes.get('alpha', 1e-4) / n:.7g}")
        self.layers.append({"type": "lrn", **constants, "alpha": alpha, "reads": "own" if by_column else "all"})

    def pool(self, link: ChainNode) -> None:
        window = self._window(link, link.attributes.get("kernel_shape", self.maps[:2]), self.maps.channels)
        if link.attributes.get("count_include_pad") and window["padding"]:
            raise link.refusal("counts its padding towards the average")
        if (window["kernel"], window["stride"]) != (1, 1):  # PyTorch's adaptive pooling leaves such a one
            self.layers.append({"type": "max_pool" if "Max" in link.operator else "average_pool", **window})

    def dropout(self, link: ChainNode) -> None:
        ratio = link.attributes.get("ratio", 0.5) if (given := link.operand(0)) is None else round(given.item(), 6)
        if self.layers:
            self.layers.append({"type": "dropout", "probability": ratio, "rescale": "training"})

    def multiply(self, link: ChainNode) -> None:
        """By one number: what is left of the paper's dropout at test time, or of an LRN whose alpha is 0."""
        if (factor := _floats(link, 0)).size != 1 or factor.item() <= 0 or not self.layers:
            raise link.refusal("is not a layer's scaling by one positive number")
        if factor.item() <= 1:
            self.layers.append({"type": "dropout", "probability": 1 - factor.item()})
        else:
            self.layers.append({"type": "lrn", "k": 1 / factor.item(), "alpha": 0.0, "beta": 1.0})

    def reshape(self, link: ChainNode) -> None:
        """Only into a row for each image. The dense layer that follows checks the row's length."""
        target = link.operand(0) if link.operator == "Reshape" else None
        if link.attributes.get("axis", 1) not in (1, -1) or (target is not None and (target[1:] > 1).sum() > 1):
            raise link.refusal("does something other than flatten each image")
        self.is_flat = self.maps.units != self.maps.channels

    def softmax(self, link: ChainNode) -> None:
        if link.attributes.get("axis", 1) not in (1, -1):
            raise link.refusal("is not over the classes")
        self.has_ended = True

    @property
    def _weighted_count(self) -> int:
        return sum("weight" in arrays for arrays in self.weights.values())

    def _add_weighted(self, kind: str, layer: Table, weight: NDArray[Any], bias: NDArray[Any]) -> None:
        """Numbered as in the paper: conv5, then fc6."""
        name = f"{kind}{self._weighted_count + 1}"
        self.layers.append(layer | {"name": name, "activation": "none", "weight_std": "he"})
        arrays: Arrays = {"weight": np.ascontiguousarray(weight), "bias": bias}
        self.weights[name] = arrays

    def _require_channels(self, link: ChainNode) -> None:
        if self.is_flat:
            raise link.refusal("works on maps that have been flattened")

    def _window(self, link: ChainNode, kernel: Sequence[int], channels: int) -> Table:
        """Also moves on to the maps that it gives."""
        self._require_channels(link)
        attributes, strides = link.attributes, link.attributes.get("strides", [1, 1])
        if len(kernel) != 2 or len(set(kernel)) > 1 or len(set(strides)) > 1:
            raise link.refusal("has a window or a stride that is not square")
        if set(attributes.get("dilations", [1])) != {1}:
            raise link.refusal("is dilated")
        size, stride, (top, left, bottom, right) = kernel[0], strides[0], attributes.get("pads", [0] * 4)
        if (rule := attributes.get("auto_pad", b"")).startswith(b"SAME"):
            totals = [max((ceil_div(side, stride) - 1) * stride + size - side, 0) for side in self.maps[:2]]
            top, left = ((total + (rule == b"SAME_LOWER")) // 2 for total in totals)
            bottom, right = totals[0] - top, totals[1] - left
        padding = top if top == bottom == left == right else (top, bottom, left, right)
        rounding = "ceil" if attributes.get("ceil_mode") else "floor"
        table: Table = {"kernel": size, "stride": stride, "padding": padding, "rounding": rounding}
        if size > (15 if "Pool" in link.operator else 64) or max(top, bottom, left, right) >= size:
            raise link.refusal("has a larger window, or more padding, than a model allows")
        window = slide(SlidingSpec(**table), self.maps)
        if min(window.out_height, window.out_width) < 1:
            raise link.refusal(f"has a window that is larger than its input, {self.maps}")
        self.maps = Shape(window.out_height, window.out_width, channels)
        return table


def _floats(
    link: ChainNode, place: int, shape: Sequence[int] = (), missing: float | None = None
) -> NDArray[np.float32]:
    """A float32 copy of an operand, with `shape` if that is given."""
    if (operand := link.operand(place)) is None:
        if missing is None:
            raise link.refusal("lacks an input")
        return np.full(shape, missing, np.float32)
    if operand.dtype.kind in "biucO" or not np.isfinite(values := operand.astype(np.float32)).all():
        raise link.refusal("holds values that are not finite floating-point numbers")
    if shape and values.size != np.prod(shape):
        raise link.refusal(f"has {values.size:,} values where its input has {np.prod(shape):,} channels")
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
    "Identity": lambda reader, link: None,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _Reader.softmax),
}
