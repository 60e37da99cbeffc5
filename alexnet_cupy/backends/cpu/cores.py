"""Spreads NumPy's work over the cores, in pieces that fit their caches."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CACHED_VALUES = 100_000
"""A piece this size stays in a core's L2 cache, with its temporaries, from one NumPy call to the next."""


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "alexnet-cpu")


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """Limits BLAS to one thread, because its idle threads spin and would take the cores from our thread pool."""
    limit: AbstractContextManager[object] = _libraries().limit(limits=1, user_api="blas")
    return limit


def in_pieces(work: Callable[[slice], None], count: int, piece: int) -> None:
    """Calls `work`, in parallel, on slices of `piece` items that together cover `count` items."""
    starts = iter(range(0, count, piece))

    def take_pieces() -> None:
        with np.errstate(all="ignore"):  # the trainer reports a run that diverges, once
            for start in starts:
                work(slice(start, min(start + piece, count)))

    helpers = [_pool().submit(take_pieces) for _ in range(min(CORES - 1, (count - 1) // piece))]
    take_pieces()
    for helper in helpers:
        helper.result()


def in_cached_pieces(work: Callable[[slice], None], count: int, values_each: int) -> None:
    in_pieces(work, count, max(1, CACHED_VALUES // values_each))
