"""Reads a source's files wherever they are stored: on disk, or inside a tar or zip archive."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import IO, Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

from alexnet_cupy.errors import AlexNetError, UnreadableImageError, one_line
from alexnet_cupy.files.images import MAX_FILE_BYTES, TOO_LONG
from alexnet_cupy.text import decoded

SUFFIX = re.compile(r"\.(tar|tgz|tar\.gz|tar\.bz2|tar\.xz|zip)$", re.IGNORECASE)
PACKED = rf".*({SUFFIX.pattern}|\.7z|\.rar)"  # if it is listed as a file, it cannot be opened in place
_MAX_TAR_PADDING = 1 << 20
_ARCHIVE_ERRORS = (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
Opened = TypeVar("Opened")
_Member = tuple[str, int, int]  # its path, size and position


class Extent(NamedTuple):
    """A range of bytes in a file on disk, which a worker process can read for itself."""

    path: str
    position: int
    size: int

    def read(self) -> bytes:
        with open(self.path, "rb") as stream:  # noqa: PTH123 (a Path costs more than the read)
            stream.seek(self.position)
            return stream.read(self.size)


Content = Extent | bytes | OSError
"""A file's bytes, where to find them, or why they cannot be had."""


class Store:
    """A folder on disk. Subclasses fetch their files from archives and shards."""

    sequential = False
    """True if seeking backwards is slow, so that files should be read in the order of their positions."""

    def __init__(self, path: str) -> None:
        self.path = path

    def fetch(self, file: "File") -> Content:
        return Extent(f"{self.path}/{file.name}", 0, file.size)


class File(NamedTuple):
    store: Store
    folder: str
    """The folder as messages show it, such as `/data/train.tar/n01440764.tar`. It has / on every system."""
    name: str
    size: int
    modified: int
    position: int = 0

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def extension(self) -> str:
        return self.name[len(self.stem) + 1 :].lower()

    def fetch(self) -> Content:
        if self.size > MAX_FILE_BYTES:
            return OSError(TOO_LONG)
        return self.store.fetch(self)

    def start(self, length: int = 16) -> bytes:
        """Returns the first bytes, which tell the file's format."""
        return self._replace(size=min(self.size, length)).read()

    def text(self) -> str:
        return decoded(self.read(), self)

    def read(self) -> bytes:
        return read_content(self.fetch(), str(self))


def read_content(content: Content, name: str = "") -> bytes:
    try:
        if isinstance(content, OSError):
            raise content
        return content.read() if isinstance(content, Extent) else content
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error), name, "Check the file.") from error


def can_open(file: File) -> bool:
    """True of archives on disk, and of a plain tar inside a plain tar, which is how ImageNet comes."""
    if type(file.store) is Tar:
        return file.extension == "tar"
    return type(file.store) is Store and SUFFIX.search(file.name) is not None


def open_store(archive: File) -> "Tar | Zip":
    if isinstance(archive.store, Tar):
        return Tar(archive.store.path, archive)
    if archive.extension == "zip":
        return Zip(str(archive))
    with reporting_damage(archive), tarfile.open(str(archive)) as tar:
        return (Tar if isinstance(tar.fileobj, io.BufferedReader) else CompressedTar)(str(archive), archive)


@contextmanager
def reporting_damage(
    file: object, problem: str = "truncated or damaged", errors: tuple[type[Exception], ...] = _ARCHIVE_ERRORS
) -> Iterator[None]:
    """Turns a parser's `errors` into a refusal that names the file."""
    try:
        yield
    except AlexNetError:
        raise
    except errors as error:
        raise AlexNetError(f"{file} is {problem} ({one_line(error)}). Download or copy it again.") from error


class Tar(Store):
    def __init__(self, path: str, archive: File) -> None:
        super().__init__(path)
        self.archive = archive

    def fetch(self, file: File) -> Content:
        return Extent(self.path, file.position, file.size)

    def members(self) -> Iterator[_Member]:
        with reporting_damage(self.archive), Path(self.path).open("rb") as stream:
            stream.seek(self.archive.position)
            yield from _tar_members(stream)
            # Downloaders reserve the whole file first, and zeros look like the end of a tar.
            if not 0 <= self.archive.position + self.archive.size - stream.tell() <= _MAX_TAR_PADDING:
                raise EOFError("its members do not fill it")


class CompressedTar(Tar):
    sequential = True
    _seeking = Lock()  # one thread may read ahead while another looks up an image

    def fetch(self, file: File) -> Content:
        with self._seeking, reporting_damage(self.path):
            (stream := _open_stream(self)).seek(file.position)
            return stream.read(file.size)

    def members(self) -> Iterator[_Member]:
        with reporting_damage(self.path):
            (stream := _open_stream(self)).seek(0)
            yield from _tar_members(stream)
            stream.read(_MAX_TAR_PADDING)  # the checksum is at the very end


_latest = WeakKeyDictionary[Store, Any]()


def kept_open(store: Store, open_it: Callable[[], Opened]) -> Opened:
    """A source may have a thousand archives, so only the latest stays open, and only while its store is in use."""
    if (opened := _latest.get(store)) is None:
        _latest.clear()
        opened = _latest[store] = open_it()
    return opened


def _open_stream(tar: CompressedTar) -> IO[bytes]:
    return kept_open(tar, lambda: cast(IO[bytes], tarfile.open(tar.path).fileobj))


def _tar_members(stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep them all
            if not info.isdir():
                yield info.name, info.size, info.offset_data
        # tarfile stops silently at a header that is missing or garbled.
        if stream.tell() - tar.offset != tarfile.BLOCKSIZE or any(stream.read(tarfile.BLOCKSIZE)):
            raise EOFError("it has no proper end")


class Zip(Store):
    def fetch(self, file: File) -> Content:
        archive = _open_zip(self)
        info = archive.infolist()[file.position]
        with _reporting_zip(self.path, is_locked=bool(info.flag_bits & 1)), archive.open(info) as member:
            return member.read(file.size)

    def members(self) -> Iterator[_Member]:
        for position, info in enumerate(_open_zip(self).infolist()):
            # Unused fields, which would take 300 MB of memory for ImageNet's zip.
            info.date_time, info.external_attr, info.extra = (1980, 1, 1, 0, 0, 0), 0, b""
            if not info.is_dir():
                yield info.filename.replace("\\", "/"), info.file_size, position


def _open_zip(store: Zip) -> zipfile.ZipFile:
    def open_it() -> zipfile.ZipFile:
        if Path(store.path).with_suffix(".z01").exists():
            raise AlexNetError(f"{store.path} comes in several parts. Unpack it first, and give the folder.")
        with _reporting_zip(store.path):
            return zipfile.ZipFile(store.path, metadata_encoding="utf-8")

    return kept_open(store, open_it)


@contextmanager
def _reporting_zip(path: str, is_locked: bool = False) -> Iterator[None]:
    """A sound zip may be beyond `zipfile`, which then raises one of these."""
    with reporting_damage(path):
        try:
            yield
        except (RuntimeError, UnicodeDecodeError) as error:
            why = "needs a password" if is_locked else f"is packed in a way that Python cannot read ({error})"
            why = why if isinstance(error, RuntimeError) else "has names that are not UTF-8"
            raise AlexNetError(f"{path} {why}. Unpack it first, and give the folder.") from error
