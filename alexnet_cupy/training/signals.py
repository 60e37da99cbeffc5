"""Turns the signals of a user or a job scheduler into a request to stop after this step."""

import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from signal import SIGINT, Signals
from threading import current_thread, main_thread

from alexnet_cupy import system

FROM_THE_START = system.STOP_SIGNALS
FROM_THE_FIRST_STEP = (SIGINT,)
"""Until then Ctrl-C ends the command at once, so that a mistyped one leaves no run behind."""


@dataclass
class Interruption:
    signal: Signals | None = None
    respected: Collection[Signals] = system.HANG_UP
    """If one of these is being ignored, as SIGHUP is under nohup, it stays ignored."""

    @contextmanager
    def by(self, signals: Iterable[Signals]) -> Iterator["Interruption"]:
        """Catches these signals in the block, on the main thread only. A handler that Python did not set stays."""

        def note(number: int, frame: object) -> None:
            self.signal = self.signal or Signals(number)

        def may_take(kind: Signals) -> bool:
            handler = signal.getsignal(kind)
            is_off_limits = handler is None or (handler == signal.SIG_IGN and kind in self.respected)
            return current_thread() is main_thread() and not is_off_limits

        before = {kind: signal.signal(kind, note) for kind in signals if may_take(kind)}
        try:
            yield self
        finally:
            for kind, handler in before.items():
                signal.signal(kind, handler)
