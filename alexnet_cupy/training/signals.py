"""Turns the signals of a user or a job scheduler into a request to stop after this step."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, Signals

FROM_THE_START = (SIGTERM, SIGUSR1, SIGHUP)
FROM_THE_FIRST_STEP = (SIGINT,)
"""Until then Ctrl-C ends the command at once, so that a mistyped one leaves no run behind."""


@dataclass
class Interruption:
    signal: Signals | None = None

    @contextmanager
    def by(self, signals: Iterable[Signals]) -> Iterator["Interruption"]:
        def note(number: int, frame: object) -> None:
            self.signal = self.signal or Signals(number)

        is_under_nohup = signal.getsignal(SIGHUP) == signal.SIG_IGN
        before = {own: signal.signal(own, note) for own in signals if not (own == SIGHUP and is_under_nohup)}
        try:
            yield self
        finally:
            for own, handler in before.items():
                signal.signal(own, handler)
