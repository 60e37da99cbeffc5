"""How a layer's gradient over the whole batch is formed from the replicas' shares.

A convolution's gradient is small, so the replicas add theirs up. A dense layer's is huge, but is only the
product dz^T x of two thin matrices: the replicas exchange those, and each multiplies them for itself.
"""

from collections.abc import Callable
from functools import partial

from alexnet_cupy.backends.interface import Array, Collectives, Stream
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.layers.weighted import WeightedLayer


def whole_gradient(layer: WeightedLayer, collectives: Collectives | None, replicas: int) -> Callable[[Stream], None]:
    if collectives is None:
        return layer.weight_gradient
    layer.bias.keep_total()
    if isinstance(layer, Dense):
        # Gathering passes every replica's factors round a ring once; summing passes the gradient round twice.
        factors = layer.input.value.nbytes + layer.output.value.size * layer.input.value.itemsize
        if replicas * factors < 2 * layer.weight.velocity.nbytes:
            return _FromFactors(layer, collectives, replicas)
    layer.weight.keep_total()
    return partial(_sum, layer, collectives)


def _sum(layer: WeightedLayer, collectives: Collectives, stream: Stream) -> None:
    layer.weight_gradient(stream)
    layer.weight.add_up(stream)
    layer.bias.add_up(stream)
    collectives.combine(stream, [layer.weight.gradient, layer.bias.gradient])


class _FromFactors:
    def __init__(self, layer: Dense, collectives: Collectives, replicas: int) -> None:
        self._layer, self._collectives = layer, collectives
        factors: list[Array] = [layer.input.value, layer.product.gradient]
        self._gathers = [(own, layer.device.empty((replicas * len(own), own.size // len(own)))) for own in factors]

    def __call__(self, stream: Stream) -> None:
        layer, ((_, x), (_, dz)) = self._layer, self._gathers
        layer.bias.add_up(stream)
        self._collectives.combine(stream, [layer.bias.gradient], self._gathers)
        stream.matmul(dz.T, x, layer.weight.only_part)
