"""How long work tells its caller where it has got to."""

from collections.abc import Callable

ShowProgress = Callable[[int, int | None, str], None]
"""Takes the work done, the total if it is known, and a short status."""
