"""Stochastic gradient descent with momentum and weight decay (section 5).

    v = 0.9 v - rate (0.0005 w + mean gradient)
    w = w + v

Each device updates its own column, so no weight gradient crosses between the columns.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from alexnet_cupy.backends.interface import Device, Stream, UpdateRule
from alexnet_cupy.backends.link import Link
from alexnet_cupy.backends.team import Team
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.schema import ModelSpec, WeightedSpec
from alexnet_cupy.network.controls import Controls
from alexnet_cupy.network.gradients import whole_gradient

INITIAL_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


class LossScale:
    """In fp16 small gradients would round to zero, so the loss is multiplied by this and the update divides.

    It is found by trial, on the device: a step that overflows is skipped and halves it. In every other
    precision it stays at 1.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.dynamic = device, device.precision == "fp16"
        self.value = device.empty((1,), np.float32)
        self.good_steps = device.zeros((1,), np.int32)
        self.overflow = device.zeros((2,), np.int32)  # this device's flag, then the other's
        self.assign(INITIAL_LOSS_SCALE if self.dynamic else 1, 0)

    def assign(self, value: float, good_steps: int) -> None:
        self.device.upload(np.array([value]), self.value)
        self.device.upload(np.array([good_steps]), self.good_steps)

    def read(self) -> tuple[float, int]:
        return float(self.device.download(self.value)[0]), int(self.device.download(self.good_steps)[0])


class Sgd:
    def __init__(
        self,
        model: ModelSpec,
        layers: Sequence[WeightedLayer],
        controls: Mapping[Device, Controls],
        scales: Mapping[Device, LossScale],
        link: Link | None,
        team: Team,
    ) -> None:
        self._recipe, self._layers, self._controls, self._scales = model.training, layers, controls, scales
        self._own_decay = {s.name: s.weight_decay for s in model.layers if isinstance(s, WeightedSpec)}
        collectives = {device: team.collectives(device) for device in controls}
        self._gradients = {layer: whole_gradient(layer, collectives[layer.device], team.size) for layer in layers}
        # After the first layer the main stream has nothing left to do, so it keeps that layer's work; unless
        # that takes a collective, since all of those go on one stream.
        kept = layers[0].name if team.size == 1 else None
        self._passed = {layer: layer.device.main.event() for layer in layers if layer.name != kept}
        self._side_done = {layer.device: layer.device.side.event() for layer in self._passed}
        self._dynamic = all(scale.dynamic for scale in scales.values())
        pairs = zip(scales, reversed(list(scales)), strict=True)
        self._flag_channels = (
            {own: link.channel(own.main, other.main, scales[other].overflow[1:]) for own, other in pairs}
            if link and self._dynamic
            else {}
        )

    def learn(self, layer: WeightedLayer) -> None:
        """The backward pass has left `layer`, so its weights may change while the pass goes on."""
        stream = layer.device.main
        if passed := self._passed.get(layer):
            passed.record()
            stream = layer.device.side
            stream.wait(passed)
        self._gradients[layer](stream)
        if not self._dynamic:
            self.update(stream, layer)
        elif passed:  # the first layer's turn comes in `finish`, once the side stream is done with the flag
            self._flag_overflow(stream, layer)

    def finish(self) -> None:
        for device, done in self._side_done.items():
            done.record()
            device.main.wait(done)
        if self._dynamic:
            self._update_unless_overflowed()

    def _update_unless_overflowed(self) -> None:
        """Either every layer on both devices takes the step, or none does."""
        for layer in self._layers:
            if layer not in self._passed:
                self._flag_overflow(layer.device.main, layer)
        for device, channel in self._flag_channels.items():
            channel.send(self._scales[device].overflow[:1])
        for channel in self._flag_channels.values():
            channel.receive()
        for layer in self._layers:
            self.update(layer.device.main, layer)
        for device, scale in self._scales.items():
            device.main.adjust_loss_scale(STEPS_BEFORE_DOUBLING, scale.overflow, scale.value, scale.good_steps)

    def _flag_overflow(self, stream: Stream, layer: WeightedLayer) -> None:
        for parameter in (layer.weight, layer.bias):
            stream.flag_overflow(parameter.gradient, self._scales[layer.device].overflow[:1])

    def update(self, stream: Stream, layer: WeightedLayer) -> None:
        recipe, scale, decay = self._recipe, self._scales[layer.device], self._own_decay[layer.name]
        rule = UpdateRule(recipe.momentum, recipe.weight_decay if decay is None else decay, recipe.bias_rate_factor)
        rate = self._controls[layer.device].rate
        stream.update(rule, rate, scale.value, scale.overflow, layer.weight.learner, layer.bias.learner)
