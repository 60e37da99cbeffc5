"""The processes that train together. This class is a group of one process; `training/mpi.py` extends it to several."""

from collections.abc import Callable
from typing import TypeVar

from alexnet_cupy.backends.interface import Collectives, Device
from alexnet_cupy.models.geometry import ceil_div, round_up

Value = TypeVar("Value")


class ProcessGroup:
    """Every rank must call the same methods in the same order. Only rank 0 writes files and prints."""

    rank, size = 0, 1

    def places(self, batch_size: int, together: int = 1) -> range:
        """Returns the positions in a batch that this rank handles.

        Every rank gets equally many, so the last ranges may run past the batch's end. A group of `together` images is
        never split between ranks.
        """
        share = min(round_up(ceil_div(batch_size, self.size), together), batch_size)
        return range(self.rank * share, (self.rank + 1) * share)

    def gather(self, value: Value) -> list[Value]:
        """Returns the value from every rank, in rank order."""
        return [value]

    def from_rank_0(self, make: Callable[[], Value]) -> Value:
        """Calls `make` on rank 0 only, and broadcasts its result or its `AlexNetError` to every rank."""
        return make()

    def collectives(self, device: Device) -> Collectives | None:
        """Connects this device to the devices that hold the same column in the other replicas, if there are any."""
        return None


SINGLE_PROCESS = ProcessGroup()
