"""Chooses a data loader, and runs it for the splits that a command needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate, chain, takewhile
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.augment import augment
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Batch, CachedBatch, CropBatch, PixelBatch
from alexnet_cupy.errors import AlexNetError, install_advice
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.decoding import (
    BATCHES_AHEAD,
    DEFAULT_THREADS,
    ReadPixels,
    decoder,
    in_chunks,
    read_ahead,
)
from alexnet_cupy.pipelines.dataset.raw import RawPixels, has_raw
from alexnet_cupy.pipelines.dataset.split import Split
from alexnet_cupy.pipelines.feeds.plan import BatchPlan

Loader = Literal["dali", "pillow", "raw"]
Sampling = tuple[Split, Iterator[BatchPlan]]
"""A split, and draws from it without end."""

CACHE_CHUNK = 512
_NAMES = {"dali": "DALI", "pillow": "Pillow", "raw": "the set's raw pixels"}

MAX_GREY_LEVELS = 3.0
"""Decoders round differently, by about one level. A wrong crop, mirror or channel order is off by tens."""


@dataclass(frozen=True)
class FeedOptions:
    loader: Loader | None = None
    """How a set is streamed. None leaves it to `choose_loader`."""
    workers: int | None = None
    hw_decoder_load: float = 0.65
    """The share of the JPEGs that is for the card's hardware decoder if it has one."""
    may_cache: bool = True


class Receiver(Protocol):
    """All that a feed knows of where its batches go. A network's `InputStage` is one."""

    device: Device
    spec: InputSpec
    batch_size: int

    def can_cache(self, count: int) -> bool: ...
    def cache(self, count: int, chunks: Iterable[NDArray[np.uint8]]) -> None: ...
    def pinned_buffers(self, batches_ahead: int) -> Iterator[NDArray[np.uint8]]: ...
    def drain(self) -> None: ...


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def choose_loader(wish: Loader | None, device: Device, splits: Sequence[Split]) -> Loader:
    if wish == "dali" and not has_dali():
        raise AlexNetError(f"DALI is not installed. {install_advice('cuda12')} (or cuda13), or use --loader pillow.")
    return wish or ("raw" if has_raw(splits) else "dali" if device.gpu_id is not None and has_dali() else "pillow")


@contextmanager
def open_feeds(
    options: FeedOptions,
    to: Receiver,
    samplings: Sequence[Sampling],
    announce: Callable[[str], None] = lambda _: None,
    is_stopping: Callable[[], bool] = lambda: False,
) -> Iterator[list[Iterator[Batch]]]:
    """One stream of batches for each sampling. A caller that `is_stopping` is not kept waiting, and may take none."""
    splits = [split for split, _ in samplings]
    loader, images = choose_loader(options.loader, to.device, splits), sum(map(len, splits))
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(options.workers or DEFAULT_THREADS, "alexnet-decode"))
        readers = [(RawPixels if loader == "raw" else decoder)(split, threads) for split in splits]

        def ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
            return stack.enter_context(closing(read_ahead(batches)))

        is_cached = options.may_cache and to.can_cache(images)
        name = _NAMES["pillow" if is_cached and loader == "dali" else loader]
        announce(f"{'Filling the cache' if is_cached else f'Streaming {images:,} images'}, fed by {name}.")
        if is_cached:
            feeds = [ahead(batches) for batches in _cached_feeds(to, samplings, readers, is_stopping)]
            if not is_stopping():
                announce(f"All {images:,} images are decoded and in memory; --no-cache would stream them.")
        elif loader == "dali":
            feeds = [_dali_feed(options, to, sampling, threads, stack) for sampling in samplings]
        else:
            feeds = [
                ahead(pixel_batches(split, read, draws, to.pinned_buffers(BATCHES_AHEAD)))
                for (split, draws), read in zip(samplings, readers, strict=True)
            ]
        stack.callback(to.drain)  # the device may still be reading a feed's memory
        yield feeds


def _cached_feeds(
    to: Receiver, samplings: Sequence[Sampling], readers: Sequence[ReadPixels], is_stopping: Callable[[], bool]
) -> list[Iterator[Batch]]:
    splits = [split for split, _ in samplings]
    *first_rows, total = accumulate(map(len, splits), initial=0)
    chunks = (in_chunks(read, range(len(s)), s.size, CACHE_CHUNK) for s, read in zip(splits, readers, strict=True))
    to.cache(total, takewhile(lambda _: not is_stopping(), chain.from_iterable(chunks)))
    return [cached_batches(*own, row) for own, row in zip(samplings, first_rows, strict=True)]


def _dali_feed(
    options: FeedOptions, to: Receiver, sampling: Sampling, threads: Executor, stack: ExitStack
) -> Iterator[Batch]:
    """Its first batch is compared with Pillow's, since a feed that is wrong would train without complaint."""
    from alexnet_cupy.pipelines.feeds import dali_feed

    (split, draws), spec, device = sampling, to.spec, to.device
    first_draw = next(draws)
    jpegs = read_ahead(dali_feed.jpeg_batches(split, chain([first_draw], draws), spec, threads))
    stack.callback(jpegs.close)
    batches = dali_feed.crop_batches(
        jpegs, spec.crop, device, to.batch_size, options.workers or DEFAULT_THREADS, options.hw_decoder_load
    )
    stack.callback(batches.close)

    first = next(batches)
    if (apart := grey_levels_apart(first, first_draw, split, spec.crop, device, threads)) > MAX_GREY_LEVELS:
        raise AlexNetError(
            f"DALI's first batch differs from Pillow's by {apart:.1f} grey levels in an image, which is more than "
            "decoders' rounding. Use --loader pillow, and see what `alexnet-cupy check` says."
        )
    return chain([first], batches)


def pixel_batches(
    split: Split, read: ReadPixels, draws: Iterable[BatchPlan], pinned: Iterable[NDArray[np.uint8]]
) -> Iterator[PixelBatch]:
    for draw, buffer in zip(draws, pinned, strict=False):
        read(draw.rows, pixels := buffer[: len(draw.rows)])
        yield PixelBatch(split.labels[draw.rows], draw.views, pixels, is_pinned=True)


def cached_batches(split: Split, draws: Iterable[BatchPlan], first_row: int) -> Iterator[CachedBatch]:
    for draw in draws:
        yield CachedBatch(split.labels[draw.rows], draw.views, first_row + draw.rows)


def grey_levels_apart(
    batch: CropBatch, draw: BatchPlan, split: Split, crop: int, device: Device, threads: Executor
) -> float:
    """The mean absolute difference in the worst image; infinite for a NaN or a wrong shape."""
    crops, ready = device.feed.borrow(batch.crops), device.feed.event()
    ready.record()
    ready.synchronize()
    found = device.download(crops)

    images, views = len(draw.rows), draw.views
    decoder(split, threads)(draw.rows, photos := np.empty((images, split.size, split.size, 3), np.uint8))
    expected, no_mean = np.empty((images, crop, crop, 3), np.float32), np.zeros(photos.shape[1:], np.float32)
    places = np.stack([np.arange(images), views.top, views.left, views.mirror], axis=1)
    augment(photos, places, views.lighting, no_mean, (1, 1, 1), images, expected)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float(np.abs(found - expected).mean(axis=(1, 2, 3)).max())
