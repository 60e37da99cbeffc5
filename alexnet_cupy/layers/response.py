"""Normalisation (section 3.3) and pooling (3.4), after a bias and nonlinearity (3.1) if there are any.

The paper describes these one after another. Here they are one pass over the data each way, because reading
and writing the maps costs far more than their arithmetic.
"""

import numpy as np

from alexnet_cupy.backends.interface import Array, ResponseRule, Stream
from alexnet_cupy.geometry import Shape, ceil_div
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.parameter import Parameter

MAX_BIAS_PARTS = 1024
"""Enough partial sums to keep a large GPU busy, and few enough to add up in no time."""


class Response:
    def __init__(self, name: str, rule: ResponseRule, input: Maps, bias: Parameter | None = None) -> None:
        """`input.gradient` may be grouped, with margins: see `Stream.respond_backward`."""
        self.name, self.rule, self.input, self.bias = name, rule, input, bias
        device, learning, channels = input.device, input.gradient is not None, input.shape.channels
        shape = Shape(rule.window.rows, rule.window.columns, channels)
        self.output = Maps.new(device, input.images, shape, learning, input.value.dtype)
        self._winners = device.empty(self.output.value.shape, np.uint8) if rule.pool == "max_pool" else None
        parts = min(ceil_div(input.value.size // channels, 8), MAX_BIAS_PARTS)
        self._bias_parts: Array = device.empty((parts, channels), device.master_dtype) if bias and learning else None

    def forward(self, training: bool) -> None:
        bias = self.bias and self.bias.value
        self.input.device.main.respond(self.rule, self.input.value, bias, self.output.value, self._winners)

    def backward(self) -> None:
        if (dx := self.input.gradient) is None:
            return
        self.input.device.main.respond_backward(
            self.rule,
            self.input.value,
            self.bias and self.bias.value,
            self._winners,
            self.output.gradient,
            dx if dx.ndim == 5 else dx[None],
            self._bias_parts,
        )

    def bias_gradient(self, stream: Stream) -> None:
        assert self.bias
        stream.sum_parts(self._bias_parts[None], self.bias.gradient[None], self.bias.gradient.size)
