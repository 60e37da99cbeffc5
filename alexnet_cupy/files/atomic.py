"""Writing a file so that a crash or a full disk never leaves half of it under its name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alexnet_cupy.errors import AlexNetError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`; once the block has written it, sync it and rename it into place."""
    draft = target.with_name(f".{target.name}.partial")
    try:
        yield draft
        _sync(draft)
        draft.replace(target)
        if os.name == "posix":  # only there can a folder, and so the rename, be synced
            _sync(target.parent, os.O_RDONLY)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise AlexNetError(f"Cannot write {target}: {reason}. Make room or choose another place.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _sync(path: Path, mode: int = os.O_RDWR) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
