"""A convolution with fewer multiplications, for the CPU: Winograd's F(4x4, 3x3) and F(4x4, 5x5) (Lavin and Gray, 2016).

To convolve is to multiply polynomials, and a product of polynomials is fixed by its values at a few points. So a tile
d of 6x6 pixels and a 3x3 filter g give 4x4 outputs with 36 multiplications, where im2col takes 144:

    z = A^T [(B^T d B) * (G g G^T)] A        (* multiplies element by element)

With a 5x5 filter the tile is 8x8, and it is 64 for 400. The sum over the input channels goes inside the brackets, and
so becomes one matrix product for each of the 36 or 64 places. The backward pass is the adjoint of each step.

Rounding errors are several times im2col's. A GPU multiplies too fast to gain anything, and in too few bits.
"""

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.cpu.winograd import Transform
from alexnet_cupy.backends.interface import ActivationRule, Array, Stream
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.layers.activation import WeightedLayer
from alexnet_cupy.layers.base import LayerArray, Maps
from alexnet_cupy.models.geometry import Shape, Window, ceil_div
from alexnet_cupy.models.weights import Arrays

OUTPUTS = 4
POINTS = {3: (0, 0.625, -0.625, 1.5, -1.5), 5: (0, 0.5, -0.5, 1, -1, 2, -2)}
"""For each size of filter. Infinity is one more. These give small rounding errors, and are exact in binary."""
TRANSFORM_COST = 30
"""Transforming one value takes about as long as this many of a matrix product's multiplications."""

Matrix = NDArray[np.float64]


def _toom_cook(size: int) -> tuple[Matrix, Matrix, Matrix]:
    """Returns B^T, G and A. G and A evaluate a polynomial at the points, and B is Lagrange's interpolation."""
    points = np.array(POINTS[size])

    def evaluation(terms: int) -> Matrix:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    basis = [np.append(polyfromroots(points[points != point]), 0) for point in points]
    divisors = np.append([polyval(point, row) for point, row in zip(points, basis, strict=True)], 1)
    return np.vstack([*basis, polyfromroots(points)]), evaluation(size) / divisors[:, None], evaluation(OUTPUTS)


def _tiling(window: Window) -> Window:
    """Returns the window whose positions are the input's tiles. They overlap by the filter's size less one."""
    tiles = ceil_div(window.out_height, OUTPUTS), ceil_div(window.out_width, OUTPUTS)
    return Window(OUTPUTS + window.size - 1, OUTPUTS, window.top, window.left, *tiles)


class WinogradConvolution(WeightedLayer):
    """Weights are (y, x, channel in the group, filter). Below, d, g and m are the transformed input, filters and z."""

    def __init__(
        self, name: str, input: Maps, layout: PatchLayout, filters: int, rule: ActivationRule | None, learning: bool
    ) -> None:
        device, window, tiling = input.device, layout.window, _tiling(layout.window)
        assert isinstance(device, CpuDevice)
        shape = (window.size, window.size, layout.group_channels, filters)
        weight = LayerArray(device, shape, learning, is_weight=True)
        z = input.followed_by(Shape(window.out_height, window.out_width, filters), learning)
        super().__init__(name, input, weight, z, rule)

        b, g, a = _toom_cook(window.size)
        self._input_transform = Transform(b.astype(device.dtype), tiling)
        self._output_transform = Transform(a.astype(device.dtype), tiling._replace(size=OUTPUTS, top=0, left=0))
        self._filter_transform = np.kron(g, g).astype(device.dtype)  # G g G^T, for a filter written as one column

        self._groups, self._tiles_per_image, self._scratch = layout.groups, tiling.positions, device.scratch
        self._places = places = (tiling.size, tiling.size)
        self._input_tiles = device.empty((*places, input.images * tiling.positions, input.shape.channels))
        self._filters = device.empty((*places, layout.group_channels, filters))
        self._filters_gradient = device.empty(self._filters.shape) if learning else None
        self._transformed_version = -1
        self._output_tiles(input.images)  # makes room for them before the first step

    @staticmethod
    def suits(layout: PatchLayout, filters: int) -> bool:
        """Whether it saves more than its transforms cost. Only the layer's shape counts, so that runs repeat."""
        window, tiling, channels = layout.window, _tiling(layout.window), layout.input.channels
        products = layout.group_channels * filters
        cost = tiling.positions * tiling.size**2 * (products + TRANSFORM_COST * (channels + filters))
        return window.stride == 1 and window.size in POINTS and cost < window.positions * window.size**2 * products

    def multiply(self, stream: Stream, images: slice) -> None:
        # Weights that do not learn are transformed once.
        if self.parameters or self._transformed_version != self.weight.version:
            stream.matmul(self._filter_transform, _by_place(self.weight.value), _by_place(self._filters))
            self._transformed_version = self.weight.version
        maps, z = self.input.value[images], self.product.value[images]
        d, m = self._input_tiles, self._output_tiles(len(maps))
        self._input_transform.to_tiles(maps, d)
        stream.matmul(self._matrices(d[:, :, : m.shape[2]]), self._matrices(self._filters), self._matrices(m))
        self._output_transform.from_tiles(m, z)

    def backward(self) -> None:
        """Also takes the filters' gradient, since the next layer to run will overwrite the output's tiles."""
        if self.activation:
            self.activation.backward()
        if self.product.gradient is None:
            return
        stream, dm = self.device.main, self._output_tiles(self.input.images)
        self._output_transform.to_tiles(self.product.gradient, dm)
        if self.parameters:
            d, dg = self._matrices(self._input_tiles), self._matrices(self._filters_gradient)
            stream.matmul(d.mT, self._matrices(dm), dg)
        if self.input.gradient is not None:
            self.input_gradient(stream)

    def input_gradient(self, stream: Stream) -> None:
        """The input's tiles are no longer needed, so their gradient takes their place."""
        dd, dm = self._input_tiles, self._output_tiles(self.input.images)
        stream.matmul(self._matrices(dm), self._matrices(self._filters).mT, self._matrices(dd))
        self._input_transform.from_tiles(dd, self.input.gradient)

    def weight_gradient(self, stream: Stream) -> None:
        dw = _by_place(self.weight.whole_gradient)
        stream.matmul(self._filter_transform.T, _by_place(self._filters_gradient), dw)

    def _output_tiles(self, images: int) -> Array:
        return self._scratch((*self._places, images * self._tiles_per_image, self.product.shape.channels))

    def _matrices(self, array: Array) -> Array:
        """Returns a view of tiles or filters as one matrix for each place in the tile and each group."""
        _, _, rows, channels = array.shape
        return array.reshape(-1, rows, self._groups, channels // self._groups, copy=False).swapaxes(1, 2)

    def from_file(self, arrays: Arrays) -> Arrays:
        return arrays | {"weight": arrays["weight"].transpose(2, 3, 1, 0)}

    def to_file(self, arrays: Arrays) -> Arrays:
        return arrays | {"weight": arrays["weight"].transpose(3, 2, 0, 1)}


def _by_place(filters: Array) -> Array:
    return filters.reshape(len(filters) ** 2, -1)
