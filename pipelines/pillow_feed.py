"""The Pillow feed: threads decode the JPEGs, and the backend augments them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.batch import CachedBatch, PixelBatch
from alexnet_cupy.pipelines.packed import Split
from alexnet_cupy.pipelines.plan import Draw
from alexnet_cupy.pipelines.read_ahead import read_ahead

CACHE_CHUNK = 512
DEFAULT_THREADS = min(CORES, 16)  # for each of two feeds, and more would only queue for the card or the GIL


def decode_images(split: Split, rows: Sequence[int] | NDArray[np.int64], threads: Executor) -> NDArray[np.uint8]:
    return np.stack(list(threads.map(split.image, rows)))


def pixel_batches(split: Split, draws: Iterable[Draw], threads: Executor) -> Iterator[PixelBatch]:
    for draw in draws:
        yield PixelBatch(split.labels[draw.rows], draw.views, decode_images(split, draw.rows, threads))


def every_image(splits: Iterable[Split], threads: Executor, chunk: int = CACHE_CHUNK) -> Iterator[NDArray[np.uint8]]:
    for split in splits:
        for start in range(0, len(split), chunk):
            yield decode_images(split, range(len(split))[start : start + chunk], threads)


def in_order(split: Split, batch_size: int) -> Iterator[NDArray[np.uint8]]:
    """Every image once, decoded ahead of its use."""
    with (
        ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads,
        closing(read_ahead(every_image([split], threads, batch_size))) as batches,
    ):
        yield from batches


def cached_batches(split: Split, draws: Iterable[Draw], first_row: int) -> Iterator[CachedBatch]:
    for draw in draws:
        yield CachedBatch(split.labels[draw.rows], draw.views, first_row + draw.rows)
