"""One step of training, in the order in which it is queued. On a GPU it is recorded once, and then replayed.

Two GPUs each run half of a layer, so `layers` lists both halves, and they meet at each `Exchange`
(`layers/exchange.py`). Each updates its own column, so no weight gradient crosses between them.
"""

from collections.abc import Mapping, Sequence

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.team import Team
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.layers.exchange import Exchange
from alexnet_cupy.network.gradients import Replicas
from alexnet_cupy.network.loss_scale import LossScale
from alexnet_cupy.network.sgd import Sgd


class Step:
    def __init__(
        self, layers: Sequence[Layer], sgd: Sgd, rates: Mapping[Device, Array], scale: LossScale, team: Team
    ) -> None:
        self._layers, self._sgd, self._rates, self._scale, self._devices = layers, sgd, rates, scale, list(rates)
        self._learners = [layer for layer in layers if layer.parameters]
        self._replicas = Replicas(team, self._devices, self._learners)

        # After the first layer the main stream has nothing left to do, so it keeps that layer's work; unless
        # that takes a collective, since all of those go on one stream.
        branching = [layer for layer in self._learners if layer.name != self._learners[0].name or team.size > 1]
        self._branches = {layer: layer.device.main.event() for layer in branching}
        self._side_done = {layer.device: layer.device.side.event() for layer in branching}

        # GPU 1 must not send the next batch while GPU 0 still reads this one. Usually it waits for GPU 0 anyway: for a
        # returned gradient, or at a second two-way exchange (three, counting fc8's). If not, it waits for this event.
        exchanges = [layer for layer in layers if isinstance(layer, Exchange)]
        self._batch_done = self._devices[0].main.event() if 0 < len(exchanges) < 3 else None
        self._gradient_crosses = any(exchange.has_gradient for exchange in exchanges)

    def train(self) -> None:
        for layer in self._layers:
            layer.forward(training=True)

        for layer in reversed(self._layers):
            layer.backward()  # to its input, which is all that the earlier layers wait for
            if layer.parameters:
                stream = self._branch_off(layer)
                self._replicas.gather_factors(stream, layer)
                layer.weight_gradient(stream)
                self._replicas.sum_gradients(stream, layer)
                if not self._scale.dynamic:
                    self.update(stream, layer)
                elif layer in self._branches:  # the first layer's turn comes once the side stream is done with the flag
                    self._scale.flag_overflow(stream, layer)

        self._rejoin()
        if self._scale.dynamic:
            self._update_unless_overflowed()
        if not self._gradient_crosses:
            self._hold_second_device()

    def infer(self) -> None:
        for layer in self._layers:
            layer.forward(training=False)
        self._hold_second_device()

    def trace_back(self) -> None:
        """The backward pass alone, after `infer`: nothing learns."""
        for layer in reversed(self._layers):
            layer.backward()
        self._hold_second_device()

    def update(self, stream: Stream, layer: Layer) -> None:
        self._sgd.update(stream, layer, self._rates[layer.device], self._scale)

    def _branch_off(self, layer: Layer) -> Stream:
        """The backward pass has left `layer`, so the side stream may change its weights while the pass goes on."""
        if layer not in self._branches:
            return layer.device.main
        self._branches[layer].record()
        layer.device.side.wait(self._branches[layer])
        return layer.device.side

    def _rejoin(self) -> None:
        for device, done in self._side_done.items():
            done.record()
            device.main.wait(done)

    def _update_unless_overflowed(self) -> None:
        """In fp16, either every layer on both devices takes the step, or none does."""
        for layer in self._learners:
            if layer not in self._branches:
                self._scale.flag_overflow(layer.device.main, layer)
        self._scale.share_flags()
        for layer in self._learners:
            self.update(layer.device.main, layer)
        self._scale.adjust()

    def _hold_second_device(self) -> None:
        if self._batch_done:
            self._batch_done.record()
            self._devices[1].main.wait(self._batch_done)
