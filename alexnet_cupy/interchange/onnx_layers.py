"""Turns a chain of ONNX operators into a model's layers and weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.interchange.onnx_chain import RESHAPES, Operator, padding_of
from alexnet_cupy.models.geometry import Shape, ceil_div
from alexnet_cupy.models.schema import SlidingSpec
from alexnet_cupy.models.shapes import slide
from alexnet_cupy.models.weights import Arrays, Weights

Table = dict[str, Any]

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def read_layers(operators: Sequence[Operator], crop: int, channels_last: bool) -> tuple[Table, Weights]:
    """Returns the model's `columns` and `layers`, and its weights. Raises a ValueError that names a bad operator."""
    reader = _Reader(crop, channels_last)
    for op in operators:
        if op.type not in _OPERATORS:
            raise op.refusal("is not among the layers that a model can have")
        if reader.has_ended and op.type not in RESHAPES:
            raise op.refusal("comes after the softmax")
        if reader.pad and op.type not in ("Conv", "MaxPool", "Transpose"):
            raise reader.pad.refusal("is not followed by a Conv or a MaxPool")
        _OPERATORS[op.type](reader, op)
    return reader.finish(), reader.weights


class _Reader:
    def __init__(self, crop: int, channels_last: bool) -> None:
        self.layers: list[Table] = []
        self.weights: Weights = {}
        self.maps, self.is_flat, self.columns, self.has_ended = Shape(crop, crop, 3), False, 1, False
        self.channels_last = channels_last
        """The layout of the graph's current value, or of the maps that it was flattened from."""
        self.pad: Operator | None = None
        self.edges = np.zeros(4, np.int64)
        """A Pad that waits for its window, and its top, left, bottom and right."""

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
        is_row = self.is_flat or self._is_one_pixel
        if attributes.get("transA") or not is_row or weight.shape[1:] != (self.maps.units,):
            raise op.refusal(f"has weights of shape {weight.shape}, but its input is {self.maps}")
        if self.channels_last:
            weight = weight.reshape(-1, *self.maps).transpose(0, 3, 1, 2).reshape(weight.shape)
        bias = _floats(op, 1, [len(weight)], missing=0) * attributes.get("beta", 1)
        self._add_weighted("fc", {"type": "dense", "units": len(weight)}, weight, bias)
        self.maps, self.is_flat, self.channels_last = Shape(1, 1, len(weight)), False, False

    def add(self, op: Operator) -> None:
        """Reads a bias that comes as a separate operator."""
        if not (arrays := self._open_arrays):
            raise op.refusal("is not a layer's bias")
        arrays["bias"] += self._per_channel(op)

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
        self._add_batch_norm(arrays, op.attributes.get("epsilon", 1e-5))

    def _add_batch_norm(self, arrays: Arrays, epsilon: float) -> None:
        if "weight" in self._open_arrays:
            arrays["mean"] -= self._open_arrays.pop("bias")  # here such a layer has none
        name = f"norm{self._weighted_count}"
        name += "b" * sum(other.startswith(name) for other in self.weights)
        self.layers.append({"type": "batch_norm", "name": name, "activation": "none", "epsilon": epsilon})
        self.weights[name] = arrays

    def lrn(self, op: Operator) -> None:
        self._require_channels(op)
        attributes, channels = op.attributes, self.maps.channels
        halves = [[[0], [channels // 2], [1]], [[channels // 2], [channels], [1]]]
        by_column = attributes.get("slices") == halves
        if attributes.get("slices") not in (None, halves, [[[0], [channels], [1]]]) or attributes.get("axis", 1) != 1:
            raise op.refusal("works on a slice that is not a column")
        if attributes.get("depth") not in (None, -1, 0, channels):
            raise op.refusal("does not normalise across the channels")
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

    def reduce(self, op: Operator) -> None:
        """Reads a mean or a maximum over the height and the width as global pooling."""
        if sorted(axis % 4 for axis in op.integers("axes", 0) or []) != ([1, 2] if self.channels_last else [2, 3]):
            raise op.refusal("is not over the height and the width")
        was_last, self.channels_last = self.channels_last, False
        self.pool(op)
        self.channels_last = was_last

    def keep_pad(self, op: Operator) -> None:
        """Keeps the amounts for the next window, whose padding they become."""
        amounts = np.reshape(padding_of(op, 4)[0], (2, 4))
        before, after = amounts[:, TO_CHANNELS_FIRST] if self.channels_last else amounts
        if self.is_flat or before[:2].any() or after[:2].any():
            raise op.refusal("pads something other than the height and the width")
        self.pad, self.edges = op, np.r_[before[2:], after[2:]]

    def transpose(self, op: Operator) -> None:
        if self.is_flat or op.attributes.get("perm") != (TO_CHANNELS_FIRST if self.channels_last else TO_CHANNELS_LAST):
            raise op.refusal("does something other than move the channels first or last")
        self.channels_last = not self.channels_last

    def dropout(self, op: Operator) -> None:
        ratio = op.attributes.get("ratio", 0.5) if (given := op.operand(0)) is None else round(given.item(), 6)
        if self.layers:
            self.layers.append({"type": "dropout", "probability": ratio, "rescale": "training"})

    def multiply(self, op: Operator) -> None:
        """Reads a scalar factor: the paper's dropout at test time, or an LRN whose alpha is 0."""
        if (factor := _floats(op, 0)).size > 1 and self.layers:
            self._scale_channels(self._per_channel(op))
            return
        if factor.size != 1 or factor.item() <= 0 or not self.layers:
            raise op.refusal("is not a layer's scaling by one positive number")
        if factor.item() <= 1:
            self.layers.append({"type": "dropout", "probability": 1 - factor.item()})
        else:
            self.layers.append({"type": "lrn", "k": 1 / factor.item(), "alpha": 0.0, "beta": 1.0})

    def _scale_channels(self, gain: NDArray[np.float32]) -> None:
        """Reads Keras's batch normalisation, which it writes as a Mul and an Add, without its statistics."""
        if "weight" in (arrays := self._open_arrays):
            arrays.update({name: np.ascontiguousarray((array.T * gain).T) for name, array in arrays.items()})
        else:
            bias, mean, variance = np.zeros_like(gain), np.zeros_like(gain), np.full_like(gain, 1 - 1e-5)
            self._add_batch_norm({"gain": gain, "bias": bias, "mean": mean, "variance": variance}, 1e-5)

    def reshape(self, op: Operator) -> None:
        """Accepts only flattening each image. The dense layer that follows checks the row's length."""
        target = op.operand(0) if op.type == "Reshape" else None
        if op.attributes.get("axis", 1) not in (1, -1) or (target is not None and (target[1:] > 1).sum() > 1):
            raise op.refusal("does something other than flatten each image")
        self.is_flat = not self._is_one_pixel

    def softmax(self, op: Operator) -> None:
        if op.attributes.get("axis", 1) not in (1, -1):
            raise op.refusal("is not over the classes")
        self.has_ended = True

    @property
    def _weighted_count(self) -> int:
        return sum("weight" in arrays for arrays in self.weights.values())

    @property
    def _is_one_pixel(self) -> bool:
        """Then flattening and transposing change nothing."""
        return self.maps.units == self.maps.channels

    @property
    def _open_arrays(self) -> Arrays:
        """The last layer's arrays if it has no nonlinearity yet, and so can take in a bias or a scale."""
        is_open = self.layers and self.layers[-1].get("activation") == "none"
        return self.weights[self.layers[-1]["name"]] if is_open else {}

    def _per_channel(self, op: Operator) -> NDArray[np.float32]:
        axes = (self.maps.channels,) if self.channels_last else (self.maps.channels, 1, 1)
        if self.is_flat or not (self._is_one_pixel or _floats(op, 0).shape[-len(axes) :] == axes):
            raise op.refusal("does not have one value for each channel")
        return _floats(op, 0, [self.maps.channels])

    def _add_weighted(self, kind: str, layer: Table, weight: NDArray[Any], bias: NDArray[Any]) -> None:
        """Adds a layer with weights, numbered as in the paper: conv5, then fc6."""
        name = f"{kind}{self._weighted_count + 1}"
        self.layers.append(layer | {"name": name, "activation": "none", "weight_std": "he"})
        self.weights[name] = {"weight": np.ascontiguousarray(weight), "bias": bias}

    def _require_channels(self, op: Operator) -> None:
        if self.is_flat:
            raise op.refusal("works on maps that have been flattened")
        if self.channels_last and not self._is_one_pixel:
            raise op.refusal("works on maps whose channels are last")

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
        if self.pad:
            self._require_neutral(self.pad, op)
            top, left, bottom, right = (self.edges + np.array([top, left, bottom, right])).tolist()
            self.pad = None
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

    def _require_neutral(self, pad: Operator, op: Operator) -> None:
        """A Pad can become the window's own padding if its value adds nothing to a sum, or never wins a maximum."""
        last = next((layer["activation"] for layer in reversed(self.layers) if "activation" in layer), "none")
        value, least = padding_of(pad, 4)[1], 0 if last in ("relu", "sigmoid") else np.finfo(np.float32).min
        if not (value == 0 if op.type == "Conv" else value <= least):
            raise pad.refusal(f"fills in {value:g}, which would count in the {op.type} after it")
        if op.attributes.get("ceil_mode") or op.attributes.get("auto_pad", b"").startswith(b"SAME"):
            raise pad.refusal(f"comes before a {op.type} that rounds its size up")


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


_OPERATORS = {
    "Conv": _Reader.conv,
    **dict.fromkeys(("Gemm", "MatMul"), _Reader.dense),
    "Add": _Reader.add,
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid"), _Reader.activation),
    "BatchNormalization": _Reader.batch_norm,
    "LRN": _Reader.lrn,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _Reader.pool),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), _Reader.reduce),
    "Pad": _Reader.keep_pad,
    "Transpose": _Reader.transpose,
    "Dropout": _Reader.dropout,
    "Mul": _Reader.multiply,
    **dict.fromkeys(RESHAPES, _Reader.reshape),
    "Identity": lambda reader, op: None,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _Reader.softmax),
}
