"""Questions about users' paths that `Path.resolve` answers with a traceback, if a link leads to itself."""

import errno
import os
from pathlib import Path

from alexnet_cupy.errors import AlexNetError


def require_no_loop(path: Path, flag: str) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise AlexNetError(f"{path} goes through a link that leads to itself. Choose another {flag}.") from error


def is_same_place(first: str | Path, second: str | Path) -> bool:
    """Whether or not anything is there yet."""
    try:
        return Path(first).samefile(second)
    except OSError:
        return not (os.path.lexists(first) or os.path.lexists(second)) and (
            os.path.realpath(first) == os.path.realpath(second)
        )
