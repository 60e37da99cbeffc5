"""After a normalisation that runs across both columns, as Caffe's does, each GPU goes on with its own half."""

from alexnet_cupy.layers.base import Layer, Maps


class OwnHalf(Layer):
    name = "own half"

    def __init__(self, whole: Maps, column: int) -> None:
        self.device, self.input, self._column = whole.device, whole, column
        self.output = whole.followed_by(whole.shape._replace(channels=whole.shape.channels // 2))
        if whole.gradient is not None:
            self._zeros = self.device.zeros(self.output.value.shape)

    def forward(self, training: bool) -> None:
        self.device.main.take_half(self.input.value, self._column, None, self.output.value)

    def backward(self) -> None:
        if (own := self.output.gradient) is not None:
            first, second = (own, self._zeros) if self._column == 0 else (self._zeros, own)
            self.device.main.join(first, second, self.input.gradient)
