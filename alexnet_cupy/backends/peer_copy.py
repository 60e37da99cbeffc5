"""Asynchronous peer-to-peer copies between the two devices."""

from collections.abc import Sequence

import numpy as np

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError

PATTERN_WORDS = 1 << 20


class Channel:
    """Copies arrays into `inbox`. `send` queues the copy and then an event; `receive` makes the receiver wait for it.

    A staged channel copies through pinned host memory. The caller must ensure that a `send` does not overwrite data
    that is still being read, as `network/step.py` does.
    """

    def __init__(self, sender: Stream, receiver: Stream, inbox: Array, staged: bool) -> None:
        self._sender, self._receiver, self._inbox = sender, receiver, inbox
        self._staging = sender.device.pinned(inbox.shape, inbox.dtype) if staged else None
        self._sent, self._rows = sender.event(), slice(0)

    def send(self, array: Array, start: int = 0) -> None:
        """`array` goes to the inbox's rows from `start` on."""
        self._rows = slice(start, start + len(array))
        target = self._inbox if self._staging is None else self._staging
        self._sender.copy(array, target[self._rows])
        self._sent.record()

    def receive(self) -> None:
        self._receiver.wait(self._sent)
        if self._staging is not None:
            self._receiver.copy(self._staging[self._rows], self._inbox[self._rows])


class PeerCopy:
    """Makes channels between two devices. It tests direct copies first, as some motherboards silently corrupt them."""

    def __init__(self, devices: Sequence[Device]) -> None:
        first, second = devices
        first.enable_peer_access(second)
        second.enable_peer_access(first)
        self.staged = not _carries_pattern(first, second, staged=False)
        if self.staged and not _carries_pattern(first, second, staged=True):
            raise AlexNetError(
                f"Copies between {first.name} and {second.name} arrive corrupted, even through the host. "
                "Train on one GPU, and have the machine checked."
            )
        if self.staged:
            log.warning(
                f"Direct copies between {first.name} and {second.name} arrive corrupted, so they will go through the "
                "host. The usual cause is the IOMMU or PCIe ACS setting."
            )

    def channel(self, sender: Stream, receiver: Stream, inbox: Array) -> Channel:
        return Channel(sender, receiver, inbox, self.staged)


def _carries_pattern(first: Device, second: Device, staged: bool) -> bool:
    pattern = np.random.default_rng(0).integers(1, 2**32, PATTERN_WORDS, np.uint32)
    for sender, receiver in ((first, second), (second, first)):
        outbox, inbox = sender.empty(pattern.shape, np.uint32), receiver.zeros(pattern.shape, np.uint32)
        sender.upload(pattern, outbox)
        channel = Channel(sender.main, receiver.main, inbox, staged)
        channel.send(outbox)
        channel.receive()
        if not np.array_equal(receiver.download(inbox), pattern):
            return False
    return True
