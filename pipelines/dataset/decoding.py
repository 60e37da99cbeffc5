"""Decodes a split's JPEGs with Pillow, on several threads and ahead of their use."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.pipelines.dataset.split import Split

Item = TypeVar("Item")
Corners = NDArray[np.int32] | None

BATCHES_AHEAD = 4

DEFAULT_THREADS = min(CORES, 16)  # for each of two data loaders; more would only wait for the GPU or the GIL


class ReadPixels(Protocol):
    def __call__(self, rows: NDArray[np.int64], images: NDArray[np.uint8], corners: Corners = None) -> None:
        """Writes these rows of a split into `images`: whole, or the crop at each top and left in `corners`."""


def windows(images: NDArray[np.uint8], corners: Corners) -> list[tuple[slice, slice]]:
    """Returns the part of a photo that goes into each of `images`."""
    side, starts = images.shape[1], [(0, 0)] * len(images) if corners is None else corners.tolist()
    return [(slice(top, top + side), slice(left, left + side)) for top, left in starts]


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


def decoder(split: Split, threads: Executor) -> ReadPixels:
    def decode_one(row: int, window: tuple[slice, slice], image: NDArray[np.uint8]) -> None:
        image[...] = split.image(row)[window]

    def decode(rows: NDArray[np.int64], images: NDArray[np.uint8], corners: Corners = None) -> None:
        list(threads.map(decode_one, rows.tolist(), windows(images, corners), images))

    return decode


def in_order(
    split: Split, batch_size: int, rows: Sequence[int], workers: int = DEFAULT_THREADS
) -> Generator[NDArray[np.uint8], None, None]:
    """Yields batches of the images in these rows, decoded ahead of their use."""

    def batches(decode: ReadPixels) -> Iterator[NDArray[np.uint8]]:
        for start in range(0, len(rows), batch_size):
            some = np.array(rows[start : start + batch_size])
            pixels = np.empty((len(some), split.size, split.size, 3), np.uint8)
            decode(some, pixels)
            yield pixels

    with (
        ThreadPoolExecutor(workers, "alexnet-decode") as threads,
        closing(read_ahead(batches(decoder(split, threads)))) as decoded,
    ):
        yield from decoded
