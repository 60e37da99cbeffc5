"""Downloads a file into the user's cache, from the first URL that has it, and verifies its checksum."""

import hashlib
import re
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from alexnet_cupy import system
from alexnet_cupy.console import log, progress
from alexnet_cupy.errors import AlexNetError

ATTEMPTS, FIRST_PAUSE_SECONDS, TIMEOUT_SECONDS = 4, 0.5, 20
CHUNK_BYTES = 1 << 16
_PLACEHOLDERS = {rb"version https://git-lfs": "a Git LFS pointer", rb"(\xef\xbb\xbf)?\s*[<{]": "a web page"}


def cache_folder(name: str) -> Path:
    return user_cache_path("alexnet-cupy") / name


class Remote(NamedTuple):
    urls: tuple[str, ...]
    checksum: str  # as `algorithm:digest`

    @property
    def file_name(self) -> str:
        return self.urls[0].rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        algorithm, _, digest = self.checksum.partition(":")
        hasher = hashlib.new(algorithm, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() == digest


class _DownloadError(Exception):
    """Why a URL did not give the file."""


class _TransientError(_DownloadError):
    """A failure that is worth retrying."""


def fetch(remote: Remote, folder: Path) -> Path:
    """Returns the file's path in `folder`. A partial download is kept, so another URL or a later run can resume it."""
    path = folder / remote.file_name
    temporary, causes = folder / f".{path.name}.download", []
    try:
        if path.is_file() and remote.matches(path):
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{temporary}.lock"):
            if path.is_file() and remote.matches(path):  # another process was first
                return path
            for url in remote.urls:
                log.info("Fetching %s into %s.", url, folder)
                try:
                    _download(remote, url, temporary)
                    return temporary.replace(path)
                except _DownloadError as error:
                    causes.append(f"{url} ({error})")
        wrong_file = f"{path} is {_describe(path)}. " if path.is_file() else ""
    except OSError as error:
        raise AlexNetError(
            f"Cannot keep {path}: {error.strerror}. Make room, or set {system.CACHE_VARIABLE}."
        ) from error
    kept = f" to continue after {_size(temporary):,} bytes" if _size(temporary) else ""
    raise AlexNetError(
        f"{wrong_file}Cannot download {' or '.join(causes)}. "
        f"Try again{kept}, or fetch it another way and save it as {path}."
    )


def _download(remote: Remote, url: str, temporary: Path) -> None:
    is_resumed = _size(temporary) > 0
    _transfer(url, temporary)
    if not remote.matches(temporary):
        wrong = _describe(temporary)
        temporary.unlink()
        if not is_resumed:
            raise _DownloadError(f"it sent {wrong}")
        _download(remote, url, temporary)  # the part from an earlier run may have been wrong


def _transfer(url: str, temporary: Path) -> None:
    """Retries with exponential backoff, until a whole round of attempts has brought no new bytes."""
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_TransientError),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        reraise=True,
    )
    while True:
        before = _size(temporary)
        try:
            return retrying(_request_rest, url, temporary)
        except _DownloadError:
            if _size(temporary) <= before:
                raise


def _request_rest(url: str, temporary: Path) -> None:
    import requests  # slow to import

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={_size(temporary)}-"} if _size(temporary) else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            status = response.status_code
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and _size(temporary):  # the file is complete
                return
            if not response.ok:
                is_busy = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
                raise (_TransientError if is_busy else _DownloadError)(f"HTTP {status} {response.reason}")
            chunks, continues = response.iter_content(CHUNK_BYTES), status == HTTPStatus.PARTIAL_CONTENT
            first = next(chunks, b"")
            if not continues and (placeholder := _placeholder(first)):  # before it can replace what has arrived
                raise _DownloadError(f"HTTP {status}, but it sent {placeholder} and not the file")
            with temporary.open("ab" if continues else "wb") as file, progress("Downloading") as show_progress:
                length = response.headers.get("Content-Length", "")
                total = (file.tell() + int(length)) // 10**6 if length.isdecimal() else 0
                for chunk in chain([first], chunks):
                    file.write(chunk)
                    show_progress(file.tell() // 10**6, total or None, "MB")
    except requests.exceptions.ChunkedEncodingError as error:
        raise _TransientError("the transfer was cut") from error
    except requests.RequestException as error:
        cause: BaseException = error
        while cause.__context__:  # the outer errors only name the libraries' objects
            cause = cause.__context__
        raise _TransientError(getattr(cause, "strerror", None) or str(cause)) from error


def _placeholder(start: bytes) -> str | None:
    """Recognises what hosts and sign-in pages send with status 200 in place of a file."""
    return next((name for pattern, name in _PLACEHOLDERS.items() if re.match(pattern, start)), None)


def _describe(wrong: Path) -> str:
    with wrong.open("rb") as file:
        return _placeholder(file.read(CHUNK_BYTES)) or f"a file of {_size(wrong):,} bytes that fails its checksum"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
