"""Convolutions and locally connected layers as matrix products: z = patches W, for each group of filters.

`backends/patches.py` draws the two layouts of the patches: plain im2col and row-wise im2col.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import ActivationRule, Array, Patches, Stream
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.layers.activation import WeightedLayer
from alexnet_cupy.layers.base import WHOLE_BATCH, LayerArray, Maps, MicroBatch
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.weights import Arrays


class Convolution(WeightedLayer):
    """A convolution by plain im2col, with one row per output pixel. Weights are (group, value in the patch, filter)."""

    margin = 0
    """The number of zero pixels on each side of dz."""

    def __init__(
        self, name: str, input: Maps, layout: PatchLayout, filters: int, rule: ActivationRule | None, learning: bool
    ) -> None:
        device, images, groups, window = input.device, input.images, layout.groups, layout.window
        self.layout, self.group_filters = layout, filters // groups
        shape, length = (groups, layout.patch, self.group_filters), layout.patch_values * self.group_filters
        parts = window.out_width
        weight = LayerArray(device, shape, learning, is_weight=True, parts=parts, groups=groups, length=length)
        z = device.empty((images, window.out_height, window.out_width, filters))
        dz_shape = (groups, images, window.out_height, window.out_width + 2 * self.margin, self.group_filters)
        self._dz: Array = device.zeros(dz_shape) if learning or input.gradient is not None else None
        super().__init__(name, input, weight, Maps(device, z, self._dz), rule)

        self._patches = device.zeros(layout.shape(images))
        if input.fuses_im2col:
            input.patches = Patches(layout, self._patches)
        if input.gradient is not None:
            self._patch_gradient = device.empty(layout.shape(images))
            if input.fuses_col2im:
                input.patch_gradient = Patches(layout, self._patch_gradient)

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        if not self.input.fuses_im2col:
            self.im2col(batch.stream(self.device), batch.images)
        super().forward(training, batch)

    def backward(self) -> None:
        super().backward()
        if self.input.gradient is not None and not self.input.fuses_col2im:
            self.col2im(self.device.main)

    def im2col(self, stream: Stream, images: slice = WHOLE_BATCH.images) -> None:
        stream.im2col(self.layout, self.input.value[images], self._patches[:, images])

    def col2im(self, stream: Stream) -> None:
        """Sums each pixel's gradient over the patches that the pixel was copied to."""
        stream.col2im(self.layout, self._patch_gradient, self.input.gradient)

    def multiply(self, stream: Stream, images: slice = WHOLE_BATCH.images) -> None:
        z = self.product.value[images].reshape(-1, self.layout.groups, self.group_filters)
        for group in range(self.layout.groups):
            patches = self._patches[group, images].reshape(-1, self.layout.patch)
            stream.matmul(patches, self.weight.value[group], z[:, group])

    def input_gradient(self, stream: Stream) -> None:
        """d(patches) = dz W^T."""
        for group in range(self.layout.groups):
            dz = self._dz[group].reshape(-1, self.group_filters)
            stream.matmul(dz, self.weight.value[group].T, self._patch_gradient[group].reshape(len(dz), -1))

    def weight_gradient(self, stream: Stream) -> None:
        """dW = patches^T dz. The result is small, so it is split into one partial sum per output x to fill a GPU."""
        groups, width = self.layout.groups, self.layout.window.out_width
        for group in range(groups):
            dz = _by_x(self._dz[group])[self.margin : self.margin + width]
            parts = self.weight.parts[group].reshape(width, -1, self.group_filters)
            stream.matmul(self._matrices(self._patches[group]).transpose(0, 2, 1), dz, parts)

    def _matrices(self, patches: Array) -> Array:
        """Returns one group's patches as (output x, image and output y, value in the patch)."""
        layout = self.layout
        shape = (layout.window.out_width, len(patches) * layout.window.out_height, layout.patch)
        return self.device.strided(patches, shape, (layout.patch_step, layout.runs * layout.run, 1))

    def from_file(self, arrays: Arrays) -> Arrays:
        by_group = np.stack(np.split(arrays["weight"], self.layout.groups))
        return arrays | {"weight": _filters_to_patches(self.layout, by_group)}

    def to_file(self, arrays: Arrays) -> Arrays:
        return arrays | {"weight": np.concatenate(_patches_to_filters(self.layout, arrays["weight"]))}


