"""The command line with faults injected: `python -m tests.training.faulty FAULTS_AS_JSON ARGS...`.

kill_at: [place, n]       SIGKILL on the n-th arrival at one of the places below
signal_at: [name, place, n]
hold_at: [place, n]       print "held" there, and wait to be signalled or killed
stops_parent_at: [place, n]  send the parent SIGTERM, and wait for it to pass a signal on
save_seconds: s           the time between saves
file_limit: bytes         no file may grow beyond this, as on a full disk
read_fails_after: n       the disk under the prepared set fails after n images, which do not fit in memory
draws: true               draw the curves, which takes longer than the rest of a tiny run
rank: n                   under MPI, only this rank has the faults
seconds: {name: s}        the time limits in `training/mpi.py`
"""

import ctypes
import errno
import itertools
import json
import os
import select
import signal
import sys
import threading

import psutil

from alexnet_cupy import system
from tests import gpusim


def on_arrival(place, arrival, action):
    from alexnet_cupy.files import hdf5
    from alexnet_cupy.network.network import Network

    places = {
        "step": (Network, "train"),
        "validation": (Network, "infer"),
        "array": (hdf5, "write_array"),  # in the middle of a file
        "sync": (os, "fsync"),  # just before a rename, and just after
    }
    owner, name = places[place]
    original, arrivals = getattr(owner, name), itertools.count(1)

    def visit(*arguments):
        if next(arrivals) == arrival:
            action()
        return original(*arguments)

    setattr(owner, name, visit)


def hold():
    print("held", flush=True)
    threading.Event().wait(300)


def stop_parent():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    os.kill(os.getppid(), signal.SIGTERM)
    assert select.select([reader], [], [], 300)[0]


def fail_reads_after(count):
    from alexnet_cupy.pipelines.dataset import records
    from alexnet_cupy.pipelines.feeds import cache

    read, reads = system.SharedFile.read, itertools.count()

    def failing_read(*arguments):
        if next(reads) >= count:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(*arguments)

    def failing_madvise(*arguments):
        if next(reads) >= count:
            ctypes.set_errno(errno.EFAULT)
            return -1
        return madvise(*arguments)

    system.SharedFile.read, records.STRAY_PAGE_FAULTS = failing_read, -1
    if sys.platform != "win32":
        madvise, system.posix._madvise = system.posix._madvise, failing_madvise
    cache.HOST_SHARE = 0


if __name__ == "__main__":
    faults, words = json.loads(sys.argv[1]), sys.argv[2:]
    for kind in system.HANG_UP:
        signal.signal(kind, signal.SIG_DFL)  # even if the tests run under nohup
    is_simulated = "--gpus" in words and gpusim.is_needed()
    has_replicas = "PMI_RANK" in os.environ
    machine = gpusim.install(with_dali="pillow" not in words, with_nccl=has_replicas) if is_simulated else None
    if has_replicas:
        from alexnet_cupy.training import mpi as limits

        vars(limits).update(faults.get("seconds", {}))
        faults = faults if str(faults.get("rank")) in ("None", os.environ["PMI_RANK"]) else {}
        if machine:
            machine.hardware.gpus = 4
    from alexnet_cupy.cli.main import main
    from alexnet_cupy.training import checkpointer

    checkpointer.SECONDS_BETWEEN_SAVES = faults.get("save_seconds", checkpointer.SECONDS_BETWEEN_SAVES)
    if not faults.get("draws"):
        checkpointer.Checkpointer._draw_curves = lambda *_, **__: None
    if "kill_at" in faults:
        on_arrival(*faults["kill_at"], psutil.Process().kill)
    if "signal_at" in faults:
        name, *where = faults["signal_at"]
        on_arrival(*where, lambda: signal.raise_signal(signal.Signals[name]))
    if "hold_at" in faults:
        on_arrival(*faults["hold_at"], hold)
    if "stops_parent_at" in faults:
        on_arrival(*faults["stops_parent_at"], stop_parent)
    if "file_limit" in faults:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (faults["file_limit"],) * 2)
    if "read_fails_after" in faults:
        fail_reads_after(faults["read_fails_after"])
    try:
        main(words)
    finally:
        assert not (machine and machine.faults), machine.faults
