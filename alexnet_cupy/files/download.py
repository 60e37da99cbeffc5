"""Fetching a file once, and checking that it is the right one."""

import logging
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.progress import ShowProgress

log = logging.getLogger(__name__)


class Remote(NamedTuple):
    url: str
    checksum: str

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(remote: Remote, folder: Path, remedy: str, show_progress: ShowProgress | None = None) -> Path:
    """The file in `folder`. `remedy` says what to do with one that was fetched another way."""
    import pooch  # slow to import

    if not (path := folder / remote.file_name).exists():
        log.info("Fetching %s into %s.", remote.url, folder)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(show_progress and _Bar(show_progress), chunk_size=1 << 18)
    try:
        pooch.retrieve(*remote, remote.file_name, folder, downloader=downloader)
    except OSError as error:  # which the errors of `requests` are too
        wrong_copy = f"{path} fails its checksum. " if path.is_file() else ""
        raise AlexNetError(
            f"{wrong_copy}Cannot download {remote.url} ({error.strerror or type(error).__name__}). "
            f"Try again, or fetch it another way and {remedy}."
        ) from error
    except ValueError as error:
        raise AlexNetError(f"The download of {remote.url} fails its checksum. Try again.") from error
    return path


class _Bar:
    """As much of tqdm as pooch uses."""

    def __init__(self, show: ShowProgress) -> None:
        self._show, self._done, self.total = show, 0, 0

    def update(self, size: int) -> None:
        self._done += size
        self._show(min(self._done, self.total or self._done) // 10**6, self.total // 10**6 or None, "MB")

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass
