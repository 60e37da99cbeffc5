"""What convolutions and dense layers share: a product with the weights, then the response to it."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from alexnet_cupy.backends.interface import ResponseRule, Stream
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.parameter import Parameter
from alexnet_cupy.layers.response import Response, bias_parts


class WeightedLayer(ABC):
    """One device's filters or units of a layer: a column's, or both columns'."""

    def __init__(self, name: str, input: Maps, weight: Parameter, product: Maps, rule: ResponseRule) -> None:
        self.name, self.device, self.input, self.weight, self.product = (name, input.device, input, weight, product)
        shape = (product.shape.channels,)
        self.bias = Parameter(self.device, shape, self.learning, enters_products=False, parts=bias_parts(product))
        self.response = Response(name, rule, product, self.bias)
        self.output = self.response.output

    @property
    def learning(self) -> bool:
        return self.weight.gradient is not None

    def forward(self, training: bool) -> None:
        self.multiply(self.device.main)
        self.response.forward(training)

    def backward(self) -> None:
        self.response.backward()
        if self.input.gradient is not None:
            self.input_gradient(self.device.main)

    @abstractmethod
    def multiply(self, stream: Stream) -> None: ...

    @abstractmethod
    def input_gradient(self, stream: Stream) -> None: ...

    @abstractmethod
    def weight_gradient(self, stream: Stream) -> None:
        """After `backward`, which has written the bias's. No earlier layer needs it, so it may go on another stream."""

    @abstractmethod
    def weight_from_file(self, weights: NDArray[Any]) -> NDArray[Any]:
        """From the layout of the weights file to the one that suits the products."""

    @abstractmethod
    def weight_to_file(self, weights: NDArray[Any]) -> NDArray[Any]: ...

    def bias_from_file(self, bias: NDArray[Any]) -> NDArray[Any]:
        return bias

    def bias_to_file(self, bias: NDArray[Any]) -> NDArray[Any]:
        return bias
