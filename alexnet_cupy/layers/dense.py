"""A fully connected layer: z = x W^T."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, ResponseRule, Stream
from alexnet_cupy.backends.patches import ALIGNMENT
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.parameter import Parameter
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.geometry import round_up


class Dense(WeightedLayer):
    def __init__(self, name: str, input: Maps, units: int, rule: ResponseRule, learning: bool, is_last: bool) -> None:
        """The last layer's logits keep full precision, and are padded to align any number of classes."""
        device, self.units = input.device, units
        padded_units = round_up(units, ALIGNMENT) if is_last else units
        shape = (input.images, 1, 1, padded_units)
        z = device.empty(shape, device.master_dtype if is_last else None)
        weight = Parameter(device, (padded_units, input.shape.units), learning, enters_products=True)
        super().__init__(name, input, weight, Maps(device, z, device.empty(shape) if learning else None), rule)

    def multiply(self, stream: Stream) -> None:
        stream.matmul(_rows(self.input.value), self.weight.value.T, _rows(self.product.value))

    def input_gradient(self, stream: Stream) -> None:
        stream.matmul(_rows(self.product.gradient), self.weight.value, _rows(self.input.gradient))

    def weight_gradient(self, stream: Stream) -> None:
        stream.matmul(_rows(self.product.gradient).T, _rows(self.input.value), self.weight.only_part)

    def weight_from_file(self, weights: NDArray[Any]) -> NDArray[Any]:
        """The file orders a unit's inputs by channel first; the maps have channels last."""
        by_pixel = weights.reshape(self.units, self.input.shape.channels, -1).transpose(0, 2, 1)
        return np.pad(by_pixel.reshape(self.units, -1), ((0, len(self.weight.value) - self.units), (0, 0)))

    def weight_to_file(self, weights: NDArray[Any]) -> NDArray[Any]:
        by_channel = weights[: self.units].reshape(self.units, -1, self.input.shape.channels).transpose(0, 2, 1)
        return by_channel.reshape(self.units, -1)

    def bias_from_file(self, bias: NDArray[Any]) -> NDArray[Any]:
        return np.pad(bias, (0, len(self.bias.value) - self.units))

    def bias_to_file(self, bias: NDArray[Any]) -> NDArray[Any]:
        return bias[: self.units]


def _rows(maps: Array) -> Array:
    return maps.reshape(len(maps), -1)
