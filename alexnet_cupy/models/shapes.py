"""Follows an image through a model, to find each layer's shape, cost and receptive field."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod, sqrt
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import Shape, Window, ceil_div
from alexnet_cupy.models.schema import (
    Activation,
    ConvSpec,
    DenseSpec,
    LayerSpec,
    ModelSpec,
    NamedSpec,
    SlidingSpec,
    WeightedSpec,
)

MAX_PARAMETERS = 2_000_000_000


class ArraySpec(NamedTuple):
    """One of a layer's arrays, as stored in the weights file. It is initialised as Gaussian if `deviation` is set."""

    shape: tuple[int, ...]
    constant: float = 0
    deviation: float = 0
    column_axis: int = 0
    learns: bool = True
    """True for a parameter, which has momentum. False for a buffer, which is only saved."""


@dataclass(frozen=True)
class ShapedLayer:
    """A layer and its shapes, for both columns together."""

    spec: LayerSpec
    input: Shape
    output: Shape
    window: Window
    groups: int
    """2 if each column's filters see only that column's maps, and otherwise 1."""
    has_bias: bool = True

    @property
    def name(self) -> str:
        return self.spec.name if isinstance(self.spec, NamedSpec) else self.spec.type

    @property
    def reads_both_columns(self) -> bool:
        if self.spec.type == "lrn":
            return self.spec.reads == "all"
        return isinstance(self.spec, WeightedSpec) and self.groups == 1

    @property
    def fan_in(self) -> int:
        if isinstance(self.spec, ConvSpec):
            return self.input.channels // self.groups * self.window.size**2
        return self.input.units if isinstance(self.spec, DenseSpec) else 0

    @property
    def overhang(self) -> tuple[int, int, int, int]:
        """How far the windows reach past the top, bottom, left and right: the padding, and any rounding up."""
        _, _, top, left, rows, columns = self.window
        bottom, right = self.window.span(rows) - top - self.input[0], self.window.span(columns) - left - self.input[1]
        return top, max(bottom, 0), left, max(right, 0)

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The layer's parameters and buffers. Initialising, saving, loading and exporting all follow this."""
        spec, size = self.spec, self.window.size
        units = tuple(self.output) if spec.type == "local" else (self.output.channels,)
        if spec.type == "batch_norm":
            return {
                "gain": ArraySpec(units, constant=1),
                "bias": ArraySpec(units),
                "mean": ArraySpec(units, learns=False),
                "variance": ArraySpec(units, constant=1, learns=False),
            }
        if not isinstance(spec, WeightedSpec):
            return {}
        inputs = (self.fan_in // size**2, size, size) if isinstance(spec, ConvSpec) else (self.fan_in,)
        deviation = sqrt(2 / self.fan_in) if spec.weight_std == "he" else spec.weight_std
        weight = ArraySpec((*units, *inputs), deviation=deviation, column_axis=len(units) - 1)
        bias = ArraySpec(units, constant=spec.bias, column_axis=len(units) - 1)
        return {"weight": weight, "bias": bias} if self.has_bias else {"weight": weight}

    @property
    def parameters(self) -> int:
        return sum(prod(array.shape) for array in self.arrays.values() if array.learns)

    @property
    def multiply_adds(self) -> int:
        return self.output.units * self.fan_in


def shape_layers(model: ModelSpec, classes: int) -> list[ShapedLayer]:
    layers = []
    maps = Shape(model.input.crop, model.input.crop, 3)
    for number, (spec, following) in enumerate(zip_longest(model.layers, model.layers[1:]), 1):
        window = slide(spec, maps) if isinstance(spec, SlidingSpec) else Window(1, 1, 0, 0, *maps[:2])
        if min(window.out_height, window.out_width) < 1:
            raise AlexNetError(
                f"Layer {number} of {model.name} has a {window.size}-pixel kernel, but its input is only "
                f"{maps.height}x{maps.width}. Use a larger crop, more padding or fewer strides."
            )
        if isinstance(spec, DenseSpec):
            output = Shape(1, 1, spec.units or classes)
        else:
            output = Shape(window.out_height, window.out_width, spec.filters if isinstance(spec, ConvSpec) else maps[2])
        groups = model.columns if isinstance(spec, ConvSpec) and spec.reads == "own" else 1
        layers.append(ShapedLayer(spec, maps, output, window, groups, not _cancels_bias(spec, following)))
        maps = output
    if (total := sum(layer.parameters for layer in layers)) > MAX_PARAMETERS:
        raise AlexNetError(
            f"{model.name} has {total:,} parameters, and the limit is {MAX_PARAMETERS:,}. Make it smaller."
        )
    return layers


def weighted_layers(model: ModelSpec, classes: int) -> list[ShapedLayer]:
    return [layer for layer in shape_layers(model, classes) if layer.fan_in]


def declared_arrays(model: ModelSpec, classes: int) -> dict[str, dict[str, ArraySpec]]:
    return {layer.name: layer.arrays for layer in shape_layers(model, classes) if layer.arrays}


def hidden_units(model: ModelSpec) -> int:
    """Returns the width of the last hidden layer."""
    *hidden, last = weighted_layers(model, classes=1)
    if not hidden:
        raise AlexNetError(f"{model.name} has no hidden layer, and so no features. Choose another model.")
    return last.fan_in


def _cancels_bias(spec: LayerSpec, following: LayerSpec | None) -> bool:
    """Returns whether a following batch normalisation would subtract the layer's bias along with the mean."""
    is_linear = isinstance(spec, WeightedSpec) and spec.type != "local" and spec.activation == "none"
    return is_linear and following is not None and following.type == "batch_norm"


def slide(spec: SlidingSpec, maps: Shape) -> Window:
    def count(length: int, before: int, after: int) -> int:
        room = before + length + after - spec.kernel
        if room < 0 or spec.rounding == "floor":
            return room // spec.stride + 1
        # Rounding up adds a window that overhangs, unless it would start beyond the map.
        return min(ceil_div(room, spec.stride) + 1, ceil_div(before + length, spec.stride))

    top, bottom, left, right = spec.edges
    out_height, out_width = count(maps.height, top, bottom), count(maps.width, left, right)
    return Window(spec.kernel, spec.stride, top, left, out_height, out_width)


@dataclass(frozen=True)
class ReceptiveField:
    """The unit at (y, x) depends on a square of the crop, whose corner is (top + y stride, left + x stride)."""

    size: int = 1
    stride: int = 1
    top: int = 0
    left: int = 0

    def after(self, layer: ShapedLayer) -> "ReceptiveField":
        """Returns the field after this layer. A window of k units adds k - 1 strides, and padding shifts the corner."""
        window, stride = layer.window, self.stride
        k = max(layer.input[:2]) if layer.spec.type == "dense" else window.size
        size = self.size + (k - 1) * stride
        return ReceptiveField(
            size, stride * window.stride, self.top - window.top * stride, self.left - window.left * stride
        )

    def corner(self, y: int, x: int) -> tuple[int, int]:
        return self.top + y * self.stride, self.left + x * self.stride


@dataclass(frozen=True)
class Stage:
    """A layer whose output a user can ask for by name."""

    name: str
    layer: ShapedLayer
    number: int
    """The index of the model's layer that writes this output."""
    field: ReceptiveField
    activation: Activation
    """The last nonlinearity that the output has passed through."""
    is_dense: bool

    @property
    def shape(self) -> Shape:
        return self.layer.output

    @property
    def has_weights(self) -> bool:
        return self.layer.fan_in > 0

    @property
    def axes(self) -> tuple[int, ...]:
        """One image's shape as users get it, which is PyTorch's."""
        return (self.shape.channels,) if self.is_dense else (self.shape.channels, *self.shape[:2])

    @property
    def has_maps(self) -> bool:
        return self.shape.units > self.shape.channels


def stages_of(model: ModelSpec, classes: int) -> list[Stage]:
    """Returns a stage for each layer except dropout, which only scales at test time.

    A layer with no nonlinearity forms one stage with the batch normalisation that follows it.
    LRN and pooling have Caffe's names: norm2 and pool2 follow the second layer with weights.
    """
    stages: list[Stage] = []
    activation: Activation = "none"
    field, is_dense, taken = ReceptiveField(), False, set(declared_arrays(model, classes))
    for number, layer in enumerate(shape_layers(model, classes)):
        spec, name, field = layer.spec, layer.name, field.after(layer)
        is_dense = spec.type == "dense" if layer.fan_in else is_dense
        if isinstance(spec, NamedSpec):
            activation = spec.activation
        elif spec.type == "dropout":
            continue
        else:
            name = ("norm" if spec.type == "lrn" else "pool") + str(sum(stage.has_weights for stage in stages))
            taken.add(name := unused_name(name, taken))
        if spec.type == "batch_norm" and getattr(model.layers[number - 1], "activation", None) == "none":
            stages[-1] = replace(stages[-1], number=number, activation=activation)
        else:
            stages.append(Stage(name, layer, number, field, activation, is_dense))
    return stages


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "b"
    return name


def layers_by_stage(model: ModelSpec, classes: int) -> Iterator[tuple[Stage, list[ShapedLayer]]]:
    """Yields each stage with the layers that compute it. Dropout goes with the stage after it."""
    layers, start = shape_layers(model, classes), 0
    for stage in stages_of(model, classes):
        yield stage, layers[start : stage.number + 1]
        start = stage.number + 1


def stage_called(name: str, stages: Sequence[Stage]) -> Stage:
    for stage in stages:
        if stage.name == name:
            return stage
    raise AlexNetError(f"The net has no layer called {name}. Choose from: {', '.join(stage.name for stage in stages)}.")
