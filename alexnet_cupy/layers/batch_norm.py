"""Batch normalisation (Ioffe and Szegedy, 2015), which later replaced the paper's LRN.

In training, each channel is normalised to mean 0 and variance 1 over a group of images, and then gets a learnt gain
and bias. At test time, and in a frozen layer, running averages are used instead of the group's mean and variance.

A group is a fixed range of the batch, and is never split between replicas. So replicas need not exchange statistics,
and still train exactly like one process. The arithmetic is in `backends/cpu/batch_norm.py`.
"""

from alexnet_cupy.backends.interface import ActivationRule, Array, BatchNormRule
from alexnet_cupy.layers.activation import FusedActivation, bias_parts
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, LayerArray, Maps, MicroBatch
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import BatchNormSpec


class BatchNorm(Layer):
    def __init__(
        self, spec: BatchNormSpec, input: Maps, group: int, count: Array, rule: ActivationRule, learning: bool
    ) -> None:
        device, images, (height, width, channels) = input.device, input.images, input.shape
        self.name, self.device, self.input, self._count = spec.name, device, input, count
        group, groups = min(group, images), ceil_div(images, group)
        self._by_group = BatchNormRule(group, height * width, spec.epsilon, spec.averaging_rate)

        self._z = input.followed_by(input.shape, learning)
        self._gain = LayerArray(device, (channels,), learning, parts=groups * group)
        bias = LayerArray(device, (channels,), learning, parts=bias_parts(self._z))
        mean, variance = (LayerArray(device, (channels,), learning, parts=groups) for _ in range(2))
        self.arrays = {"gain": self._gain, "bias": bias, "mean": mean, "variance": variance}
        self._running = [mean.value.reshape(1, -1), variance.value.reshape(1, -1)]
        self._activation = FusedActivation(spec.name, rule, self._z, bias)
        self.output = self._activation.output
        if learning:
            self.averages = [mean, variance]
            self._image_moments = device.empty((2, images, channels), device.master_dtype)
            self._group_moments = [device.empty((groups, channels), device.master_dtype) for _ in range(2)]
            sums = device.zeros((groups, group, channels), device.master_dtype)
            self._image_sums = [sums, self._gain.parts.reshape(sums.shape)]
            self._group_sums = [device.empty((groups, 1, channels), device.master_dtype) for _ in range(2)]

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        stream, x, z = self.device.main, self.input.value[batch.images], self._z.value[batch.images]
        self._uses_groups = training and bool(self.averages)
        if self._uses_groups:
            deltas = [average.parts[0] for average in self.averages]
            stream.image_moments(x, self._image_moments)
            stream.group_moments(
                self._by_group, self._count, self._image_moments, *self._running, *self._group_moments, *deltas
            )
        rule, mean, variance = self._statistics()
        stream.batch_norm_forward(rule, self._count, x, mean, variance, self._gain.value, z)
        self._activation.forward(training, batch)

    def backward(self) -> None:
        self._activation.backward()
        stream, x, dz, (rule, mean, variance) = self.device.main, self.input.value, self._z.gradient, self._statistics()
        if self._uses_groups:
            stream.batch_norm_backward_sums(rule, x, mean, variance, dz, *self._image_sums)
        if (dx := self.input.grouped_gradient) is None:
            return
        sums = products = None
        if self._uses_groups:
            for parts, total in zip(self._image_sums, self._group_sums, strict=True):
                stream.sum_parts(parts, total)
            sums, products = self._group_sums
        stream.batch_norm_backward(rule, self._count, x, mean, variance, self._gain.value, dz, sums, products, dx)

    def _statistics(self) -> tuple[BatchNormRule, Array, Array]:
        """Returns the rule, the mean and the variance in use. With running averages, the whole batch is one group."""
        mean, variance = self._group_moments if self._uses_groups else self._running
        return self._by_group if self._uses_groups else self._by_group._replace(group=self.input.images), mean, variance
