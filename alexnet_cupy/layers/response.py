"""Normalisation (section 3.3) and pooling (3.4), after a bias and nonlinearity (3.1) if there are any.

The paper describes these one after another. Here they are one pass over the data each way, because reading
and writing the maps costs far more than their arithmetic.
"""

import numpy as np

from alexnet_cupy.backends.interface import ResponseRule
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.parameter import Parameter
from alexnet_cupy.models.geometry import Shape, ceil_div

MAX_BIAS_PARTS = 1024
"""Enough partial sums to keep a large GPU busy, and few enough to add up in no time."""


def bias_parts(maps: Maps) -> int:
    return min(ceil_div(maps.value.size // maps.shape.channels, 8), MAX_BIAS_PARTS)


class Response:
    def __init__(self, name: str, rule: ResponseRule, input: Maps, bias: Parameter | None = None) -> None:
        """`input.gradient` may be grouped, with margins: see `Stream.respond_backward`."""
        self.name, self.rule, self.input, self.bias = name, rule, input, bias
        device, learning, channels = input.device, input.gradient is not None, input.shape.channels
        shape = Shape(rule.window.out_height, rule.window.out_width, channels)
        self.output = Maps.new(device, input.images, shape, learning, input.value.dtype)
        self.output.writer_does_im2col, self.output.writer_does_col2im = True, not (rule.lrn or rule.pool)
        self._winners = device.empty(self.output.value.shape, np.uint8) if rule.pool == "max_pool" else None

    def forward(self, training: bool) -> None:
        bias, output = self.bias and self.bias.value, self.output
        self.input.device.main.respond(self.rule, self.input.value, bias, output.value, self._winners, output.patches)

    def backward(self) -> None:
        if (dx := self.input.gradient) is None:
            return
        output = self.output
        self.input.device.main.respond_backward(
            self.rule,
            self.input.value,
            self.bias and self.bias.value,
            self._winners,
            output.patch_gradient if output.writer_does_col2im and output.patch_gradient else output.gradient,
            dx if dx.ndim == 5 else dx[None],
            self.bias and self.bias.parts[0],
        )
