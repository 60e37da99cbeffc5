"""Keeps the disk and the decoder working while the training thread is busy."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

BATCHES_AHEAD = 4


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, made on another thread. Its errors are raised here, in their turn. Close it when done."""
    thread = ThreadPoolExecutor(1, "alexnet-feed")
    try:
        coming = deque(thread.submit(next, items, None) for _ in range(BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
