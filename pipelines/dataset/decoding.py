"""What the readers of images share: their threads, their crops, and reading ahead."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES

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
