"""Keeps work that can wait, such as saving after a very short epoch, to a share of the time."""

import time
from math import inf

SHARE = 0.03
"""For the checkpoints, and as much again for the curves: with the last of each, under a tenth."""
LONGEST_WAIT = 300.0


class Pace:
    def __init__(self, expected_seconds: float = 0) -> None:
        self._began, self._next = 0.0, time.monotonic() + expected_seconds / SHARE

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def begin(self) -> None:
        self._began, self._next = time.monotonic(), inf

    def end(self) -> None:
        """Perhaps on another thread. Work that was not begun here does not count."""
        if self._next == inf:
            self._next = self._began + min((time.monotonic() - self._began) / SHARE, LONGEST_WAIT)
