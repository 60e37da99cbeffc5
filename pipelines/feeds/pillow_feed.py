"""Decoding a split's JPEGs with Pillow, on several threads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.pipelines.feeds.pixel_feed import ReadPixels, in_chunks
from alexnet_cupy.pipelines.feeds.read_ahead import read_ahead
from alexnet_cupy.pipelines.prepared.split import Split

DEFAULT_THREADS = min(CORES, 16)  # for each of two feeds, and more would only queue for the card or the GIL


def decoder(split: Split, threads: Executor) -> ReadPixels:
    def decode_one(row: int, image: NDArray[np.uint8]) -> None:
        image[...] = split.image(row)

    def decode(rows: NDArray[np.int64], images: NDArray[np.uint8]) -> None:
        list(threads.map(decode_one, rows.tolist(), images))

    return decode


def in_order(split: Split, batch_size: int, rows: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    """Those images, decoded ahead of their use."""
    with (
        ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads,
        closing(read_ahead(in_chunks(decoder(split, threads), rows, split.size, batch_size))) as batches,
    ):
        yield from batches
