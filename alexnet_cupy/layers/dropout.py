"""Dropout (section 4.2): each step trains a different random subnetwork."""

from dataclasses import replace

from alexnet_cupy.backends.interface import Array, DropoutRule
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.models.schema import DropoutSpec


class Dropout:
    name = "dropout"

    def __init__(
        self,
        spec: DropoutSpec,
        input: Maps,
        step: Array,
        seed: int,
        layer: int,
        device_number: int,
        devices: int,
        first_image: int,
    ) -> None:
        self.input, self.output, self._step = input, input.followed_by(input.shape), step
        # The paper halves the outputs at test time; later practice doubles them in training instead.
        kept = 1 - spec.probability
        training_gain, test_gain = (1.0, kept) if spec.rescale == "test" else (1 / kept, 1.0)
        threshold, channels = int(spec.probability * 2**32), input.shape.channels
        self._training = DropoutRule(
            threshold, training_gain, seed, layer, device_number * channels, devices * channels, first_image
        )
        self._test = replace(self._training, threshold=0, gain=test_gain)

    def forward(self, training: bool) -> None:
        rule = self._training if training else self._test
        self.input.device.main.dropout(rule, self._step, self.input.value, self.output.value)

    def backward(self) -> None:
        """The same step draws the same mask, so none is stored."""
        if self.input.gradient is not None:
            self.input.device.main.dropout(self._training, self._step, self.output.gradient, self.input.gradient)
