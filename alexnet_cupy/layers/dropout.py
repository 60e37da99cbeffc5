"""Dropout (section 4.2): each step trains a different random subnetwork."""

from alexnet_cupy.backends.interface import Array, DropoutRule
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, Maps, MicroBatch
from alexnet_cupy.models.schema import DropoutSpec


class Dropout(Layer):
    name = "dropout"

    def __init__(
        self, spec: DropoutSpec, input: Maps, step: Array, seed: int, layer: int, share: int, shares: int, first: int
    ) -> None:
        """This device holds part `share` of `shares` of the layer's channels, for the images from `first` on."""
        self.device, self.input, self.output, self._step = input.device, input, input.followed_by(input.shape), step
        # The paper halves the outputs at test time; later practice doubles them in training instead.
        kept = 1 - spec.probability
        training_gain, test_gain = (1.0, kept) if spec.rescale == "test" else (1 / kept, 1.0)
        threshold, channels = int(spec.probability * 2**32), input.shape.channels
        self._training = DropoutRule(threshold, training_gain, seed, layer, share * channels, shares * channels, first)
        self._test = self._training._replace(threshold=0, gain=test_gain)

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        self._rule = self._training if training else self._test
        x, y = self.input.value[batch.images], self.output.value[batch.images]
        self.device.main.dropout(self._rule, self._step, x, y)

    def backward(self) -> None:
        """The same step number generates the same mask again, so the mask is not stored."""
        if self.input.gradient is not None:
            self.device.main.dropout(self._rule, self._step, self.output.gradient, self.input.gradient)
