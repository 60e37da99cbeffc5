"""The softmax and the objective (section 3.5): the mean negative log-probability of the right class."""

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.layers.base import Layer, Maps


class SoftmaxLoss(Layer):
    name = "softmax"

    def __init__(
        self, logits: Maps, classes: int, labels: Array, count: Array, loss_scale: Array, smoothing: float
    ) -> None:
        """`smoothing` is label smoothing (Szegedy et al., 2016). Like dropout, it applies only in training."""
        self.logits, self.device, self._smoothing = logits, logits.device, smoothing
        self._params = (labels, count, loss_scale)
        self.probabilities = self.device.empty((logits.images, classes), self.device.master_dtype)
        self.scores = self.device.empty((logits.images, 2), self.device.master_dtype)

    def forward(self, training: bool) -> None:
        rows = (self.logits.images, -1)
        logits, gradient = self.logits.value.reshape(rows), self.logits.gradient
        gradient = None if gradient is None else gradient.reshape(rows)
        smoothing = self._smoothing if training else 0.0
        self.device.main.softmax_loss(logits, *self._params, self.probabilities, self.scores, gradient, smoothing)

    def backward(self) -> None:
        """Does nothing: the gradient is the probabilities minus the one-hot labels, which `forward` has written."""
