"""The processes that train together. One process alone is a team too, and needs no MPI."""

from collections.abc import Callable
from typing import TypeVar

from alexnet_cupy.backends.interface import Collectives, Device
from alexnet_cupy.models.geometry import ceil_div, round_up

Value = TypeVar("Value")


class ProcessGroup:
    """Every member calls the same methods in the same order. The leader, rank 0, alone writes and prints."""

    rank, size = 0, 1

    def places(self, batch_size: int, together: int = 1) -> range:
        """This replica's part of a batch. All parts are equally long, so the last ones may overhang its end.

        The batch is cut only between groups of `together` images.
        """
        share = min(round_up(ceil_div(batch_size, self.size), together), batch_size)
        return range(self.rank * share, (self.rank + 1) * share)

    def gather(self, value: Value) -> list[Value]:
        """Everyone's, in the order of the ranks."""
        return [value]

    def from_rank_0(self, make: Callable[[], Value]) -> Value:
        """Only the leader calls `make`. Everyone gets its result, or its `AlexNetError`."""
        return make()

    def collectives(self, device: Device) -> Collectives | None:
        """Joins this device to the one that holds the same column in every other replica, if there are any."""
        return None


SINGLE_PROCESS = ProcessGroup()
