"""The error for everything that a user can put right."""


class AlexNetError(Exception):
    """Bad input or an unusable machine. The message is one line: the cause, then the remedy."""
