"""How a layer's gradient over the whole batch is formed from the replicas' shares.

A convolution's gradient is small, so the replicas add theirs up. A dense layer's is huge, but is only the
product dz^T x of two thin matrices: the replicas exchange those, and each multiplies them for itself.
The drifts of running averages are added up with the gradients.
"""

from collections.abc import Sequence

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.layers.dense import Dense


class Replicas:
    """For a team of one, both methods do nothing."""

    def __init__(self, world: ProcessGroup, devices: Sequence[Device], learners: Sequence[Layer]) -> None:
        self._collectives = {device: world.collectives(device) for device in devices}
        self._summed = {layer: [*layer.parameters, *layer.averages] for layer in learners if world.size > 1}
        self._gathered: dict[Layer, list[tuple[Array, Array]]] = {}
        for layer, parameters in self._summed.items():
            # Gathering passes every replica's factors round a ring once; summing passes an fp32 gradient round twice.
            if isinstance(layer, Dense) and world.size * sum(x.nbytes for x in layer.factors) < 8 * layer.weight.length:
                everyones = [layer.device.empty((world.size * len(own), own.shape[1])) for own in layer.factors]
                self._gathered[layer], layer.factors = list(zip(layer.factors, everyones, strict=True)), everyones
                parameters.remove(layer.weight)
            for parameter in parameters:
                parameter.keep_total()

    def gather_factors(self, stream: Stream, layer: Layer) -> None:
        """The bias's gradient is ready by now, and is summed in the same launch."""
        if layer in self._gathered:
            self._combine(stream, layer)

    def sum_gradients(self, stream: Stream, layer: Layer) -> None:
        if layer not in self._gathered:
            self._combine(stream, layer)

    def _combine(self, stream: Stream, layer: Layer) -> None:
        if collectives := self._collectives[layer.device]:
            for parameter in self._summed[layer]:
                parameter.add_up(stream)
            collectives.combine(stream, [p.gradient for p in self._summed[layer]], self._gathered.get(layer, ()))
