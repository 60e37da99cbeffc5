"""A team of MPI ranks. MPI carries the small messages and, on the CPU, the gradients too."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mpi4py import MPI
from mpi4py.util import pkl5

from alexnet_cupy.backends.interface import Array, Collectives, Device, Stream
from alexnet_cupy.backends.team import Team, Value
from alexnet_cupy.errors import AlexNetError

if TYPE_CHECKING:
    from alexnet_cupy.backends.cuda.collectives import NcclCollectives


class MpiCollectives:
    def combine(self, stream: Stream, sums: Sequence[Array], gathers: Sequence[tuple[Array, Array]] = ()) -> None:
        for array in sums:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
        for own, everyones in gathers:
            MPI.COMM_WORLD.Allgather(own, everyones)


class MpiTeam(Team):
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self.meetings = 0
        self._opened: list[NcclCollectives] = []

    def gather(self, value: Value) -> list[Value]:
        values = self._world.allgather(value)
        self.meetings += 1
        return values

    def from_leader(self, make: Callable[[], Value]) -> Value:
        outcome: Value | AlexNetError | None = None
        if self.rank == 0:
            try:
                outcome = make()
            except AlexNetError as error:
                outcome = error
        shared: Value | AlexNetError = pkl5.Intracomm(self._world).bcast(outcome)  # pkl5 has no limit of 2 GB
        if isinstance(shared, AlexNetError):
            raise shared
        return shared

    def collectives(self, device: Device) -> Collectives:
        if device.gpu_id is None:
            return MpiCollectives()
        from alexnet_cupy.backends.cuda.collectives import NcclCollectives, new_meeting_point

        collectives = NcclCollectives(device.gpu_id, self.from_leader(new_meeting_point), self.rank, self.size)
        self._opened.append(collectives)
        collectives.require_clean_copies(device)
        return collectives

    def require_health(self) -> None:
        for collectives in list(self._opened):
            collectives.require_health()

    def close(self) -> None:
        """Closing waits for the other ranks, so it is not left to the garbage collector's order."""
        while self._opened:
            self._opened.pop().close()
