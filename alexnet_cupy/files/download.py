"""Fetching a file into the user's cache, from the first address that has it, and checking its hash."""

import hashlib
import logging
import re
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError

log = logging.getLogger(__name__)

ATTEMPTS, FIRST_PAUSE_SECONDS, TIMEOUT_SECONDS = 4, 0.5, 20
CHUNK_BYTES = 1 << 16
_STAND_INS = {rb"version https://git-lfs": "a Git LFS pointer", rb"(\xef\xbb\xbf)?\s*[<{]": "a web page"}


def cache_folder(name: str) -> Path:
    return user_cache_path("alexnet-cupy") / name


class Remote(NamedTuple):
    urls: tuple[str, ...]
    checksum: str
    """As `algorithm:digest`."""

    @property
    def file_name(self) -> str:
        return self.urls[0].rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        algorithm, _, digest = self.checksum.partition(":")
        with path.open("rb") as file:
            return (
                hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest() == digest
            )


class _AddressError(Exception):
    """Why an address did not give the file."""

    def __init__(self, cause: str, may_pass: bool = False) -> None:
        super().__init__(cause)
        self.may_pass = may_pass


def fetch(remote: Remote, folder: Path) -> Path:
    """The file in `folder`. What has arrived of it is kept, so that another address or a later run can continue."""
    path = folder / remote.file_name
    draft, causes = folder / f".{path.name}.download", []
    try:
        if path.is_file() and remote.matches(path):
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{draft}.lock"):
            if path.is_file() and remote.matches(path):  # another process was first
                return path
            for url in remote.urls:
                log.info("Fetching %s into %s.", url, folder)
                try:
                    _download(remote, url, draft)
                    return draft.replace(path)
                except _AddressError as error:
                    causes.append(f"{url} ({error})")
        wrong_copy = f"{path} is {_describe(path)}. " if path.is_file() else ""
    except OSError as error:
        raise AlexNetError(f"Cannot keep {path}: {error.strerror}. Make room, or set XDG_CACHE_HOME.") from error
    kept = f" to continue after {_size(draft):,} bytes" if _size(draft) else ""
    raise AlexNetError(
        f"{wrong_copy}Cannot download {' or '.join(causes)}. "
        f"Try again{kept}, or fetch it another way and save it as {path}."
    )


def _download(remote: Remote, url: str, draft: Path) -> None:
    had_start = _size(draft) > 0
    _transfer(url, draft)
    if not remote.matches(draft):
        wrong = _describe(draft)
        draft.unlink()
        if not had_start:
            raise _AddressError(f"it sent {wrong}")
        _download(remote, url, draft)  # the fault may have lain in what was there before


def _transfer(url: str, draft: Path) -> None:
    """Gives up only after a whole round of attempts that has brought nothing new."""
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, _AddressError) and error.may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        reraise=True,
    )
    while True:
        before = _size(draft)
        try:
            return retrying(_request_rest, url, draft)
        except _AddressError:
            if _size(draft) <= before:
                raise


def _request_rest(url: str, draft: Path) -> None:
    import requests  # slow to import

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={_size(draft)}-"} if _size(draft) else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            status = response.status_code
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and _size(draft):  # there is no rest
                return
            if not response.ok:
                is_busy = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
                raise _AddressError(f"HTTP {status} {response.reason}", may_pass=is_busy)
            chunks, continues = response.iter_content(CHUNK_BYTES), status == HTTPStatus.PARTIAL_CONTENT
            first = next(chunks, b"")
            if not continues and (stand_in := _stand_in(first)):  # before it can replace what has arrived
                raise _AddressError(f"HTTP {status}, but it sent {stand_in} and not the file")
            with draft.open("ab" if continues else "wb") as file, progress("Downloading") as show_progress:
                length = response.headers.get("Content-Length", "")
                total = (file.tell() + int(length)) // 10**6 if length.isdecimal() else 0
                for chunk in chain([first], chunks):
                    file.write(chunk)
                    show_progress(file.tell() // 10**6, total or None, "MB")
    except requests.exceptions.ChunkedEncodingError as error:
        raise _AddressError("the transfer was cut", may_pass=True) from error
    except requests.RequestException as error:
        cause: BaseException = error
        while cause.__context__:  # the outer ones only name the libraries' own objects
            cause = cause.__context__
        raise _AddressError(getattr(cause, "strerror", None) or str(cause), may_pass=True) from error


def _stand_in(start: bytes) -> str | None:
    """What hosts and sign-in pages send with status 200 in place of a file."""
    return next((name for pattern, name in _STAND_INS.items() if re.match(pattern, start)), None)


def _describe(wrong: Path) -> str:
    with wrong.open("rb") as file:
        return _stand_in(file.read(CHUNK_BYTES)) or f"a file of {_size(wrong):,} bytes that fails its checksum"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
