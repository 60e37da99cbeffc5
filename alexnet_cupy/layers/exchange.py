"""Where the two columns meet (section 3.2): the arrows that cross the middle of Figure 2."""

from collections.abc import Sequence

from alexnet_cupy.backends.link import Link
from alexnet_cupy.layers.base import Maps


class Exchange:
    """Gives each reading device both columns' maps, and returns each column's gradient to its owner.

    Both devices read, except before the last layer, which the first device holds alone.
    """

    name = "exchange"

    def __init__(self, halves: Sequence[Maps], readers: int, link: Link) -> None:
        self.halves = halves
        whole = halves[0].shape._replace(channels=2 * halves[0].shape.channels)
        self.outputs = [half.followed_by(whole) for half in halves[:readers]]
        # For each reader: the other column's values, and later that column's share of the gradient.
        self._borrowed = [half.followed_by(half.shape) for half in halves[:readers]]
        self._forward = [
            link.channel(halves[1 - reader].device.main, borrowed.device.main, borrowed.value)
            for reader, borrowed in enumerate(self._borrowed)
        ]
        if halves[0].gradient is not None:
            # A device that does not read has no gradient of its own to add, so what arrives is all of it.
            inboxes = [half.device.empty(half.value.shape) for half in halves] if readers == 2 else []
            inboxes = inboxes or [None, halves[1].gradient]
            self._backward = [
                link.channel(halves[reader].device.main, halves[1 - reader].device.main, inboxes[1 - reader])
                for reader in range(readers)
            ]
            self._inboxes = inboxes

    def forward(self, training: bool) -> None:
        for reader, channel in enumerate(self._forward):
            channel.send(self.halves[1 - reader].value)
        for reader, (channel, whole) in enumerate(zip(self._forward, self.outputs, strict=True)):
            channel.receive()
            own, other = self.halves[reader].value, self._borrowed[reader].value
            whole.device.main.join(*((own, other) if reader == 0 else (other, own)), whole.value)

    def backward(self) -> None:
        if self.halves[0].gradient is None:
            return
        for reader, (channel, whole) in enumerate(zip(self._backward, self.outputs, strict=True)):
            whole.device.main.take_half(whole.gradient, 1 - reader, None, self._borrowed[reader].gradient)
            channel.send(self._borrowed[reader].gradient)
        for channel in self._backward:
            channel.receive()
        # A column's maps fed both devices' filters, so their gradient is the sum of the two.
        for reader, whole in enumerate(self.outputs):
            whole.device.main.take_half(whole.gradient, reader, self._inboxes[reader], self.halves[reader].gradient)
