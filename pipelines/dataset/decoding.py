"""Decodes a split's JPEGs with Pillow, on several threads and ahead of their use."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.pipelines.dataset.split import Split

Item = TypeVar("Item")

BATCHES_AHEAD = 4

ReadPixels = Callable[[NDArray[np.int64], NDArray[np.uint8]], None]
"""A function that writes the given rows of a split into an array of images."""

DEFAULT_THREADS = min(CORES, 16)  # for each of two data loaders; more would only wait for the GPU or the GIL


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Prefetches the items on another thread, whose errors are raised here in their turn. Close it after use."""
    thread = ThreadPoolExecutor(1, "alexnet-feed")
    try:
        coming = deque(thread.submit(next, items, None) for _ in range(BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


def in_chunks(read: ReadPixels, rows: Sequence[int], size: int, chunk: int) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, len(rows), chunk):
        chunk_rows = np.array(rows[start : start + chunk])
        pixels = np.empty((len(chunk_rows), size, size, 3), np.uint8)
        read(chunk_rows, pixels)
        yield pixels


def decoder(split: Split, threads: Executor) -> ReadPixels:
    def decode_one(row: int, image: NDArray[np.uint8]) -> None:
        image[...] = split.image(row)

    def decode(rows: NDArray[np.int64], images: NDArray[np.uint8]) -> None:
        list(threads.map(decode_one, rows.tolist(), images))

    return decode


def in_order(
    split: Split, batch_size: int, rows: Sequence[int], workers: int = DEFAULT_THREADS
) -> Generator[NDArray[np.uint8], None, None]:
    """Yields batches of the images in these rows, decoded ahead of their use."""
    with (
        ThreadPoolExecutor(workers, "alexnet-decode") as threads,
        closing(read_ahead(in_chunks(decoder(split, threads), rows, split.size, batch_size))) as batches,
    ):
        yield from batches
