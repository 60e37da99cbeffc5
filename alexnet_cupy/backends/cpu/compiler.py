"""Numba compiles the loops to machine code on first use, and keeps the code on disk for later runs.

A loop becomes vector instructions if it is the innermost one, counts from 0, and is the last index of contiguous
arrays. Python's negative indices get in the way of that, so a sum used as an index is wrapped in `unsigned`. Scalars
must have the arrays' type, or the arithmetic widens to fp64.

Numba notices a change to a loop's own file only, so a loop calls no compiled function from another file.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event

from alexnet_cupy.console import log_shown

log = logging.getLogger(__name__)

Loop = TypeVar("Loop", bound=Callable[..., Any])
unsigned = np.uintp

# Of the fast-math liberties, only fused multiply-adds: the others would reorder sums or assume that there is no NaN.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}


def compiled(loop: Loop) -> Loop:
    """The cache is beside the source or, if that is read-only, in the user's cache folder."""
    try:
        machine_code: Loop = numba.njit(loop, cache=True, **_OPTIONS)
    except RuntimeError:  # neither can be written
        machine_code = numba.njit(loop, **_OPTIONS)
    return machine_code


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, compilation: event.Event) -> None:
        if compilation.data["dispatcher"].py_func.__module__.startswith(__package__):
            _announce()

    def on_end(self, compilation: event.Event) -> None:
        pass


@cache
def _announce() -> None:
    with log_shown():
        log.info("Compiling the CPU's loops, which takes some seconds. They are kept for the next time.")


event.register("numba:compile", _Announcer())
