"""Follows an ONNX graph from its output back to its input, and returns it as one chain of operators."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from alexnet_cupy.interchange.exporting import MAX_PARAMETERS

MAX_NODES, MAX_FIELDS = 5000, 1_000_000
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Identity")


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

    def integers(self, attribute: str, index: int) -> list[int] | None:
        """Returns a list that old opsets give as an attribute, and new ones as an input."""
        values = self.attributes.get(attribute, self.operand(index))
        return None if values is None else list(map(int, values))

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"its {self.type} operator ({self.name}) {reason}")


@dataclass(frozen=True)
class Chain:
    input_name: str
    input_shape: list[int]
    """A dynamic dimension is 0."""
    operators: list[Operator]


def require_few_fields(data: bytes) -> None:
    """Counts a file's protobuf fields before it is parsed, since one of two bytes may take 200 of memory."""
    position, messages = 0, [(ModelProto.DESCRIPTOR, len(data))]  # those that are open, each with its end

    def number() -> int:
        nonlocal position
        start = position
        while data[position] & 0x80 and position < start + 10:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[start:position]))

    with suppress(IndexError):  # the end of the file. If it comes too early, the parser says so.
        for _ in range(MAX_FIELDS):
            while position >= messages[-1][1]:
                messages.pop()
            key, wire_type = divmod(number(), 8)
            value, field = number() if wire_type in (0, 2) else 0, messages[-1][0].fields_by_number.get(key)
            if wire_type == 2 and field and field.message_type:
                messages.append((field.message_type, position + value))
            else:
                position += {1: 8, 2: value, 5: 4}.get(wire_type, 0)
        raise ValueError(f"it has more than {MAX_FIELDS:,} operators, attributes and other fields")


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
                if node.op_type not in ("Cast", "Concat") or sum(map(np.size, operands)) <= 64:  # these two copy
                    self.constants[node.output[0]] = np.asarray(_FOLDS[node.op_type](_attributes(node), *operands))
                    continue
            self.producers[node.output[0]] = node

    def step_back(self, node: NodeProto) -> tuple[str, Operator]:
        """Returns the name of the node's data input, and the node as an Operator."""
        if node.op_type == "Concat" and (by_column := self._lrn_by_column(node)):
            return by_column
        if node.op_type == "Div" and (spelt_out := self._lrn_spelt_out(node)):
            return spelt_out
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

    def _lrn_spelt_out(self, division: NodeProto) -> tuple[str, Operator] | None:
        """Recognises LRN as PyTorch writes it: x / (k + alpha * mean(x * x)) ^ beta.

        The mean is an average pooling of a padded volume whose depth is the channels. Optimisers drop a factor of 1.
        """
        (x, value), ops = division.input, list[Operator]()
        for _ in range(16):
            if (node := self.producers.get(value)) is None or node.op_type == "Div":
                return None
            if node.op_type == "Mul" and list(node.input) == [x, x]:
                break
            if node.op_type == "If":  # PyTorch's older exporter squeezes an axis only if its length is 1
                node = _attributes(node)["then_branch"].node[-1]
                node = NodeProto(op_type=node.op_type, input=node.input[:1], output=node.output)
            value, op = self.step_back(node)
            ops.insert(0, op)
        else:
            return None
        steps = [op for op in ops if op.type not in RESHAPES]
        if not re.fullmatch("(Pad )?AveragePool (Mul )?Add( Pow)?", " ".join(op.type for op in steps)):
            return None
        found = {op.type: op for op in steps}
        pool = found["AveragePool"].attributes
        n, *rest = pool["kernel_shape"]
        if "Pad" in found:
            is_centred = padding_of(found["Pad"], 5) == ([0, 0, n // 2, 0, 0] * 2, 0) and not any(pool.get("pads", []))
        else:
            is_centred = pool.get("pads") == [n // 2, 0, 0] * 2 and pool.get("count_include_pad") == 1
        volume = ops[0].operand(0) if ops[0].type == "Reshape" else None
        if not is_centred or rest != [1, 1] or set(pool.get("strides", [1])) != {1}:
            return None
        names = {"Mul": "alpha", "Add": "bias", "Pow": "beta"}
        constants = {names[op.type]: _as_written(np.asarray(op.operand(0)).item()) for op in steps if op.type in names}
        attributes = {"size": n, "alpha": 1.0, "beta": 1.0, **constants, "depth": None if volume is None else volume[2]}
        return x, Operator("LRN", division.name or division.output[0], attributes, [])


def padding_of(pad: Operator, rank: int) -> tuple[list[int], float]:
    """Returns a Pad's amounts before each axis and then after each, and the value that it fills in."""
    if pad.attributes.get("mode", b"constant") != b"constant":
        raise pad.refusal("does not fill in a constant")
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, pad.integers("axes", 2) or slice(None)] = np.reshape(pad.integers("pads", 0) or [], (2, -1))
    return amounts.ravel().tolist(), pad.attributes.get("value", 0) if (v := pad.operand(1)) is None else v.item()


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: _as_written(value) if isinstance(value, float) else value for name, value in values.items()}


def _as_written(value: float) -> float:
    """Returns a float32 with the digits that it was written with: 0.0001, not 9.99999974e-05."""
    return float(str(np.float32(value)))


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
    "Cast": lambda attributes, values: values.astype(helper.tensor_dtype_to_np_dtype(attributes["to"])),
    "Concat": lambda attributes, *parts: np.concatenate(parts, attributes["axis"]),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Identity": lambda attributes, values: values,
    "Reshape": lambda attributes, values, shape: values.reshape(shape),
    "Slice": _sliced,
    "Transpose": lambda attributes, values: values.transpose(attributes.get("perm")),
}
