"""A model as one looks into it: the places at which its maps can be seen, and what part of the image each unit sees."""

from dataclasses import dataclass, replace

from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.schema import Activation, ModelSpec, NamedSpec, SlidingSpec
from alexnet_cupy.models.shapes import ShapedLayer, shape_layers


@dataclass(frozen=True)
class ReceptiveField:
    """The unit at (y, x) depends on a square of the crop, whose corner is (top + y stride, left + x stride)."""

    size: int = 1
    stride: int = 1
    top: int = 0
    left: int = 0

    def after(self, layer: ShapedLayer) -> "ReceptiveField":
        """A window of k units adds k - 1 strides to the field, and padding moves it out of the crop."""
        if layer.spec.type == "dense":
            return replace(self, size=self.size + (max(layer.input[:2]) - 1) * self.stride)
        if not isinstance(layer.spec, SlidingSpec):
            return self
        window, stride = layer.window, self.stride
        size = self.size + (window.size - 1) * stride
        return ReceptiveField(
            size, stride * window.stride, self.top - window.top * stride, self.left - window.left * stride
        )

    def corner(self, y: int, x: int) -> tuple[int, int]:
        return self.top + y * self.stride, self.left + x * self.stride


@dataclass(frozen=True)
class Stage:
    layer: ShapedLayer
    number: int
    """That of the model's layer whose output is shown."""
    field: ReceptiveField
    activation: Activation

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def shape(self) -> Shape:
        return self.layer.output

    @property
    def has_weights(self) -> bool:
        return self.layer.fan_in > 0

    @property
    def is_dense(self) -> bool:
        return self.layer.spec.type == "dense"


def stages_of(model: ModelSpec, classes: int) -> list[Stage]:
    """Dropout is none, since at test time it only scales.

    A layer that leaves its nonlinearity to the batch normalisation after it is one stage with that.
    """
    stages: list[Stage] = []
    field = ReceptiveField()
    for number, layer in enumerate(shape_layers(model, classes)):
        field, activation = field.after(layer), layer.spec.activation if isinstance(layer.spec, NamedSpec) else "none"
        follows_product = number > 0 and getattr(model.layers[number - 1], "activation", None) == "none"
        if layer.spec.type == "batch_norm" and follows_product:
            stages[-1] = replace(stages[-1], number=number, activation=activation)
        elif layer.spec.type != "dropout":
            stages.append(Stage(layer, number, field, activation))
    return stages
