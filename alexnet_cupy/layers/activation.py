"""The fused activation that follows a matrix product: the bias, the ReLU (section 3.1), LRN (3.3) and pooling (3.4).

The paper describes these one after another. Here they are one pass over the data in each direction, because reading
and writing the feature maps costs far more than the arithmetic. The arithmetic is in `backends/cpu/activation.py`.
"""

from abc import abstractmethod

import numpy as np

from alexnet_cupy.backends.interface import ActivationRule, Patches, Stream
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, LayerArray, Maps, MicroBatch
from alexnet_cupy.models.geometry import Shape, ceil_div

MAX_BIAS_PARTS = 1024
"""The most partial sums of a bias's gradient: enough to keep a large GPU busy, and still quick to add up."""


def bias_parts(maps: Maps) -> int:
    if maps.device.gpu_id is None:  # it adds them up as it goes
        return 1
    return min(ceil_div(maps.value.size // maps.shape.channels, 8), MAX_BIAS_PARTS)


class FusedActivation(Layer):
    def __init__(self, name: str, rule: ActivationRule, input: Maps, bias: LayerArray | None = None) -> None:
        self.name, self.device, self.rule, self.input = name, input.device, rule, input
        self._bias = bias and bias.value
        self._bias_parts = bias.parts[0] if bias and bias.parts is not None else None
        shape = Shape(rule.window.out_height, rule.window.out_width, input.shape.channels)
        self.output = input.followed_by(shape, dtype=input.value.dtype)
        self.output.fuses_im2col, self.output.fuses_col2im = True, not (rule.lrn or rule.pool)
        self._argmax = self.device.empty(self.output.value.shape, np.uint8) if rule.pool == "max_pool" else None

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        images, patches = batch.images, self.output.patches
        x, y = self.input.value[images], self.output.value[images]
        argmax = None if self._argmax is None else self._argmax[images]
        patches = patches and Patches(patches.layout, patches.values[:, images])
        batch.stream(self.device).fused_activation(self.rule, x, self._bias, y, argmax, patches)

    def backward(self) -> None:
        if (dx := self.input.grouped_gradient) is not None:
            x, dy = self.input.value, self.output.patch_gradient or self.output.gradient
            self.device.main.fused_activation_backward(self.rule, x, self._bias, self._argmax, dy, dx, self._bias_parts)


class WeightedLayer(Layer):
    """A matrix product and its fused activation. It holds one device's filters or units: one column's, or both."""

    def __init__(self, name: str, input: Maps, weight: LayerArray, product: Maps, rule: ActivationRule | None) -> None:
        """With no `rule`, the product is the output, and the batch normalisation that follows applies the bias."""
        self.name, self.device, self.input, self.weight, self.product = name, input.device, input, weight, product
        self.arrays, self.output = {"weight": weight}, product
        self.activation: FusedActivation | None = None
        if rule:
            learning = weight.gradient is not None
            bias = LayerArray(self.device, (product.shape.channels,), learning, parts=bias_parts(product))
            self.activation = FusedActivation(name, rule, product, bias)
            self.arrays, self.output = {"weight": weight, "bias": bias}, self.activation.output

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        self.multiply(batch.stream(self.device), batch.images)
        if self.activation:
            self.activation.forward(training, batch)

    def backward(self) -> None:
        if self.activation:
            self.activation.backward()
        if self.input.gradient is not None:
            self.input_gradient(self.device.main)

    @abstractmethod
    def multiply(self, stream: Stream, images: slice) -> None: ...

    @abstractmethod
    def input_gradient(self, stream: Stream) -> None: ...
