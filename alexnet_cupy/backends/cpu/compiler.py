"""Numba compiles the loops to machine code on first use, and keeps the code on disk for later runs.

A loop becomes vector instructions if it is the innermost one, counts from 0, and is the last index of contiguous
arrays. Python's negative indices get in the way of that, so a sum used as an index is wrapped in `unsigned`. Scalars
must have the arrays' type, or the arithmetic widens to fp64.

Fast math stays off. It would lose NaNs, and even fused multiply-adds let a loop's vector and scalar forms round
differently, while arrays' addresses can decide which of them runs.

Numba names a cache file after the function, and reuses that name for other code. After a failed write, or two writes
at once, it can then run the wrong code for good. So here the function's name includes a hash of all that its machine
code depends on, and a file can only ever hold that code.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from threading import RLock
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock
from llvmlite.binding import get_host_cpu_name, llvm_version_info

from alexnet_cupy.console import log, log_shown

Loop = TypeVar("Loop", bound=Callable[..., Any])
unsigned = np.uintp

SOURCES = ("backends/cpu/*.py", "backends/*.py", "models/geometry.py")
"""The loops, and the files from which they take types and constants."""
SECONDS_TO_WAIT = 30
"""For another process that compiles the same loop. If it takes longer, it has been suspended."""


def _hash(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:12]


_PACKAGE = Path(__file__).parents[2]
_SOURCES_HASH = _hash([path.read_bytes() for pattern in SOURCES for path in sorted(_PACKAGE.glob(pattern))])
_jit = numba.njit(nogil=True, error_model="numpy")
_compiling = RLock()


def compiled(loop: Loop) -> Loop:
    dispatcher, owners = _jit(loop), {}  # machine code lasts as long as the dispatcher that compiled it

    def compile_for(types: Any) -> Any:
        with _compiling:
            if types not in dispatcher.overloads:
                owners[types] = _compiled_for(loop, types)
                dispatcher.add_overload(owners[types].overloads[types])
        return dispatcher.overloads[types].entry_point

    dispatcher.compile = compile_for
    return cast(Loop, dispatcher)


def _compiled_for(loop: Any, types: Any) -> Any:
    """Returns a dispatcher for these argument types alone."""
    versions = numba.__version__, llvm_version_info, np.__version__, get_host_cpu_name()
    key = f"{_SOURCES_HASH}_{_hash(loop.__module__, loop.__name__, types, versions)}"
    renamed = FunctionType(loop.__code__, loop.__globals__, argdefs=loop.__defaults__)
    renamed.__qualname__ = f"{loop.__name__}_{key}"
    _use_cache(dispatcher := _jit(renamed), types, key)
    if types not in dispatcher.overloads:
        _announce()
        (dispatcher := _jit(renamed)).compile(types)
    return dispatcher


def _use_cache(dispatcher: Any, types: Any, key: str) -> None:
    """Loads the code, or compiles and keeps it. The cache is beside the source or in the user's cache folder."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # neither can be written
        return
    folder = Path(dispatcher.stats.cache_path)
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(folder / f"{key}.nbl", timeout=SECONDS_TO_WAIT))
        for _ in range(2):
            if not any(folder.glob(f"*{key}*.nbc")):
                _announce()
                _remove(path for path in folder.glob("*.nb[cil]") if _SOURCES_HASH not in path.name)
            try:
                dispatcher.compile(types)
                return
            except numba.NumbaError:
                raise
            except Exception:  # the disk is full, or a crash has cut a file short
                _remove(folder.glob(f"*{key}*.nb[ci]"))


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


@cache
def _announce() -> None:
    with log_shown():
        log.info("Compiling the CPU's loops, which can take half a minute. They are kept for the next time.")
