"""The softmax and the objective (section 3.5): the mean negative log-probability of the right class."""

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, Maps, MicroBatch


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

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        def rows(array: Array) -> Array:
            return None if array is None else array.reshape(len(array), -1)[batch.images]

        logits, gradient, smoothing = rows(self.logits.value), rows(self.logits.gradient), self._smoothing * training
        results = rows(self.probabilities), rows(self.scores), gradient
        self.device.main.softmax_loss(logits, *self._params, *results, smoothing)

    def backward(self) -> None:
        """Does nothing: the gradient is the probabilities minus the one-hot labels, which `forward` has written."""
