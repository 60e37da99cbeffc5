"""Spreads an operation over the cores. Threads are enough, since BLAS and the compiled loops release the GIL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from queue import SimpleQueue
from threading import Barrier, Thread

import numpy as np
from threadpoolctl import ThreadpoolController

from alexnet_cupy import system
from alexnet_cupy.limits import CORES
from alexnet_cupy.models.geometry import ceil_div

VALUES_WORTH_A_THREAD = 50_000
"""A loop over fewer values is done before another thread would have woken."""

Work = Callable[[slice], None]
_Job = tuple[Work, Iterator[slice], SimpleQueue[BaseException | None]]


def in_pieces(work: Work, count: int, values_each: int) -> None:
    """Calls `work`, in parallel, on slices that together cover `count` items."""
    in_parallel(work, _shrinking_pieces(int(count), ceil_div(VALUES_WORTH_A_THREAD, values_each)))


@cache
def _shrinking_pieces(count: int, least: int) -> list[slice]:
    """Each round shares out three quarters of what is left. So calls are few, and yet the cores finish together."""
    starts = [0]
    while starts[-1] < count:
        length = max(least, ceil_div(3 * (count - starts[-1]), 4 * CORES))
        starts += [starts[-1] + length * piece for piece in range(1, CORES + 1)]
    return [slice(start, min(stop, count)) for start, stop in pairwise(starts) if start < count]


def in_parallel(work: Work, pieces: list[slice]) -> None:
    outcomes = SimpleQueue[BaseException | None]()
    job = (work, iter(pieces), outcomes)
    helpers = range(min(CORES, len(pieces)) - 1)
    for _ in helpers:
        _jobs().put(job)
    _take_pieces(*job)
    for error in [outcomes.get() for _ in range(len(helpers) + 1)]:
        if error:
            raise error


def _take_pieces(work: Work, pieces: Iterator[slice], outcomes: SimpleQueue[BaseException | None]) -> None:
    try:
        for piece in pieces:
            work(piece)
        outcomes.put(None)
    except BaseException as error:
        outcomes.put(error)


@cache
def _jobs() -> SimpleQueue[_Job]:
    """Starts the helper threads. A step hands them a hundred jobs, and futures would cost several times as long."""
    jobs, limited = SimpleQueue[_Job](), Barrier(CORES)

    def serve() -> None:
        np.seterr(all="ignore")  # the trainer reports a run that diverges, once
        _threaded_blas().limit(limits=1)  # for good, but only those that have a limit for each thread, as MKL does
        limited.wait()
        while True:
            _take_pieces(*jobs.get())

    with one_blas_thread():
        for _ in range(CORES - 1):
            Thread(target=serve, name="alexnet-cpu", daemon=True).start()
        limited.wait()
    return jobs


system.register_at_fork(after_in_child=_jobs.cache_clear)  # a child process inherits no threads


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _threaded_blas() -> ThreadpoolController:
    """Leaves out what another thread has limited. Its limit would be taken for the program's own, and be put back."""
    return _libraries().select(
        filepath=[each.filepath for each in _libraries().lib_controllers if each.num_threads > 1]
    )


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limits BLAS to one thread, because its idle threads spin and would take the cores from ours."""
    with _threaded_blas().limit(limits=1):
        yield
