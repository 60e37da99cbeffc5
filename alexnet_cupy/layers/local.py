"""A locally connected layer: a convolution with weights and biases of its own at every position."""

import numpy as np

from alexnet_cupy.backends.interface import Array, ResponseRule, Stream
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.layers.arrays import LayerArray
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.convolution import filters_to_patches, patches_to_filters
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.weights import Arrays


class LocallyConnected(WeightedLayer):
    """One product per position. Weights are (position, group, value in the patch, filter)."""

    def __init__(
        self, name: str, input: Maps, layout: PatchLayout, filters: int, rule: ResponseRule | None, learning: bool
    ) -> None:
        device, images, window = input.device, input.images, layout.window
        self.layout, self.shape = layout, Shape(window.out_height, window.out_width, filters)
        weight_shape = (window.positions, layout.groups, layout.patch, filters // layout.groups)
        weight = LayerArray(device, weight_shape, learning, is_weight=True)
        # To the bias and the nonlinearity the maps are one long row of units, as in a dense layer.
        super().__init__(name, input, weight, input.followed_by(Shape(1, 1, self.shape.units), learning), rule)
        y, dy = self.output.value, self.output.gradient
        self.output = Maps(device, y.reshape(-1, *self.shape), None if dy is None else dy.reshape(-1, *self.shape))

        self._patches = device.zeros(layout.shape(images))
        if input.gradient is not None:
            self._patch_gradient = device.empty(layout.shape(images))

    def multiply(self, stream: Stream) -> None:
        stream.im2col(self.layout, self.input.value, self._patches)
        for group in range(self.layout.groups):
            patches = self._matrices(self._patches, group)
            stream.matmul(patches, self.weight.value[:, group], self._units(self.product.value, group))

    def input_gradient(self, stream: Stream) -> None:
        for group in range(self.layout.groups):
            dz, weights = self._units(self.product.gradient, group), self.weight.value[:, group]
            stream.matmul(dz, weights.transpose(0, 2, 1), self._matrices(self._patch_gradient, group))
        stream.col2im(self.layout, self._patch_gradient, self.input.gradient)

    def weight_gradient(self, stream: Stream) -> None:
        for group in range(self.layout.groups):
            patches, dz = self._matrices(self._patches, group), self._units(self.product.gradient, group)
            stream.matmul(patches.transpose(0, 2, 1), dz, self.weight.only_part[:, group])

    def _matrices(self, patches: Array, group: int) -> Array:
        """(position, image, value in the patch)."""
        return patches[group].reshape(self.input.images, -1, self.layout.patch).transpose(1, 0, 2)

    def _units(self, z: Array, group: int) -> Array:
        """(position, image, filter)."""
        grouped = z.reshape(len(z), self.layout.window.positions, self.layout.groups, -1)
        return grouped[:, :, group].transpose(1, 0, 2)

    def from_file(self, arrays: Arrays) -> Arrays:
        weights, sets = arrays["weight"], self.layout.window.positions * self.layout.groups
        return arrays | {"weight": filters_to_patches(self.layout, weights.reshape(sets, -1, *weights.shape[3:]))}

    def to_file(self, arrays: Arrays) -> Arrays:
        filters = patches_to_filters(self.layout, np.concatenate(arrays["weight"]))
        weights = filters.reshape(*self.shape, *filters.shape[2:])
        return arrays | {"weight": weights, "bias": arrays["bias"].reshape(self.shape)}
