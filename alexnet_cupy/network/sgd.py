"""Stochastic gradient descent with momentum and weight decay (section 5), and dynamic loss scaling for fp16.

    v = 0.9 v - lr (0.0005 w + mean gradient)
    w = w + v

The arithmetic is in `backends/cpu/learning.py` and `kernels/sgd.cu`.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from alexnet_cupy.backends.interface import Array, Device, SgdParameter, Stream, UpdateRule
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.layers.base import Layer, LayerArray
from alexnet_cupy.models.schema import TrainingSpec

INITIAL_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


class LossScale:
    """In fp16, a step that overflows is skipped and halves the scale. In other precisions the scale stays at 1."""

    def __init__(self, devices: Sequence[Device], peer_copy: PeerCopy | None) -> None:
        self.dynamic = devices[0].precision == "fp16"
        self.value = {device: device.empty((1,), np.float32) for device in devices}
        self.overflow = {device: device.zeros((2,), np.int32) for device in devices}  # this device's, then the other's
        self._good_steps = {device: device.zeros((1,), np.int32) for device in devices}
        self.assign(INITIAL_LOSS_SCALE, 0)
        pairs = zip(devices, reversed(devices), strict=True) if self.dynamic else ()
        self._channels = {a: peer_copy.channel(a.main, b.main, self.overflow[b][1:]) for a, b in pairs if peer_copy}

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
    def __init__(self, layers: Sequence[Layer], recipe: TrainingSpec, layer_decay: Mapping[str, float | None]) -> None:
        self._recipe, self._layer_decay = recipe, layer_decay
        trainable = [layer for layer in layers if layer.parameters]
        parameters = [parameter for layer in trainable for parameter in layer.parameters]
        self.velocity = {p: p.device.zeros(p.value.shape, p.device.master_dtype) for p in parameters}
        self._empty = {layer: layer.device.zeros((1, 1, 8), layer.device.master_dtype) for layer in trainable}

    def update(self, stream: Stream, layer: Layer, lr: Array, scale: LossScale) -> None:
        recipe, decay = self._recipe, self._layer_decay.get(layer.name)
        rule = UpdateRule(recipe.momentum, recipe.weight_decay if decay is None else decay, recipe.bias_rate_factor)
        weights = [self._arrays(parameter) for parameter in layer.parameters if parameter.is_weight]
        biases = [self._arrays(parameter) for parameter in layer.parameters if not parameter.is_weight]
        # One launch updates a weight and a bias. If either is missing, a parameter of length 0 takes its place.
        empty = self._empty[layer]
        for weight, bias in zip_longest(weights, biases, fillvalue=SgdParameter(empty, 0, empty, empty, None)):
            stream.update(rule, lr, scale.value[layer.device], scale.overflow[layer.device], weight, bias)
        for average in layer.averages:
            stream.update_running_average(scale.overflow[layer.device], average.gradient[0], average.value)

    def _arrays(self, array: LayerArray) -> SgdParameter:
        return SgdParameter(array.gradient, array.length, self.velocity[array], array.value, array.remainder)
