"""What all of the project's HDF5 files share: a kind, a format version, checksums and defensive reading."""

import io
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError, one_line
from alexnet_cupy.files.atomic import HeldFolder, once_closed, replacing

FORMAT_VERSION = 1
CHECKSUM = "attributes_crc32"


class DamagedFileError(AlexNetError):
    """The file is of the right kind, as far as can be told, but cannot be read whole."""


class _DeferredErrorFile(io.FileIO):
    """Holds a write error back until HDF5 has closed the file: h5py would swallow it, or crash on it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0

    def __exit__(self, *exception: Any) -> None:
        self.close()
        if self.error:
            raise self.error


def open_file(stream: BinaryIO, mode: str = "r", **options: object) -> h5py.File:
    try:
        return h5py.File(stream, mode, **options)
    except BaseException as error:
        # h5py's frames hold its driver for the stream. If that outlives the interpreter, HDF5 crashes as it frees it.
        traceback.clear_frames(error.__traceback__)
        raise


@contextmanager
def create(path: Path, kind: str, lock: HeldFolder | None = None) -> Iterator[h5py.File]:
    """Yields a new file, which appears at `path` only once it is complete."""
    # HDF5 1.10's layout checksums its own metadata. Going through a Python file turns a full disk into an
    # ordinary OSError, and takes no lock, which NFS may refuse.
    with (
        replacing(path, lock, is_patient=bool(lock)) as temporary,
        _DeferredErrorFile(temporary.fileno(), "r+", closefd=False) as stream,
        open_file(stream, "w", libver=("v110", "v110")) as file,
    ):
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["kind"] = encode_text(kind)
        yield file
        # One attribute over 64 kB moves them all to a heap, where HDF5 has no checksum for any over 4 kB.
        if h5py.h5o.get_info(file["/"].id).meta_size.attr.heap_size:
            file.attrs[CHECKSUM] = _checksum_of_attributes(file)


def open_stream(path: Path, kind: str) -> BinaryIO:
    """Opens the file for `read`. Given a path, HDF5 would refuse a file that is locked or open for writing."""
    try:
        if not path.is_file():
            raise AlexNetError(f"There is no {kind} file at {path}. Check the path.")
        return once_closed(path, lambda: path.open("rb"))
    except OSError as error:
        raise AlexNetError(f"Cannot read {path}: {(error.strerror or '').lower()}.") from error


@contextmanager
def read(path: Path, kind: str, opened: BinaryIO | None = None) -> Iterator[h5py.File]:
    """Yields the open file. Any error while the block reads it is reported as damage."""
    try:
        with nullcontext(opened) if opened else open_stream(path, kind) as stream, open_file(stream) as file:
            _check_header(file, path, kind)
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise DamagedFileError(
            f"{path} is damaged or is not a {kind} file ({one_line(error)}). Copy it or make it again."
        ) from error


def _checksum_of_attributes(file: h5py.File) -> int:
    names = sorted(set(file.attrs) - {CHECKSUM})
    return zlib.crc32(b"".join(f"{name}={read_text(file, name)}\n".encode() for name in names))


def _check_header(file: h5py.File, path: Path, kind: str) -> None:
    if CHECKSUM in file.attrs and file.attrs[CHECKSUM] != _checksum_of_attributes(file):
        raise ValueError(f"its attributes do not match {CHECKSUM}")
    if "format_version" not in file.attrs or read_text(file, "kind") != kind:
        raise AlexNetError(f"{path} is not a {kind} file of alexnet-cupy. Check the path.")
    version = int(file.attrs["format_version"])
    if version > FORMAT_VERSION:
        raise AlexNetError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade alexnet-cupy."
        )


def dataset(file: h5py.File, name: str, shape: Sequence[int | None], kinds: str) -> h5py.Dataset:
    """Returns the dataset `name`, unread, if it has this shape (None: any length) and NumPy dtype kind.

    It must lie in this very file, uncompressed, so that reading it can neither open another file nor take
    more memory than the file's size.
    """
    node = file
    for part in name.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if not isinstance(link, h5py.HardLink):
            raise ValueError(f"{name} is {'missing' if link is None else 'a link to elsewhere'}")
        node = node[part]
    if not isinstance(node, h5py.Dataset) or node.dtype.kind not in kinds:
        raise ValueError(f"{name} holds the wrong type of data")
    if node.external or node.is_virtual:
        raise ValueError(f"{name} is stored outside the file")
    if node.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, node.shape, strict=True)):
        raise ValueError(f"{name} has shape {node.shape}, not {tuple(shape)}")
    if node.nbytes > file.id.get_filesize():
        raise ValueError(f"{name} claims to be larger than the file")
    return node


def write_array(file: h5py.File, name: str, array: NDArray[Any]) -> None:
    """Stores `array` with a checksum, which HDF5 verifies on every read."""
    file.create_dataset(name, data=array, fletcher32=array.size > 0)


def encode_text(text: str | Sequence[str]) -> NDArray[np.bytes_]:
    """Returns fixed-length UTF-8, because HDF5 keeps variable-length strings where no checksum covers them."""
    encoded = np.char.encode(np.asarray(text, np.str_), "utf-8", "backslashreplace").astype(np.bytes_)
    return encoded.astype(h5py.string_dtype("utf-8", max(encoded.itemsize, 1)))


def read_text(file: h5py.File, attribute: str) -> str:
    value = file.attrs.get(attribute, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def read_texts(file: h5py.File, name: str, count: int | None = None) -> list[str]:
    return [text.decode() for text in dataset(file, name, (count,), "S")[()]]
