"""One step of training, in the order in which it is queued. On a GPU it is recorded once, and then replayed.

Two GPUs each run half of a layer, so `layers` lists both halves, and they meet at each `Exchange`
(`layers/exchange.py`). Each updates its own column, so no weight gradient crosses between them.
"""

from collections.abc import Mapping, Sequence

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.layers.exchange import Exchange
from alexnet_cupy.network.data_parallel import Replicas
from alexnet_cupy.network.overlap import HandOver, forward_order, put_off
from alexnet_cupy.network.sgd import LossScale, Sgd


class Step:
    def __init__(
        self, layers: Sequence[Layer], sgd: Sgd, rates: Mapping[Device, Array], scale: LossScale, world: ProcessGroup
    ) -> None:
        self._layers, self._sgd, self._rates, self._scale, self._devices = layers, sgd, rates, scale, list(rates)
        self._learners = [layer for layer in layers if layer.parameters]
        self._replicas = Replicas(world, self._devices, self._learners)
        self._forward_order = forward_order(layers, self._devices)

        # Weight gradients and updates go on the side stream. But after the first layer the main stream has nothing
        # left to do, so it keeps that layer's. Replicas put nothing off, and need one stream for all their collectives.
        self._kept = [layer for layer in self._learners if layer.name == self._learners[0].name and world.size == 1]
        aside = [layer for layer in self._learners if layer not in self._kept]
        self._due = put_off(layers, aside) if world.size == 1 else {layer: [layer] for layer in aside}
        self._forks = {layer: HandOver(layer.device.main, layer.device.side) for layer in self._due}
        self._joins = {layer.device: HandOver(layer.device.side, layer.device.main) for layer in self._due}

        # GPU 1 must not send the next batch while GPU 0 still reads this one. Usually it waits for GPU 0 anyway: for a
        # returned gradient, or at a second two-way exchange (three, counting fc8's). If not, it waits for this.
        exchanges = [layer for layer in layers if isinstance(layer, Exchange)]
        self._batch_done = HandOver(*(device.main for device in self._devices)) if 0 < len(exchanges) < 3 else None
        self._gradient_crosses = any(exchange.has_gradient for exchange in exchanges)

    def train(self) -> None:
        for stage in self._forward_order:
            stage.forward(training=True)

        for layer in reversed(self._layers):
            layer.backward()  # to its input, which is all that the earlier layers wait for
            if layer in self._due:
                self._forks[layer]()  # from here on, the side stream may change the weights that the pass has left
                for learner in self._due[layer]:
                    self._learn(layer.device.side, learner)
        for layer in self._kept:
            self._learn(layer.device.main, layer)

        for join in self._joins.values():
            join()
        if self._scale.dynamic:
            self._update_unless_overflowed()
        if not self._gradient_crosses:
            self._hold_second_device()

    def infer(self) -> None:
        for stage in self._forward_order:
            stage.forward(training=False)
        self._hold_second_device()

    def trace_back(self) -> None:
        """The backward pass alone, after `infer`: nothing learns."""
        for layer in reversed(self._layers):
            layer.backward()
        self._hold_second_device()

    def update(self, stream: Stream, layer: Layer) -> None:
        self._sgd.update(stream, layer, self._rates[layer.device], self._scale)

    def _learn(self, stream: Stream, layer: Layer) -> None:
        self._replicas.gather_factors(stream, layer)
        layer.weight_gradient(stream)
        self._replicas.sum_gradients(stream, layer)
        if not self._scale.dynamic:
            self.update(stream, layer)
        elif layer not in self._kept:  # the first layer's turn comes once the side stream is done with the flag
            self._scale.flag_overflow(stream, layer)

    def _update_unless_overflowed(self) -> None:
        """In fp16, either every layer on both devices takes the step, or none does."""
        for layer in self._kept:
            self._scale.flag_overflow(layer.device.main, layer)
        self._scale.share_flags()
        for layer in self._learners:
            self.update(layer.device.main, layer)
        self._scale.adjust()

    def _hold_second_device(self) -> None:
        if self._batch_done:
            self._batch_done()
