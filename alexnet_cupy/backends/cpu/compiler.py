"""Numba compiles the loops to machine code on first use, and keeps the code on disk for later runs.

A loop becomes vector instructions if it is the innermost one, counts from 0, and is the last index of contiguous
arrays. Python's negative indices get in the way of that, so a sum used as an index is wrapped in `unsigned`. Scalars
must have the arrays' type, or the arithmetic widens to fp64.

Fast math stays off. It would lose NaNs, and even fused multiply-adds let a loop's vector and scalar forms round
differently, while arrays' addresses can decide which of them runs.

Numba notices a change to a loop's own file only, so a loop calls no compiled function from another file.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from alexnet_cupy.console import log_shown

log = logging.getLogger(__name__)

Loop = TypeVar("Loop", bound=Callable[..., Any])
unsigned = np.uintp


def compiled(loop: Loop) -> Loop:
    """The cache is beside the source or, if that is read-only, in the user's cache folder."""
    dispatcher = numba.njit(loop, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # if neither can be written, every run compiles
        dispatcher._cache = _Cache(loop)
    return cast(Loop, dispatcher)


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, but quicker to open, and never the reason why a command fails."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Finished code needs only the allocator. Numba would also import its compiler and SciPy, for 0.3 s.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # a file that a crash cut short, or that names a class which is gone
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, machine_code: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(signature, machine_code)


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, compilation: event.Event) -> None:
        if compilation.data["dispatcher"].py_func.__module__.startswith(__package__):
            _announce()

    def on_end(self, compilation: event.Event) -> None:
        pass


@cache
def _announce() -> None:
    with log_shown():
        log.info("Compiling the CPU's loops, which can take half a minute. They are kept for the next time.")


event.register("numba:compile", _Announcer())
