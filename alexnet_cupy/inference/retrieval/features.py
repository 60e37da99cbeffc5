"""The feature index: every training image's last hidden layer, on disk, searched a block at a time."""

import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import make_room_for
from alexnet_cupy.inference.scoring import places_of_smallest

KIND = "feature index"
BLOCK_VALUES = 1 << 23
CHUNK_VALUES = 1 << 16
"""The unit of HDF5's checksums, and so the least that can be read."""

Found = tuple[NDArray[np.int64], NDArray[Any]]
"""(queries, neighbours): their rows, and their distances, the nearest first."""
Rows = tuple[Sequence[int], NDArray[np.float32]]
"""Some images' places in their split, and their features."""


def write_features(path: Path, made_from: str, shape: tuple[int, int], batches: Iterable[Rows]) -> None:
    """float16 halves the file. Its three digits hardly change who is nearest. An image in no batch was unreadable."""
    images, width = shape
    make_room_for(path)
    if (size := 2 * images * width) > shutil.disk_usage(path.parent).free:
        raise AlexNetError(f"{path} needs {size / 1e6:,.1f} MB, and its disk has less free. Choose another --index.")
    with hdf5.create(path, KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        chunks = (min(images, max(1, CHUNK_VALUES // width)), width)
        features, start = file.create_dataset("features", shape, np.float16, chunks=chunks, fletcher32=True), 0
        largest, is_skipped = np.finfo(np.float16).max, np.ones(images, np.bool_)
        for places, batch in batches:
            is_skipped[places] = False
            features[start : start + len(batch)] = batch.clip(-largest, largest).astype(np.float16)
            start += len(batch)
        features.resize(start, axis=0)
        hdf5.write_array(file, "skipped", np.flatnonzero(is_skipped))


def read_skipped(file: h5py.File) -> list[int]:
    return hdf5.dataset(file, "skipped", (None,), "i")[()].tolist() if "skipped" in file else []


class FeatureIndex:
    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path = path
        # Held open, since a search with other weights may put its own index at the path meanwhile.
        self._stream = hdf5.open_stream(path, KIND)
        weakref.finalize(self, self._stream.close)
        with hdf5.read(path, KIND, self._stream) as file:
            self.made_from, self.skipped = hdf5.read_text(file, "made_from"), read_skipped(file)
        self.shape = shape[0] - len(self.skipped), shape[1]

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        (images, width), rows = self.shape, max(1, BLOCK_VALUES // self.shape[1])
        with hdf5.read(self.path, KIND, self._stream) as file:
            features = hdf5.dataset(file, "features", (images, width), "f")
            for start in range(0, images, rows):
                yield features[start : start + rows].astype(np.float32)

    def rows(self, rows: Iterable[int]) -> NDArray[np.float32]:
        with hdf5.read(self.path, KIND, self._stream) as file:
            features: h5py.Dataset = hdf5.dataset(file, "features", self.shape, "f")
            return np.array([features[row] for row in rows], np.float32)

    def nearest(self, queries: NDArray[np.float32], count: int) -> Found:
        """By Euclidean distance, exactly."""
        # |x - q|^2 = |x|^2 - 2 x.q + |q|^2, and the last term is the same for every x.
        scores = (np.einsum("ij,ij->i", block, block) - 2 * queries @ block.T for block in self.blocks())
        rows, _ = smallest(scores, count)
        # That difference of large numbers is too coarse for near-duplicates, so the winners are measured again.
        distances = np.array([np.linalg.norm(self.rows(own) - q, axis=1) for own, q in zip(rows, queries, strict=True)])
        order = np.argsort(distances, axis=1, kind="stable")
        return np.take_along_axis(rows, order, axis=1), np.take_along_axis(distances, order, axis=1)


def smallest(blocks: Iterable[NDArray[Any]], count: int) -> Found:
    """Each row's smallest values and their places, over blocks that stand side by side. The first of equals wins."""
    kept: list[Found] = []
    start = 0
    for block in blocks:
        places = np.broadcast_to(np.arange(start, start := start + block.shape[1]), block.shape)
        places, values = (np.concatenate(parts, axis=1) for parts in zip(*kept, (places, block), strict=True))
        order = places_of_smallest(values, count)
        kept = [(np.take_along_axis(places, order, axis=1), np.take_along_axis(values, order, axis=1))]
    return kept[0]
