"""A process group of MPI ranks, in which no rank waits for ever for one that has failed."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mpi4py import MPI
from mpi4py.util import pkl5

from alexnet_cupy.backends.interface import Array, Collectives, Device, Stream
from alexnet_cupy.backends.process_group import ProcessGroup, Value
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError

if TYPE_CHECKING:
    from alexnet_cupy.backends.cuda.collectives import NcclCollectives


SECONDS_TO_FAIL_TOO = 10.0
SECONDS_OF_SILENCE = 900.0
POLLS = 180  # counted, not timed, so that a suspended job may go on


class MpiCollectives:
    def combine(self, stream: Stream, sums: Sequence[Array], gathers: Sequence[tuple[Array, Array]] = ()) -> None:
        for array in sums:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
        for own, everyones in gathers:
            MPI.COMM_WORLD.Allgather(own, everyones)


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        self._communicator = MPI.COMM_WORLD
        self.rank, self.size = self._communicator.rank, self._communicator.size
        self.gathers = 0
        self._opened: list[NcclCollectives] = []

    def gather(self, value: Value) -> list[Value]:
        values = self._communicator.allgather(value)
        self.gathers += 1
        return values

    def from_rank_0(self, make: Callable[[], Value]) -> Value:
        outcome: Value | AlexNetError | None = None
        if self.rank == 0:
            try:
                outcome = make()
            except AlexNetError as error:
                outcome = error
        shared: Value | AlexNetError = pkl5.Intracomm(self._communicator).bcast(outcome)  # pkl5 has no limit of 2 GB
        if isinstance(shared, AlexNetError):
            raise shared
        return shared

    def collectives(self, device: Device) -> Collectives:
        if device.gpu_id is None:
            return MpiCollectives()
        from alexnet_cupy.backends.cuda.collectives import NcclCollectives, new_unique_id

        collectives = NcclCollectives(device.gpu_id, self.from_rank_0(new_unique_id), self.rank, self.size)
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


@contextmanager
def abort_on_failure(world: MpiProcessGroup) -> Iterator[None]:
    """An error that every rank meets is reported by rank 0. An error on only some ranks aborts the job."""
    failures, finished = MPI.COMM_WORLD.Dup(), threading.Event()
    threading.Thread(target=_watchdog, args=(world, finished), name="alexnet-watch", daemon=True).start()
    try:
        yield
    except BaseException as error:
        if not _everyone_arrives(failures):
            if not isinstance(error, AlexNetError | KeyboardInterrupt):
                traceback.print_exc()
            _report(world, error)
            time.sleep(0.5)  # the launcher drops what it has not yet passed on
            MPI.COMM_WORLD.Abort(1)
        world.close()
        if world.rank:
            raise SystemExit(1) from error
        raise
    else:
        world.gather("finished")  # rank 0's last save may yet fail
        world.close()
    finally:
        finished.set()


def _report(world: MpiProcessGroup, error: BaseException) -> None:
    log.error("Rank %d on %s failed: %s", world.rank, socket.gethostname(), str(error) or repr(error))


def _everyone_arrives(communicator: MPI.Comm) -> bool:
    barrier, deadline = communicator.Ibarrier(), time.monotonic() + SECONDS_TO_FAIL_TOO
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _watchdog(world: MpiProcessGroup, finished: threading.Event) -> None:
    """The launcher ends a job whose rank has died, but cannot tell that one has frozen or lost its network."""
    gathers, silences = world.gathers, 0
    while not finished.wait(SECONDS_OF_SILENCE / POLLS):
        try:
            world.require_health()
        except AlexNetError as error:
            _report(world, error)
            os._exit(1)
        gathers, silences = world.gathers, silences + 1 if gathers == world.gathers else 0
        if silences == POLLS:
            log.error(
                f"Rank {world.rank} has waited {SECONDS_OF_SILENCE:.0f} seconds for the others: one has died or "
                "frozen. The same command continues."
            )
            os._exit(1)
