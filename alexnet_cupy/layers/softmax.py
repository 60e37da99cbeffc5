"""The softmax and the objective (section 3.5): the mean negative log-probability of the right class."""

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.layers.base import Layer, Maps


class SoftmaxLoss(Layer):
    name = "softmax"

    def __init__(
        self, logits: Maps, classes: int, labels: Array, count: Array, loss_scale: Array, smoothing: float
    ) -> None:
        """Label smoothing (Szegedy et al., 2016) asks for less than certainty. Like dropout, it is for training."""
        self.logits, self.device, self._smoothing = logits, logits.device, smoothing
        self._controls = (labels, count, loss_scale)
        self.probabilities = self.device.empty((logits.images, classes), self.device.master_dtype)
        self.scores = self.device.empty((logits.images, 2), self.device.master_dtype)

    def forward(self, training: bool) -> None:
        rows = (self.logits.images, -1)
        logits, gradient = self.logits.value.reshape(rows), self.logits.gradient
        gradient = None if gradient is None else gradient.reshape(rows)
        smoothing = self._smoothing if training else 0.0
        self.device.main.softmax_loss(logits, *self._controls, self.probabilities, self.scores, gradient, smoothing)

    def backward(self) -> None:
        """The gradient is the probabilities less the one-hot labels, so `forward` has written it."""
