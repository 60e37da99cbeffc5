"""Stochastic gradient descent with momentum and weight decay (section 5).

    v = 0.9 v - rate (0.0005 w + mean gradient)
    w = w + v

The arithmetic is in `backends/cpu/learning.py` and `kernels/sgd.cu`.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from alexnet_cupy.backends.interface import Array, Learner, Stream, UpdateRule
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.models.schema import TrainingSpec
from alexnet_cupy.network.loss_scale import LossScale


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
