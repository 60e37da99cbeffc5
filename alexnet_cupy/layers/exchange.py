"""Where the two GPUs meet (section 3.2): the arrows that cross the middle of Figure 2.

Each GPU computes one column: half of a layer's maps. Before a layer that reads both (conv3, fc6, fc7), each borrows
a copy of the other's half. On the way back, it returns the gradient of what it borrowed.

    GPU 0    half 0 --+--> [half 0, copy of half 1] --> its half of the next layer
                      X
    GPU 1    half 1 --+--> [copy of half 0, half 1] --> its half of the next layer

Each call only joins a GPU's queue, its stream. `receive` makes that stream wait until the other's `send` has arrived.
"""

from collections.abc import Sequence

from alexnet_cupy.backends.link import Link
from alexnet_cupy.layers.base import Layer, Maps


class _Reader:
    """A GPU that reads both columns."""

    def __init__(self, column: int, own: Maps, other: Maps, link: Link, other_reads: bool) -> None:
        self.column, self.own, self.other, self.stream = column, own, other, own.device.main
        self.whole = own.followed_by(own.shape._replace(channels=2 * own.shape.channels))
        self.borrowed = own.followed_by(own.shape)
        self.borrowing = link.channel(other.device.main, self.stream, self.borrowed.value)
        if own.gradient is not None:
            # If the other GPU reads too, it adds what we return to a gradient of its own, so that needs a buffer.
            self.returned = other.device.empty(other.value.shape) if other_reads else other.gradient
            self.returning = link.channel(self.stream, other.device.main, self.returned)


class Exchange(Layer):
    name = "exchange"

    def __init__(self, halves: Sequence[Maps], link: Link, both_read: bool) -> None:
        """`both_read` is false before the last layer (fc8), which only GPU 0 runs."""
        columns = (0, 1) if both_read else (0,)
        self._readers = [_Reader(column, halves[column], halves[1 - column], link, both_read) for column in columns]
        self.outputs, self.has_gradient = [reader.whole for reader in self._readers], halves[0].gradient is not None

    def forward(self, training: bool) -> None:
        for reader in self._readers:
            reader.borrowing.send(reader.other.value)
        for reader in self._readers:
            reader.borrowing.receive()
            first, second = (reader.own, reader.borrowed) if reader.column == 0 else (reader.borrowed, reader.own)
            reader.stream.join(first.value, second.value, reader.whole.value)

    def backward(self) -> None:
        if not self.has_gradient:
            return
        for reader in self._readers:
            reader.stream.take_half(reader.whole.gradient, 1 - reader.column, None, reader.borrowed.gradient)
            reader.returning.send(reader.borrowed.gradient)
        for reader in self._readers:
            reader.returning.receive()
        # A column's maps fed both GPUs' filters, so their gradient is a sum: our half of the whole, plus theirs.
        for reader, other in zip(self._readers, reversed(self._readers), strict=True):
            theirs = None if other is reader else other.returned
            reader.stream.take_half(reader.whole.gradient, reader.column, theirs, reader.own.gradient)
