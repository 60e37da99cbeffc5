"""One training step, in the order in which it is queued.

On a GPU this code runs only once: it is recorded, and the recording is replayed for every batch. So a breakpoint or
print here, or in a layer, fires only once. Use --cpu to step through every batch.

Two GPUs each run half of a layer, so `layers` lists both halves, and they meet at each `Exchange`
(`layers/exchange.py`). Each GPU updates its own column, so no weight gradient crosses between them.
"""

from collections.abc import Mapping, Sequence

from alexnet_cupy.backends.interface import Array, Device, Event, Stream
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.layers.base import Layer, MicroBatch
from alexnet_cupy.layers.exchange import Exchange
from alexnet_cupy.network.data_parallel import Replicas
from alexnet_cupy.network.overlap import StreamWait, deferred_updates, forward_order
from alexnet_cupy.network.sgd import LossScale, Sgd


class Step:
    def __init__(
        self,
        layers: Sequence[Layer],
        sgd: Sgd,
        lrs: Mapping[Device, Array],
        scale: LossScale,
        world: ProcessGroup,
        exchanged: Sequence[Event],
    ) -> None:
        self._layers, self._sgd, self._lrs, self._scale, self._devices = layers, sgd, lrs, scale, list(lrs)
        self._trainable = [layer for layer in layers if layer.parameters]
        self._replicas = Replicas(world, self._devices, self._trainable)
        self._forward_order = forward_order(layers, self._devices)

        # Weight gradients and updates go on the side stream, except the first layer's: by then the main stream is idle.
        # Replicas defer nothing, and use the side stream for every layer, because collectives must share one stream.
        first = [layer for layer in self._trainable if layer.name == self._trainable[0].name]
        self._on_main = first if world.size == 1 else []
        on_side = [layer for layer in self._trainable if layer not in self._on_main]
        self._due = deferred_updates(layers, on_side) if world.size == 1 else {layer: [layer] for layer in on_side}
        self._forks = {layer: StreamWait(layer.device.main, layer.device.side) for layer in self._due}
        self._joins = {layer.device: StreamWait(layer.device.side, layer.device.main) for layer in self._due}

        # GPU 1 must not send the next batch while GPU 0 still reads this one. Usually it already waits for GPU 0: for a
        # returned gradient, or at a second two-way exchange (three, counting fc8's). Otherwise it needs an extra wait.
        exchanges = [layer for layer in layers if isinstance(layer, Exchange)]
        self._batch_done = StreamWait(*(device.main for device in self._devices)) if 0 < len(exchanges) < 3 else None
        self._last_exchange = next((exchange for exchange in exchanges if exchange.has_gradient), None)
        self._exchanged = exchanged if exchanges else ()

    def train(self) -> None:
        for stage in self._forward_order:
            stage.forward(training=True)

        for layer in reversed(self._layers):
            layer.backward()  # the gradient of its input, which is all that the earlier layers need
            if layer is self._last_exchange:
                self._release_link()
            if layer in self._due:
                self._forks[layer]()  # the backward pass is done with these weights, so the side stream may update them
                for trainable in self._due[layer]:
                    self._learn(layer.device.side, trainable)
        for layer in self._on_main:
            self._learn(layer.device.main, layer)

        for join in self._joins.values():
            join()
        if self._scale.dynamic:
            self._update_unless_overflowed()
        if not self._last_exchange:
            self._hold_second_device()

    def infer(self) -> None:
        for stage in self._forward_order:
            stage.forward(training=False)
        self._hold_second_device()

    def infer_first(self, images: int) -> None:
        """Like `infer`, but leaves out the padding after a short batch. A GPU cannot, since it replays a recording."""
        for layer in self._layers:
            layer.forward(training=False, batch=MicroBatch(0, images))

    def backward(self) -> None:
        """Runs the backward pass alone, after `infer`, and updates nothing."""
        for layer in reversed(self._layers):
            layer.backward()
        self._hold_second_device()

    def update(self, stream: Stream, layer: Layer) -> None:
        self._sgd.update(stream, layer, self._lrs[layer.device], self._scale)

    def _learn(self, stream: Stream, layer: Layer) -> None:
        self._replicas.gather_factors(stream, layer)
        layer.weight_gradient(stream)
        self._replicas.sum_gradients(stream, layer)
        if not self._scale.dynamic:
            self.update(stream, layer)
        elif layer not in self._on_main:  # the first layer is checked later, when the side stream is done with the flag
            self._scale.flag_overflow(stream, layer)

    def _update_unless_overflowed(self) -> None:
        """In fp16, either every layer on both devices takes the step, or none does."""
        for layer in self._on_main:
            self._scale.flag_overflow(layer.device.main, layer)
        self._scale.share_flags()
        for layer in self._trainable:
            self.update(layer.device.main, layer)
        self._scale.adjust()

    def _hold_second_device(self) -> None:
        if self._batch_done:
            self._batch_done()
        self._release_link()

    def _release_link(self) -> None:
        """Lets a later batch's crops cross (`network/input_stage.py`)."""
        for event in self._exchanged:
            event.record()
