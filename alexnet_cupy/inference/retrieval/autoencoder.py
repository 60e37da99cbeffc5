"""Section 6.1's suggestion: an autoencoder that compresses the features to short binary codes.

Features go through a tanh layer whose outputs are rounded to -1 or 1, and a linear layer restores them from
those bits. The backward pass ignores the rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, pi

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device, ResponseRule
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.models.geometry import Shape, Window
from alexnet_cupy.models.schema import Activation, TrainingSpec
from alexnet_cupy.network.loss_scale import LossScale
from alexnet_cupy.network.sgd import Sgd

STEPS, BATCH_SIZE = 1500, 128
RATE = 0.3
RECIPE = TrainingSpec(momentum=0.9, weight_decay=0)


@dataclass(frozen=True)
class Encoder:
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    def __call__(self, features: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Eight bits to a byte."""
        return np.packbits(features @ self.weight.T + self.bias > 0, axis=1)


def train_encoder(sample: NDArray[np.float32], bits: int, device: Device, show: Callable[[int, int], None]) -> Encoder:
    """`device` computes in fp32."""
    centre = sample.mean(axis=0)
    # With vectors of about unit length, one rate suits the features of any network.
    length = float(np.sqrt(sample.var(axis=0).sum())) or 1.0
    random = np.random.default_rng(0)
    autoencoder = _Autoencoder(device, sample.shape[1], bits, random)
    for step in range(STEPS):
        batch = (sample[random.integers(len(sample), size=BATCH_SIZE)] - centre) / length
        autoencoder.learn(batch, RATE * (1 + cos(pi * step / STEPS)) / 2)
        show(step + 1, STEPS)
    weight = autoencoder.encoder.weight.read() / length
    return Encoder(weight, autoencoder.encoder.arrays["bias"].read() - weight @ centre)


class _Autoencoder:
    """The layers run on the device. The rounding and the loss, which no classifier needs, run on the host."""

    def __init__(self, device: Device, width: int, bits: int, random: np.random.Generator) -> None:
        def dense(name: str, input: Maps, units: int, activation: Activation) -> Dense:
            rule = ResponseRule(Window(1, 1, 0, 0, 1, 1), activation)
            return Dense(name, input, units, rule, learning=True, is_last=False)

        self.device = device
        self.encoder = dense("encoder", Maps.new(device, BATCH_SIZE, Shape(1, 1, width), False), bits, "tanh")
        self.decoder = dense("decoder", self.encoder.output, width, "none")
        self.encoder.weight.assign(random.standard_normal((bits, width)))
        self._sgd, self._scale = Sgd([self.encoder, self.decoder], RECIPE, {}), LossScale([device], None)
        self._rate = device.zeros((1,), np.float64)

    def learn(self, batch: NDArray[np.float32], rate: float) -> None:
        device, encoder, decoder = self.device, self.encoder, self.decoder
        bits = encoder.units
        device.upload(np.array([rate]), self._rate)
        device.upload(batch, encoder.input.value)
        encoder.forward(training=True)
        # Codes of unit length too, whatever the number of bits.
        device.upload(np.where(device.download(encoder.output.value) > 0, 1, -1) / bits**0.5, decoder.input.value)
        decoder.forward(training=True)
        error = device.download(decoder.output.value).reshape(batch.shape) - batch
        device.upload(error / BATCH_SIZE, decoder.output.gradient)

        for layer in (decoder, encoder):
            layer.backward()
            layer.weight_gradient(device.main)
            self._sgd.update(device.main, layer, self._rate, self._scale)
