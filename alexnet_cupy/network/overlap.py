"""Overlaps communication with computation, so that two GPUs stay busy during an exchange (`layers/exchange.py`).

Over PCIe, pool2's maps take longer to cross than conv1 and conv2 take to compute, so each GPU uses two streams.
In the forward pass, the convolutions split the batch into two micro-batches, and compute one while the other crosses:

    main    conv1 conv2 ==crossing==> conv3 conv4 conv5 ==crossing==>               fc6 ...
    side                conv1 conv2   ==crossing==> conv3 conv4 conv5 ==crossing==>

In the backward pass, no layer waits for a weight gradient or an update, so these are deferred until a crossing:

    main    ... fc6 ===crossing===> conv5 conv4 conv3 ===========crossing===========> conv2 conv1
    side            fc7's weights                     fc6's, conv5's, conv4's, conv3's

Both rules depend only on the layers, so runs are reproducible. On one GPU nothing crosses, and they have no effect.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise, product

from alexnet_cupy.backends.interface import Device, Stream
from alexnet_cupy.layers.activation import FusedActivation
from alexnet_cupy.layers.base import Layer, MicroBatch
from alexnet_cupy.layers.convolution import Convolution
from alexnet_cupy.layers.exchange import Exchange

Divisible = Convolution | FusedActivation | Exchange
"""The layers that can take a micro-batch. A dense layer would gain little, since it would read its weights twice."""


class StreamWait:
    """Each call makes the second stream wait for everything queued on the first stream so far."""

    def __init__(self, first: Stream, second: Stream) -> None:
        self._reached, self._second = first.event(), second

    def __call__(self) -> None:
        self._reached.record()
        self._second.wait(self._reached)


class MicroBatched:
    """Runs some layers forward as two micro-batches: one on the main streams, and one on the side streams."""

    def __init__(self, layers: Sequence[Divisible], devices: Sequence[Device], images: int) -> None:
        self._batches = MicroBatch(0, images // 2), MicroBatch(images // 2, images)
        ends = [number + 1 for number, layer in enumerate(layers) if isinstance(layer, Exchange)]
        self._stretches = [layers[start:end] for start, end in pairwise([0, *ends])]
        self._forks = [StreamWait(device.main, device.side) for device in devices]
        self._joins = [StreamWait(device.side, device.main) for device in devices]

    def forward(self, training: bool) -> None:
        # The micro-batches take turns, so that their crossings are queued in the order in which they become ready.
        # Without peer access, a copy that is still waiting for its kernels holds up all that were queued after it.
        first_exchange = self._stretches[0][-1]
        for stretch, batch in product(self._stretches, self._batches):
            for layer in stretch:
                if layer is first_exchange and not batch.start:  # any earlier, and the second would delay the first
                    for fork in self._forks:
                        fork()
                layer.forward(training, batch)
        for join in self._joins:
            join()


def forward_order(layers: Sequence[Layer], devices: Sequence[Device]) -> list[Layer | MicroBatched]:
    """Returns the layers, with one `MicroBatched` in place of all up to the last two-way exchange that it can reach."""
    leading: list[Divisible] = []
    order: list[Layer | MicroBatched] = list(layers)
    for layer in layers:
        if not isinstance(layer, Divisible):
            break
        leading.append(layer)
        if isinstance(layer, Exchange) and len(layer.outputs) == 2 and (images := layer.outputs[0].images) > 1:
            order = [MicroBatched(list(leading), devices, images), *layers[len(leading) :]]
    return order


def deferred_updates(layers: Sequence[Layer], trainable: Collection[Layer]) -> dict[Layer, list[Layer]]:
    """Maps a layer to the trainable layers whose weight gradient and update start after that layer's backward pass.

    An update is deferred until the next exchange in the backward pass, skipping one that the layer itself reads.
    Earlier layers have larger maps, so their crossings hide more work. With no such exchange, it starts at once.
    """
    readers = {
        reader
        for number, layer in enumerate(layers)
        if isinstance(layer, Exchange) and layer.has_gradient
        for reader in layers[number + 1 :][: len(layer.outputs)]
    }
    due: dict[Layer, list[Layer]] = {}
    last_reader: dict[Device, Layer] = {}
    for layer in layers:
        if layer in trainable:
            due.setdefault(last_reader.get(layer.device, layer), []).insert(0, layer)
        if layer in readers:
            last_reader[layer.device] = layer
    return due
