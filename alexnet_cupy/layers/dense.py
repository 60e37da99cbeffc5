"""A fully connected layer: z = x W^T."""

import numpy as np

from alexnet_cupy.backends.interface import ActivationRule, Array, Stream
from alexnet_cupy.backends.patches import ALIGNMENT
from alexnet_cupy.layers.activation import WeightedLayer
from alexnet_cupy.layers.base import LayerArray, Maps
from alexnet_cupy.models.geometry import Shape, round_up
from alexnet_cupy.models.weights import Arrays


class Dense(WeightedLayer):
    def __init__(
        self, name: str, input: Maps, units: int, rule: ActivationRule | None, learning: bool, is_last: bool
    ) -> None:
        """The last layer's logits keep full precision, and are padded so that any number of classes is aligned."""
        device, self.units = input.device, units
        padded_units = round_up(units, ALIGNMENT) if is_last else units
        z = input.followed_by(Shape(1, 1, padded_units), learning)
        if is_last:
            z.value = device.empty(z.value.shape, device.master_dtype)
        weight = LayerArray(device, (padded_units, input.shape.units), learning, is_weight=True)
        super().__init__(name, input, weight, z, rule)
        self.factors = [_rows(input.value), _rows(z.gradient)] if learning else []
        """x and dz, the factors of the weight gradient. Replicas may replace them with the whole batch's x and dz."""

    def multiply(self, stream: Stream, images: slice) -> None:
        stream.matmul(_rows(self.input.value[images]), self.weight.value.T, _rows(self.product.value[images]))

    def input_gradient(self, stream: Stream) -> None:
        """dx = dz W."""
        stream.matmul(_rows(self.product.gradient), self.weight.value, _rows(self.input.gradient))

    def weight_gradient(self, stream: Stream) -> None:
        """dW = dz^T x."""
        x, dz = self.factors
        stream.matmul(dz.T, x, self.weight.whole_gradient)

    def from_file(self, arrays: Arrays) -> Arrays:
        """The file orders a unit's inputs by channel first; the maps have channels last."""
        if padding := len(self.weight.value) - self.units:
            arrays = {name: np.pad(array, [(0, padding), (0, 0)][: array.ndim]) for name, array in arrays.items()}
        by_channel = arrays["weight"].reshape(len(self.weight.value), self.input.shape.channels, -1)
        return arrays | {"weight": by_channel.swapaxes(1, 2)}  # a view: the upload is the only copy

    def to_file(self, arrays: Arrays) -> Arrays:
        arrays = {name: array[: self.units] for name, array in arrays.items()}
        by_channel = arrays["weight"].reshape(self.units, -1, self.input.shape.channels).swapaxes(1, 2)
        return arrays | {"weight": by_channel.reshape(self.units, -1)}


def _rows(maps: Array) -> Array:
    return maps.reshape(len(maps), -1)
