"""Data parallelism: combines the replicas' gradients into the gradient of the whole batch.

A convolution's gradient is small, so the replicas all-reduce it. A dense layer's gradient is huge, but it is the
product dz^T x of two thin matrices. The replicas all-gather those two factors, and each computes the product itself.
Changes to running averages are all-reduced with the gradients.
"""

from collections.abc import Sequence

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.layers.dense import Dense


class Replicas:
    """With a single process, the methods do nothing."""

    def __init__(self, world: ProcessGroup, devices: Sequence[Device], trainable: Sequence[Layer]) -> None:
        self._collectives = {device: world.collectives(device) for device in devices}
        self._summed = {layer: [*layer.parameters, *layer.averages] for layer in trainable if world.size > 1}
        self._gathered: dict[Layer, list[tuple[Array, Array]]] = {}
        for layer, parameters in self._summed.items():
            # An all-gather sends the factors round the ring once; an all-reduce sends an fp32 gradient round twice.
            if isinstance(layer, Dense) and world.size * sum(x.nbytes for x in layer.factors) < 8 * layer.weight.length:
                gathered = [layer.device.empty((world.size * len(x), x.shape[1])) for x in layer.factors]
                self._gathered[layer], layer.factors = list(zip(layer.factors, gathered, strict=True)), gathered
                parameters.remove(layer.weight)
            for parameter in parameters:
                parameter.allocate_total()

    def gather_factors(self, stream: Stream, layer: Layer) -> None:
        """Also all-reduces the bias's gradient, which is ready by now, in the same launch."""
        if layer in self._gathered:
            self._combine(stream, layer)

    def sum_gradients(self, stream: Stream, layer: Layer) -> None:
        if layer not in self._gathered:
            self._combine(stream, layer)

    def _combine(self, stream: Stream, layer: Layer) -> None:
        if collectives := self._collectives[layer.device]:
            for parameter in self._summed[layer]:
                parameter.sum_parts(stream)
            collectives.combine(stream, [p.gradient for p in self._summed[layer]], self._gathered.get(layer, ()))
