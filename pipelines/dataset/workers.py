"""The pool of workers that convert photos. It ends cleanly on Ctrl-C, or if a worker or its parent dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from alexnet_cupy import system
from alexnet_cupy.backends.cpu.cores import one_blas_thread
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.limits import CORES, available_bytes

BYTES_PER_WORKER = 400_000_000
"""A process with its libraries, and a phone's photo in several stages of its conversion."""


def default_workers() -> int:
    return max(min(CORES, available_bytes() // BYTES_PER_WORKER), 1)


@contextmanager
def worker_pool(workers: int, in_threads: bool) -> Iterator[Executor]:
    with ExitStack() as stack:
        if in_threads:
            stack.enter_context(one_blas_thread())
            pool: Executor = ThreadPoolExecutor(workers, "alexnet-convert")
        else:
            # Spawned, because forking is unsafe in a process that may hold threads or CUDA.
            spawn = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(min(workers, system.MAX_WORKER_PROCESSES), spawn, _start_worker)
        try:
            yield pool
        except BrokenProcessPool as error:
            raise AlexNetError(
                "A worker process died, perhaps for lack of memory. Run the command again with fewer --workers."
            ) from error
        finally:
            with ctrl_c_deferred():  # a second Ctrl-C in here would leave the workers waiting for ever
                pool.shutdown(cancel_futures=True)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. A worker process that starts in the block never receives it."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
            stack.callback(signal.signal, signal.SIGINT, before)
        stack.enter_context(system.children_ignoring_ctrl_c())
        yield
    if received:
        signal.raise_signal(signal.SIGINT)


def _start_worker() -> None:
    def exit_with_parent() -> None:  # or the workers of a killed command would wait for jobs for ever
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threadpool_limits(1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
