"""The error for everything that a user can put right."""


class AlexNetError(Exception):
    """Bad input or an unusable machine. The message is one line: the cause, then the remedy."""


def one_line(error: Exception) -> str:
    """A library's own message, cut to fit inside one of ours."""
    return " ".join(str(error).split())[:200]
