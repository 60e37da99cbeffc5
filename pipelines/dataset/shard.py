"""One file of a prepared set: a run of JPEGs or small PNGs, and the table that finds, labels and checks them."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.files import hdf5

KIND = "prepared shard"


def file_name(split: str, number: int) -> str:
    return f"{split}-{number:05}.h5"


def name_pattern(split: str) -> str:
    return f"{split}-{'[0-9]' * 5}.h5"


class Table(NamedTuple):
    """Image i is `jpegs[offsets[i]:offsets[i + 1]]`."""

    offsets: NDArray[np.int64]
    crc32: NDArray[np.int64]
    labels: NDArray[np.int64]

    def rows(self) -> bytes:
        """Each image's length, checksum and label: what identifies it, whichever shard it falls in."""
        return np.stack([np.diff(self.offsets), self.crc32, self.labels], axis=1).astype("<i8").tobytes()

    def digest(self) -> str:
        return hashlib.sha256(self.rows()).hexdigest()


def write(
    file: h5py.File, jpegs: Sequence[bytes], labels: Sequence[int], names: Sequence[str], paths: Sequence[str]
) -> None:
    offsets = np.cumsum([0, *map(len, jpegs)], dtype=np.int64)
    hdf5.write_array(file, "offsets", offsets)
    hdf5.write_array(file, "crc32", np.array([zlib.crc32(jpeg) for jpeg in jpegs], np.uint32))
    hdf5.write_array(file, "labels", np.array(labels, np.int32))
    hdf5.write_array(file, "names", hdf5.encode_text(names))
    hdf5.write_array(file, "paths", hdf5.encode_text(paths))
    packed = file.create_dataset("jpegs", (offsets[-1],), np.uint8)
    for first in range(0, len(jpegs), 256):  # joining them all would double the memory
        run = np.frombuffer(b"".join(jpegs[first : first + 256]), np.uint8)
        packed[offsets[first] : offsets[first] + len(run)] = run


def read_table(file: h5py.File) -> Table:
    labels = _integers(file, "labels", None)
    return Table(_integers(file, "offsets", len(labels) + 1), _integers(file, "crc32", len(labels)), labels)


def read_column(file: h5py.File, name: str) -> NDArray[np.uint64]:
    """`digests` or `subjects`. 0 stands for one that is not known, as in a set that lacks them."""
    count = len(file["labels"])
    return np.asarray(hdf5.dataset(file, name, (count,), "u")[()] if name in file else np.zeros(count), np.uint64)


def jpegs_position(file: h5py.File, table: Table) -> int:
    """Where the JPEGs start in the file, so that they can be read without going through HDF5."""
    if table.offsets[0] != 0 or table.offsets.min() < 0 or (np.diff(table.offsets) <= 0).any():
        raise ValueError("its offsets do not rise from zero")
    jpegs = hdf5.dataset(file, "jpegs", (int(table.offsets[-1]),), "u")
    position: int | None = jpegs.id.get_offset()
    if jpegs.size and (position is None or jpegs.dtype != np.uint8):
        raise ValueError("jpegs is not one contiguous run of bytes")
    return position or 0


def _integers(file: h5py.File, name: str, count: int | None) -> NDArray[np.int64]:
    return np.asarray(hdf5.dataset(file, name, (count,), "iu")[()], np.int64)
