"""What follows a matrix product: the bias, the ReLU (section 3.1), normalisation (3.3) and pooling (3.4).

The paper describes these one after another. Here they are one pass over the data each way, because reading
and writing the maps costs far more than their arithmetic. That is in `backends/cpu/response.py`.
"""

from abc import abstractmethod

import numpy as np

from alexnet_cupy.backends.interface import Patches, ResponseRule, Stream
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, LayerArray, Maps, MicroBatch
from alexnet_cupy.models.geometry import Shape, ceil_div

MAX_BIAS_PARTS = 1024
"""Enough partial sums to keep a large GPU busy, and few enough to add up in no time."""


def bias_parts(maps: Maps) -> int:
    return min(ceil_div(maps.value.size // maps.shape.channels, 8), MAX_BIAS_PARTS)


class Response(Layer):
    def __init__(self, name: str, rule: ResponseRule, input: Maps, bias: LayerArray | None = None) -> None:
        """`input.gradient` may be grouped, with margins: see `Stream.respond_backward`."""
        self.name, self.device, self.rule, self.input = name, input.device, rule, input
        self._bias = bias and bias.value
        self._bias_parts = bias.parts[0] if bias and bias.parts is not None else None
        shape = Shape(rule.window.out_height, rule.window.out_width, input.shape.channels)
        self.output = input.followed_by(shape, dtype=input.value.dtype)
        self.output.writer_does_im2col, self.output.writer_does_col2im = True, not (rule.lrn or rule.pool)
        self._winners = self.device.empty(self.output.value.shape, np.uint8) if rule.pool == "max_pool" else None

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        images, patches = batch.images, self.output.patches
        x, y = self.input.value[images], self.output.value[images]
        winners = None if self._winners is None else self._winners[images]
        patches = patches and Patches(patches.layout, patches.values[:, images])
        batch.stream(self.device).respond(self.rule, x, self._bias, y, winners, patches)

    def backward(self) -> None:
        if (dx := self.input.gradient) is not None:
            dy, dx = self.output.patch_gradient or self.output.gradient, dx if dx.ndim == 5 else dx[None]
            inputs = (self.input.value, self._bias, self._winners, dy)
            self.device.main.respond_backward(self.rule, *inputs, dx, self._bias_parts)


class WeightedLayer(Layer):
    """One device's filters or units of a layer: a column's, or both columns'."""

    def __init__(self, name: str, input: Maps, weight: LayerArray, product: Maps, rule: ResponseRule | None) -> None:
        """With no rule the product is the output, for batch normalisation to respond to."""
        self.name, self.device, self.input, self.weight, self.product = (name, input.device, input, weight, product)
        self.rule, self.arrays, self.output = rule, {"weight": weight}, product
        self.response: Response | None = None
        if rule:
            learning = weight.gradient is not None
            bias = LayerArray(self.device, (product.shape.channels,), learning, parts=bias_parts(product))
            self.response = Response(name, rule, product, bias)
            self.arrays, self.output = {"weight": weight, "bias": bias}, self.response.output

    def forward(self, training: bool) -> None:
        self.multiply(self.device.main)
        if self.response:
            self.response.forward(training)

    def backward(self) -> None:
        if self.response:
            self.response.backward()
        if self.input.gradient is not None:
            self.input_gradient(self.device.main)

    @abstractmethod
    def multiply(self, stream: Stream) -> None: ...

    @abstractmethod
    def input_gradient(self, stream: Stream) -> None: ...
