"""No rank waits for ever for one that has failed."""

import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.replicas.mpi_team import MpiTeam

log = logging.getLogger(__name__)

SECONDS_TO_FAIL_TOO = 10.0
SECONDS_OF_SILENCE = 900.0
LOOKS = 180  # counted, not timed, so that a suspended job may go on


@contextmanager
def ending_together(team: MpiTeam) -> Iterator[None]:
    """An error that every rank meets is the leader's to report. One that only some meet aborts the job."""
    failures, finished = MPI.COMM_WORLD.Dup(), threading.Event()
    threading.Thread(target=_watch, args=(team, finished), name="alexnet-watch", daemon=True).start()
    try:
        yield
    except BaseException as error:
        if not _everyone_arrives(failures):
            if not isinstance(error, AlexNetError | KeyboardInterrupt):
                traceback.print_exc()
            _report(team, error)
            time.sleep(0.5)  # the launcher drops what it has not yet passed on
            MPI.COMM_WORLD.Abort(1)
        team.close()
        if team.rank:
            raise SystemExit(1) from error
        raise
    else:
        team.gather("finished")  # the leader's last save may yet fail
        team.close()
    finally:
        finished.set()


def _report(team: MpiTeam, error: BaseException) -> None:
    log.error("Rank %d on %s failed: %s", team.rank, socket.gethostname(), str(error) or repr(error))


def _everyone_arrives(meeting_place: MPI.Comm) -> bool:
    barrier, deadline = meeting_place.Ibarrier(), time.monotonic() + SECONDS_TO_FAIL_TOO
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _watch(team: MpiTeam, finished: threading.Event) -> None:
    """The launcher ends a job whose rank has died, but cannot tell that one has frozen or lost its network."""
    meetings, silences = team.meetings, 0
    while not finished.wait(SECONDS_OF_SILENCE / LOOKS):
        try:
            team.require_health()
        except AlexNetError as error:
            _report(team, error)
            os._exit(1)
        meetings, silences = team.meetings, silences + 1 if meetings == team.meetings else 0
        if silences == LOOKS:
            log.error(
                "Rank %d has waited %.0f seconds for the others: one has died or frozen. The same command continues.",
                team.rank,
                SECONDS_OF_SILENCE,
            )
            os._exit(1)
