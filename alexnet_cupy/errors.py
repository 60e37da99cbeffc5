"""The error for everything that a user can put right, including a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


class AlexNetError(Exception):
    """Bad input or an unusable machine. The message is one line: the cause, then the remedy."""


class LayoutError(AlexNetError):
    """A refusal of photos that `prepare --layout` may settle."""


class UnreadableImageError(AlexNetError):
    def __init__(self, reason: str, name: str = "the image", remedy: str = "Replace it or leave it out.") -> None:
        super().__init__(reason, name, remedy)
        self.reason, self.name, self.remedy = reason, name, remedy

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}. {self.remedy}"


def one_line(error: Exception) -> str:
    """Shortens a library's error message to fit inside one of ours."""
    return " ".join(str(error).split())[:200]


def install_advice(extra: str) -> str:
    return f'In the project folder run: pip install -e ".[{extra}]"'


@contextmanager
def requiring_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import in the block into advice on installing the optional dependency."""
    try:
        yield
    except ImportError as error:
        missing = (error.name or "a package").partition(".")[0]
        raise AlexNetError(f"{purpose} needs {missing}, which cannot be imported. {install_advice(extra)}") from error
