"""How long work tells its caller where it has got to."""

from collections.abc import Callable
from contextlib import AbstractContextManager

ShowProgress = Callable[[int, int | None, str], None]
"""Takes the work done, the total if it is known, and a short status."""
Progress = Callable[[], AbstractContextManager[ShowProgress]]
"""Opens a display for one piece of work."""
