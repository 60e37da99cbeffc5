"""In fp16 small gradients would round to zero, so the loss is multiplied by a scale and the update divides by it.

The scale is found by trial, on the devices: a step that overflows is skipped and halves it. In every other precision
it stays at 1.
"""

from collections.abc import Sequence

import numpy as np

from alexnet_cupy.backends.interface import Device, Stream
from alexnet_cupy.backends.link import Link
from alexnet_cupy.layers.base import Layer

INITIAL_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


class LossScale:
    def __init__(self, devices: Sequence[Device], link: Link | None) -> None:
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
