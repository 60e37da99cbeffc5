"""A source file, wherever it is kept: on disk, in an archive or in a row of a table."""

import os
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import MAX_FILE_BYTES, TOO_LONG


class Extent(NamedTuple):
    """Bytes on disk, which a worker process can read for itself."""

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
    """Whatever holds files. This one is a folder on disk."""

    sequential = False
    """Whether going backwards is slow, so that files should be taken in the order of their positions."""

    def __init__(self, path: str) -> None:
        self.path = path

    def fetch(self, file: "File") -> Content:
        return Extent(f"{self.path}{os.sep}{file.name}", 0, file.size)


class File(NamedTuple):
    store: Store
    folder: str
    """Where a person would look for it, such as `/data/train.tar/n01440764.tar`."""
    name: str
    size: int
    modified: int
    position: int = 0

    def __str__(self) -> str:
        return f"{self.folder}{os.sep}{self.name}"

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
        """Enough bytes to tell what kind of file this is."""
        return self._replace(size=min(self.size, length)).read()

    def text(self) -> str:
        return self.read().decode("utf-8-sig", errors="replace")

    def read(self) -> bytes:
        content = self.fetch()
        try:
            if isinstance(content, OSError):
                raise content
            return content.read() if isinstance(content, Extent) else content
        except OSError as error:
            raise AlexNetError(f"Cannot read {self}: {error.strerror or error}. Check the file.") from error
