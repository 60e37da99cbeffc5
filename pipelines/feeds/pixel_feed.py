"""Batches of decoded photos, for the backend to augment: streamed, or named by their rows in its cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.batch import CachedBatch, PixelBatch
from alexnet_cupy.pipelines.feeds.plan import Draw
from alexnet_cupy.pipelines.prepared.split import Split

ReadPixels = Callable[[NDArray[np.int64], NDArray[np.uint8]], None]
"""Writes some rows of a split into an array of that many images."""


def pixel_batches(
    split: Split, read: ReadPixels, draws: Iterable[Draw], pinned: Iterable[NDArray[np.uint8]]
) -> Iterator[PixelBatch]:
    for draw, buffer in zip(draws, pinned, strict=False):
        read(draw.rows, pixels := buffer[: len(draw.rows)])
        yield PixelBatch(split.labels[draw.rows], draw.views, pixels, is_pinned=True)


def in_chunks(read: ReadPixels, rows: Sequence[int], size: int, chunk: int) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, len(rows), chunk):
        own = np.array(rows[start : start + chunk])
        read(own, pixels := np.empty((len(own), size, size, 3), np.uint8))
        yield pixels


def cached_batches(split: Split, draws: Iterable[Draw], first_row: int) -> Iterator[CachedBatch]:
    for draw in draws:
        yield CachedBatch(split.labels[draw.rows], draw.views, first_row + draw.rows)
