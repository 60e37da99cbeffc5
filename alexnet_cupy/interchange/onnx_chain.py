"""Finds the way from an ONNX graph's input to its output, and the constants that hang off it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from alexnet_cupy.interchange.onnx_graph import MAX_PARAMETERS

MAX_NODES = 5000


@dataclass(frozen=True)
class Link:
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
    links: list[Link]


def read_chain(graph: GraphProto) -> Chain:
    """Raises a ValueError that says what cannot be read."""
    if len(graph.node) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} operators")
    if len(graph.output) != 1:
        raise ValueError(f"it has {len(graph.output)} outputs, not one")
    walker = _Walker(graph)
    value, links = graph.output[0].name, list[Link]()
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

    def step_back(self, node: NodeProto) -> tuple[str, Link]:
        """The value that `node` works on, and what it does to it."""
        if node.op_type == "Concat" and (by_column := self._lrn_by_column(node)):
            return by_column
        operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        first, *others = node.input or [""]
        if operator in ("Add", "Mul") and first in self.constants:
            first, others = others[0], [first]
        link = Link(operator, node.name or node.output[0], _attributes(node), list(map(self.constants.get, others)))
        # A Reshape's target is often computed, from the size of the batch.
        if operator != "Reshape" and any(name and name not in self.constants for name in others):
            raise link.refusal("joins two branches, or computes its weights; only a chain of layers can be read")
        return first, link

    def _lrn_by_column(self, concat: NodeProto) -> tuple[str, Link] | None:
        """As `export` writes it: slices of the channels, each normalised by itself, and joined again."""
        norms = [self.makers.get(name, NodeProto()) for name in concat.input]
        if any(norm.op_type != "LRN" or _attributes(norm) != _attributes(norms[0]) for norm in norms):
            return None
        cuts = [self.makers.get(norm.input[0], NodeProto()) for norm in norms]
        if any(cut.op_type != "Slice" or cut.input[0] != cuts[0].input[0] for cut in cuts):
            return None
        bounds = [[np.ravel(self.constants.get(name, [])).tolist() for name in cut.input[1:]] for cut in cuts]
        attributes = _attributes(norms[0]) | {"slices": bounds, "axis": _attributes(concat).get("axis")}
        return cuts[0].input[0], Link("LRN", norms[0].name, attributes, [])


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