class RowWiseConvolution(Convolution):
    """A convolution by row-wise im2col: one product for each x of the output, all with the same weights."""

    def __init__(
        self, name: str, input: Maps, layout: PatchLayout, filters: int, rule: ActivationRule | None, learning: bool
    ) -> None:
        window = layout.window
        if input.gradient is not None:
            self.margin = max(window.size - 1 - window.left, input.shape.width + window.left - window.out_width)
            self._flipped = input.device.empty((layout.groups, layout.strip, window.size, filters // layout.groups))
        super().__init__(name, input, layout, filters, rule, learning)

    @staticmethod
    def suits(layout: PatchLayout, input: Maps) -> bool:
        """Row-wise im2col saves memory only if patches overlap, and `input_gradient` needs a stride of 1."""
        window = layout.window
        return window.size > window.stride and (window.stride == 1 or input.gradient is None)

    def multiply(self, stream: Stream, images: slice = WHOLE_BATCH.images) -> None:
        z, filters = _by_x(self.product.value[images]), self.group_filters
        for group in range(self.layout.groups):
            group_z = z[..., group * filters : (group + 1) * filters]
            stream.matmul(self._matrices(self._patches[group, images]), self.weight.value[group], group_z)

    def input_gradient(self, stream: Stream) -> None:
        """A strip lies in `size` neighbouring patches, so its gradient is dz convolved along the row.

        Those neighbours are adjacent in dz already, so dz needs no im2col, only the weights mirrored.
        """
        layout, window, filters = self.layout, self.layout.window, self.group_filters
        width, rows, depth = self.input.shape.width, self.input.images * window.out_height, window.size * filters
        stream.flip(self.weight.value.reshape(layout.groups, window.size, layout.strip, filters), self._flipped)
        first = self.margin + window.left - (window.size - 1)
        for group in range(layout.groups):
            dz, strips = self._dz[group], self._patch_gradient[group]
            stream.matmul(
                self.device.strided(dz, (width, rows, depth), (filters, dz.shape[2] * filters, 1), first * filters),
                self._flipped[group].reshape(layout.strip, depth).T,
                _by_x(strips.reshape(rows, -1, layout.strip))[window.left : window.left + width],
            )


def _by_x(maps: Array) -> Array:
    """Returns a view of (..., width, channels) as (width, all earlier axes, channels)."""
    return maps.reshape(-1, *maps.shape[-2:]).transpose(1, 0, 2)


def _filters_to_patches(layout: PatchLayout, filters: NDArray[Any]) -> NDArray[Any]:
    """Converts (set, filter, channel, y, x) to (set, value in the padded patch, filter)."""
    sets, count, _, _, size = filters.shape
    strips = filters.transpose(0, 4, 3, 2, 1).reshape(sets, size, layout.strip_values, count)
    strips = np.pad(strips, ((0, 0), (0, 0), (0, layout.strip - layout.strip_values), (0, 0)))
    return np.pad(strips.reshape(sets, -1, count), ((0, 0), (0, layout.patch - layout.patch_values), (0, 0)))


def _patches_to_filters(layout: PatchLayout, patches: NDArray[Any]) -> NDArray[Any]:
    (sets, _, count), size = patches.shape, layout.window.size
    strips = patches[:, : layout.patch_values].reshape(sets, size, layout.strip, count)
    return strips[:, :, : layout.strip_values].reshape(sets, size, size, -1, count).transpose(0, 4, 3, 2, 1)


class LocallyConnected(WeightedLayer):
    """A convolution without weight sharing. Weights are (position, group, value in the patch, filter)."""

    def __init__(
        self, name: str, input: Maps, layout: PatchLayout, filters: int, rule: ActivationRule | None, learning: bool
    ) -> None:
        device, images, window = input.device, input.images, layout.window
        self.layout, self.shape = layout, Shape(window.out_height, window.out_width, filters)
        weight_shape = (window.positions, layout.groups, layout.patch, filters // layout.groups)
        weight = LayerArray(device, weight_shape, learning, is_weight=True)
        # Every unit has a separate bias, so the activation sees the maps as one long row, as in a dense layer.
        super().__init__(name, input, weight, input.followed_by(Shape(1, 1, self.shape.units), learning), rule)
        y, dy = self.output.value, self.output.gradient
        self.output = Maps(device, y.reshape(-1, *self.shape), None if dy is None else dy.reshape(-1, *self.shape))

        self._patches = device.zeros(layout.shape(images))
        if input.gradient is not None:
            self._patch_gradient = device.empty(layout.shape(images))

    def multiply(self, stream: Stream, images: slice) -> None:
        stream.im2col(self.layout, self.input.value[images], self._patches[:, images])
        for group in range(self.layout.groups):
            patches, z = self._matrices(self._patches, group), self._units(self.product.value, group)
            stream.matmul(patches[:, images], self.weight.value[:, group], z[:, images])

    def input_gradient(self, stream: Stream) -> None:
        for group in range(self.layout.groups):
            dz, weights = self._units(self.product.gradient, group), self.weight.value[:, group]
            stream.matmul(dz, weights.transpose(0, 2, 1), self._matrices(self._patch_gradient, group))
        stream.col2im(self.layout, self._patch_gradient, self.input.gradient)

    def weight_gradient(self, stream: Stream) -> None:
        for group in range(self.layout.groups):
            patches, dz = self._matrices(self._patches, group), self._units(self.product.gradient, group)
            stream.matmul(patches.transpose(0, 2, 1), dz, self.weight.whole_gradient[:, group])

    def _matrices(self, patches: Array, group: int) -> Array:
        """Returns one group's patches as (position, image, value in the patch)."""
        return patches[group].reshape(self.input.images, -1, self.layout.patch).transpose(1, 0, 2)

    def _units(self, z: Array, group: int) -> Array:
        """Returns one group's outputs as (position, image, filter)."""
        grouped = z.reshape(len(z), self.layout.window.positions, self.layout.groups, -1)
        return grouped[:, :, group].transpose(1, 0, 2)

    def from_file(self, arrays: Arrays) -> Arrays:
        weights, sets = arrays["weight"], self.layout.window.positions * self.layout.groups
        return arrays | {"weight": _filters_to_patches(self.layout, weights.reshape(sets, -1, *weights.shape[3:]))}

    def to_file(self, arrays: Arrays) -> Arrays:
        filters = _patches_to_filters(self.layout, np.concatenate(arrays["weight"]))
        weights = filters.reshape(*self.shape, *filters.shape[2:])
        return arrays | {"weight": weights, "bias": arrays["bias"].reshape(self.shape)}
