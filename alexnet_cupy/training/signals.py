"""Turns the signals of a user or a job scheduler into a request to stop after this step."""

import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, Signals
from threading import current_thread, main_thread

FROM_THE_START = (SIGTERM, SIGUSR1, SIGHUP)
FROM_THE_FIRST_STEP = (SIGINT,)
"""Until then Ctrl-C ends the command at once, so that a mistyped one leaves no run behind."""


@dataclass
class Interruption:
    signal: Signals | None = None
    respected: Collection[Signals] = (SIGHUP,)
    """These stay ignored, if they are: as under nohup."""

    @contextmanager
    def by(self, signals: Iterable[Signals]) -> Iterator["Interruption"]:
        """Only the main thread can hear them. A handler that was not set from Python could not be put back."""

        def note(number: int, frame: object) -> None:
            self.signal = self.signal or Signals(number)

        def may_take(own: Signals) -> bool:
            handler = signal.getsignal(own)
            is_off_limits = handler is None or (handler == signal.SIG_IGN and own in self.respected)
            return current_thread() is main_thread() and not is_off_limits

        before = {own: signal.signal(own, note) for own in signals if may_take(own)}
        try:
            yield self
        finally:
            for own, handler in before.items():
                signal.signal(own, handler)
