"""What convolutions and dense layers share: a product with the weights, then the response to it."""

from abc import abstractmethod

from alexnet_cupy.backends.interface import ResponseRule, Stream
from alexnet_cupy.layers.arrays import LayerArray
from alexnet_cupy.layers.base import Layer, Maps
from alexnet_cupy.layers.response import Response, bias_parts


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
