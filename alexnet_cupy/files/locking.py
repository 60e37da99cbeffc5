"""One writer to a folder at a time. The system drops the lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from alexnet_cupy.errors import AlexNetError


@contextmanager
def locked_folder(path: Path, flag: str, *, if_taken: str, if_unusable: str) -> Iterator[None]:
    """Make the folder and hold it. The two texts start the error messages, which end by naming `flag`."""
    lock = FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise AlexNetError(f"{if_taken}, or choose another {flag}.") from None
    except OSError as error:
        raise AlexNetError(f"{if_unusable}: {error.strerror}. Choose another {flag}.") from error
    try:
        yield
    finally:
        lock.release()
