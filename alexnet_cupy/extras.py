"""The optional dependencies: a missing one is named with the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from alexnet_cupy.errors import AlexNetError


def install_advice(extra: str) -> str:
    return f'In the project folder run: pip install -e ".[{extra}]"'


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports."""
    try:
        yield
    except ImportError as error:
        missing = (error.name or "a package").partition(".")[0]
        raise AlexNetError(f"{purpose} needs {missing}, which cannot be imported. {install_advice(extra)}") from error
