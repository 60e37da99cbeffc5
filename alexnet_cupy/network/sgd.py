"""Stochastic gradient descent with momentum and weight decay (section 5), and loss scaling for fp16.

The scale is found by trial, on the devices: a step that overflows is skipped and halves it. In every other precision
it stays at 1.

    v = 0.9 v - rate (0.0005 w + mean gradient)
    w = w + v

The arithmetic is in `backends/cpu/learning.py` and `kernels/sgd.cu`.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from alexnet_cupy.backends.interface import Array, Device, Learner, Stream, UpdateRule
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.models.schema import TrainingSpec

INITIAL_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


class LossScale:
    def __init__(self, devices: Sequence[Device], link: PeerCopy | None) -> None:
        self.dynamic = devices[0].precision == "fp16"
        self.value = {device: device.empty((1,), np.float32) for device in devices}
        self.overflow = {device: device.zeros((2,), np.int32) for device in devices}  # its own flag, then the other's
        self._good_steps = {device: device.zeros((1,), np.int32) for device in devices}
        self.assign(INITIAL_LOSS_SCALE, 0)
        pairs = zip(devices, reversed(devices), strict=True) if self.dynamic else ()
        self._channels = {a: link.channel(a.main, b.main, self.overflow[b][1:]) for a, b in pairs if link}

    def assign(self, value: float, good_steps: int) -> None:
        for device in self.value:
            device.upload(np.array([value if self.dynamic else 1]), self.value[device])
            device.upload(np.array([good_steps]), self._good_steps[device])

    def read(self, device: Device) -> tuple[float, int]:
        return float(device.download(self.value[device])[0]), int(device.download(self._good_steps[device])[0])

    def flag_overflow(self, stream: Stream, layer: Layer) -> None:
        for parameter in layer.parameters:
            stream.flag_overflow(parameter.gradient, self.overflow[layer.device][:1])

    def share_flags(self) -> None:
        for device, channel in self._channels.items():
            channel.send(self.overflow[device][:1])
        for channel in self._channels.values():
            channel.receive()

    def adjust(self) -> None:
        for device, value in self.value.items():
            device.main.adjust_loss_scale(STEPS_BEFORE_DOUBLING, self.overflow[device], value, self._good_steps[device])


class Sgd:
    def __init__(self, layers: Sequence[Layer], recipe: TrainingSpec, own_decay: Mapping[str, float | None]) -> None:
        self._recipe, self._own_decay = recipe, own_decay
        parameters = [parameter for layer in layers for parameter in layer.parameters]
        self.velocity = {p: p.device.zeros(p.value.shape, p.device.master_dtype) for p in parameters}
        self._unused = {own: own.device.zeros((1, 1, 8), own.device.master_dtype) for own in layers if own.parameters}

    def update(self, stream: Stream, layer: Layer, rate: Array, scale: LossScale) -> None:
        recipe, decay = self._recipe, self._own_decay.get(layer.name)
        rule = UpdateRule(recipe.momentum, recipe.weight_decay if decay is None else decay, recipe.bias_rate_factor)
        learners = {p: Learner(p.gradient, p.length, self.velocity[p], p.value, p.rest) for p in layer.parameters}
        weights = [learner for p, learner in learners.items() if p.is_weight]
        biases = [learner for p, learner in learners.items() if not p.is_weight]
        # One launch takes a weight and a bias. Where one has no partner, the other has a length of 0.
        unused = self._unused[layer]
        for weight, bias in zip_longest(weights, biases, fillvalue=Learner(unused, 0, unused, unused, None)):
            stream.update(rule, rate, scale.value[layer.device], scale.overflow[layer.device], weight, bias)
        for average in layer.averages:
            stream.add_drift(scale.overflow[layer.device], average.gradient[0], average.value)
