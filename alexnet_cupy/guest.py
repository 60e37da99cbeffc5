"""The library is a guest in the user's program, which has its own threads, forks and warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import Condition, get_ident
from typing import Any

from alexnet_cupy import system

_is_hiding = ContextVar("is_hiding", default=False)


class _WhileHiding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_hiding.get()


class _Hidden(Warning, metaclass=_WhileHiding):
    """To a thread that is in `warnings_hidden`, every warning is of this category. To other threads, none is."""


@contextmanager
def warnings_hidden() -> Iterator[None]:
    """Hides this thread's warnings. `catch_warnings` hides those of all threads, and for good if two overlap."""
    filters: Any = warnings.filters
    filters.insert(0, rule := ("ignore", None, _Hidden, None, 0))
    before = _is_hiding.set(True)
    try:
        yield
    finally:
        _is_hiding.reset(before)
        with suppress(ValueError):  # the program has reset its filters
            filters.remove(rule)


class _ForkGate:
    """A child has only the thread that forked. A lock that another thread held would never be released there."""

    def __init__(self) -> None:
        self._reset()
        self._is_registered = False

    def _reset(self) -> None:
        self._changed, self._inside, self._forks = Condition(), list[int](), 0

    def _close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: set(self._inside) <= {get_ident()})

    def _open(self) -> None:
        with self._changed:
            self._forks = max(self._forks - 1, 0)  # a fork may have begun before the hooks were registered
            self._changed.notify_all()

    @contextmanager
    def inside(self) -> Iterator[None]:
        """A fork waits until the block ends. So the block must not wait for the program's own code."""
        if not self._is_registered:  # late, so that it runs before the hooks that take filelock's and h5py's locks
            system.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)
            self._is_registered = True
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or get_ident() in self._inside)
            (inside := self._inside).append(get_ident())
        try:
            yield
        finally:
            with self._changed:
                inside.remove(get_ident())
                self._changed.notify_all()


delaying_forks = _ForkGate().inside
