"""Turns the signals of a user or a job scheduler into a request to stop after this step."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from signal import Signals

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


@dataclass
class Interruption:
    signal: Signals | None = None


@contextmanager
def stop_on_signals() -> Iterator[Interruption]:
    interruption = Interruption()

    def note(number: int, frame: object) -> None:
        interruption.signal = interruption.signal or Signals(number)

    before = {number: signal.signal(number, note) for number in _SIGNALS}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
