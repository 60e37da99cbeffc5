"""Where the two GPUs meet (section 3.2): the arrows that cross the middle of Figure 2.

Each GPU computes one column: half a layer's maps. Before conv3, fc6 and fc7, each borrows a copy of the other's half;
before fc8, which GPU 0 runs alone, only that one does. On the way back, it returns the gradient of what it borrowed.

    GPU 0    half 0 --+--> [half 0, copy of half 1] --> its half of the next layer
                      X
    GPU 1    half 1 --+--> [copy of half 0, half 1] --> its half of the next layer

A stream is a GPU's queue of work. `send` queues a copy, and `receive` stalls the other GPU's queue until it arrives.
`network/overlap.py` gives the GPUs other work to do in the meantime.
"""

from collections.abc import Sequence

from alexnet_cupy.backends.peer_copy import Channel, PeerCopy
from alexnet_cupy.layers.base import WHOLE_BATCH, Layer, Maps, MicroBatch


class Exchange(Layer):
    name = "exchange"

    def __init__(self, halves: Sequence[Maps], peer_copy: PeerCopy, both_read: bool) -> None:
        columns = (0, 1) if both_read else (0,)
        self._gpus = [_Borrower(column, halves[column], halves[1 - column], peer_copy, both_read) for column in columns]
        self.outputs, self.has_gradient = [gpu.whole for gpu in self._gpus], halves[0].gradient is not None

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        images = batch.images
        for gpu in self._gpus:  # 1. The halves cross.
            gpu.from_other(batch).send(gpu.other.value[images])
        for gpu in self._gpus:  # 2. Each GPU waits for its copy, and concatenates it with its own half.
            gpu.from_other(batch).receive()
            first, second = (gpu.own, gpu.borrowed) if gpu.column == 0 else (gpu.borrowed, gpu.own)
            stream = batch.stream(gpu.own.device)
            stream.concat_halves(first.value[images], second.value[images], gpu.whole.value[images])

    def backward(self) -> None:
        if not self.has_gradient:
            return
        for gpu in self._gpus:  # 1. Each GPU cuts out the gradient of the half that it borrowed, and sends it back.
            gpu.stream.take_half(gpu.whole.gradient, 1 - gpu.column, None, gpu.borrowed.gradient)
            gpu.to_other.send(gpu.borrowed.gradient)
        for gpu in self._gpus:  # 2. The owners wait for those gradients.
            gpu.to_other.receive()
        # 3. A half fed both GPUs' filters, so its gradient is a sum: its owner's part, plus what the other returned.
        for gpu, other in zip(self._gpus, reversed(self._gpus), strict=True):
            addend = other.returned if len(self._gpus) == 2 else None
            gpu.stream.take_half(gpu.whole.gradient, gpu.column, addend, gpu.own.gradient)


class _Borrower:
    """The buffers and copies of a GPU that reads both columns."""

    def __init__(self, column: int, own: Maps, other: Maps, peer_copy: PeerCopy, other_reads: bool) -> None:
        self.column, self.own, self.other, self.stream = column, own, other, own.device.main
        self.whole = own.followed_by(own.shape._replace(channels=2 * own.shape.channels))
        self.borrowed = own.followed_by(own.shape)
        self._peer_copy, self._channels = peer_copy, dict[MicroBatch, Channel]()
        if own.gradient is not None:
            # Before fc8 the owner has nothing to add, so the returned array is its whole gradient.
            self.returned = other.device.empty(other.value.shape) if other_reads else other.gradient
            self.to_other = peer_copy.channel(self.stream, other.device.main, self.returned)

    def from_other(self, batch: MicroBatch) -> Channel:
        if batch not in self._channels:
            sender, receiver = batch.stream(self.other.device), batch.stream(self.own.device)
            self._channels[batch] = self._peer_copy.channel(sender, receiver, self.borrowed.value[batch.images])
        return self._channels[batch]


class ColumnSlice(Layer):
    """Keeps one column's channels. It follows an LRN that reads both columns, as Caffe's does."""

    name = "column slice"

    def __init__(self, whole: Maps, column: int) -> None:
        self.device, self.input, self._column = whole.device, whole, column
        self.output = whole.followed_by(whole.shape._replace(channels=whole.shape.channels // 2))
        if whole.gradient is not None:
            self._zeros = self.device.zeros(self.output.value.shape)

    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None:
        self.device.main.take_half(self.input.value[batch.images], self._column, None, self.output.value[batch.images])

    def backward(self) -> None:
        if (half := self.output.gradient) is not None:
            first, second = (half, self._zeros) if self._column == 0 else (self._zeros, half)
            self.device.main.concat_halves(first, second, self.input.gradient)
