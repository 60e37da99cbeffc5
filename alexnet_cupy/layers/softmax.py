"""The softmax and the objective (section 3.5): the mean negative log-probability of the right class."""

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.layers.base import Maps


class SoftmaxLoss:
    name = "softmax"

    def __init__(self, logits: Maps, classes: int, labels: Array, count: Array, loss_scale: Array) -> None:
        self.logits, self.device = logits, logits.device
        self._labels, self._count, self._loss_scale = labels, count, loss_scale
        self.probabilities = self.device.empty((logits.images, classes), self.device.master_dtype)
        self.scores = self.device.empty((logits.images, 2), self.device.master_dtype)

    def forward(self, training: bool) -> None:
        images, gradient = self.logits.images, self.logits.gradient if training else None
        self.device.main.softmax_loss(
            self.logits.value.reshape(images, -1),
            self._labels,
            self._count,
            self._loss_scale,
            self.probabilities,
            self.scores,
            None if gradient is None else gradient.reshape(images, -1),
        )

    def backward(self) -> None:
        """The gradient is the probabilities less the one-hot labels, so `forward` has written it."""
