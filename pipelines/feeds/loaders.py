"""Chooses a data loader, and runs it for the splits that a command needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from itertools import accumulate, chain, takewhile
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device, synchronize
from alexnet_cupy.batch import Batch, CachedBatch, CropBatch, PixelBatch
from alexnet_cupy.config import LoaderOptions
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
"""A split, and an endless sequence of batch plans for it."""

CACHE_CHUNK = 512
_NAMES = {"dali": "DALI", "pillow": "Pillow", "raw": "the set's raw pixels"}

MAX_GREY_LEVELS = 3.0
"""How far DALI may differ from Pillow. Decoders differ by about 1; a wrong crop, mirror or channel order, by tens."""


class BatchConsumer(Protocol):
    """The part of a network's `InputStage` that a data loader needs."""

    device: Device
    spec: InputSpec
    batch_size: int

    def can_cache(self, count: int) -> bool: ...
    def cache(self, count: int, chunks: Iterable[NDArray[np.uint8]]) -> None: ...
    def pinned_buffers(self, batches_ahead: int) -> Iterator[NDArray[np.uint8]]: ...
    def drain(self) -> None: ...


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def choose_loader(requested: Loader | None, device: Device, splits: Sequence[Split]) -> Loader:
    if requested == "dali" and not has_dali():
        raise AlexNetError(f"DALI is not installed. {install_advice('cuda12')} (or cuda13), or use --loader pillow.")
    return requested or ("raw" if has_raw(splits) else "dali" if device.gpu_id is not None and has_dali() else "pillow")


@contextmanager
def open_feeds(
    loader: Loader,
    options: LoaderOptions,
    consumer: BatchConsumer,
    samplings: Sequence[Sampling],
    announce: Callable[[str], None] = lambda _: None,
    is_stopping: Callable[[], bool] = lambda: False,
) -> Iterator[list[Iterator[Batch]]]:
    """Yields an iterator of batches for each sampling. `loader` comes from `choose_loader`.

    If `is_stopping` becomes true, the cache is left unfinished, and the caller must not take any batch.
    """
    splits = [split for split, _ in samplings]
    images = sum(map(len, splits))
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(options.workers or DEFAULT_THREADS, "alexnet-decode"))
        readers = [(RawPixels if loader == "raw" else decoder)(split, threads) for split in splits]

        def ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
            return stack.enter_context(closing(read_ahead(batches)))

        is_cached = not options.no_cache and consumer.can_cache(images)
        name = _NAMES["pillow" if is_cached and loader == "dali" else loader]
        announce(f"{'Filling the cache' if is_cached else f'Streaming {images:,} images'}, fed by {name}.")
        if is_cached:
            feeds = [ahead(batches) for batches in _cached_feeds(consumer, samplings, readers, is_stopping)]
            if not is_stopping():
                announce(f"All {images:,} images are decoded and in memory; --no-cache would stream them.")
        elif loader == "dali":
            feeds = [_dali_feed(options, consumer, sampling, threads, stack) for sampling in samplings]
        else:
            feeds = [
                ahead(pixel_batches(split, read, plans, consumer.pinned_buffers(BATCHES_AHEAD)))
                for (split, plans), read in zip(samplings, readers, strict=True)
            ]
        stack.callback(consumer.drain)  # the device may still be reading a loader's memory
        yield feeds


def _cached_feeds(
    consumer: BatchConsumer,
    samplings: Sequence[Sampling],
    readers: Sequence[ReadPixels],
    is_stopping: Callable[[], bool],
) -> list[Iterator[Batch]]:
    splits = [split for split, _ in samplings]
    *first_rows, total = accumulate(map(len, splits), initial=0)
    chunks = (in_chunks(read, range(len(s)), s.size, CACHE_CHUNK) for s, read in zip(splits, readers, strict=True))
    consumer.cache(total, takewhile(lambda _: not is_stopping(), chain.from_iterable(chunks)))
    return [_cached_batches(split, plans, row) for (split, plans), row in zip(samplings, first_rows, strict=True)]


def _dali_feed(
    options: LoaderOptions, consumer: BatchConsumer, sampling: Sampling, threads: Executor, stack: ExitStack
) -> Iterator[Batch]:
    """Starts DALI and compares its first batch with Pillow's, because wrong images would train without any error."""
    from alexnet_cupy.pipelines.feeds import dali_feed

    (split, plans), spec, device = sampling, consumer.spec, consumer.device
    first_plan = next(plans)
    jpegs = read_ahead(dali_feed.jpeg_batches(split, chain([first_plan], plans), spec, threads))
    stack.callback(jpegs.close)
    batches = dali_feed.crop_batches(
        jpegs, spec.crop, device, consumer.batch_size, options.workers or DEFAULT_THREADS, options.hw_decoder_load
    )
    stack.callback(batches.close)

    first = next(batches)
    if (apart := grey_levels_apart(first, first_plan, split, spec.crop, device, threads)) > MAX_GREY_LEVELS:
        raise AlexNetError(
            f"DALI's first batch differs from Pillow's by {apart:.1f} grey levels in an image, which is more than "
            "decoders' rounding. Use --loader pillow, and see what `alexnet-cupy check` says."
        )
    return chain([first], batches)


def pixel_batches(
    split: Split, read: ReadPixels, plans: Iterable[BatchPlan], pinned: Iterable[NDArray[np.uint8]]
) -> Iterator[PixelBatch]:
    for batch_plan, buffer in zip(plans, pinned, strict=False):
        read(batch_plan.rows, pixels := buffer[: len(batch_plan.rows)])
        yield PixelBatch(split.labels[batch_plan.rows], batch_plan.views, pixels, is_pinned=True)


def _cached_batches(split: Split, plans: Iterable[BatchPlan], first_row: int) -> Iterator[CachedBatch]:
    for batch_plan in plans:
        yield CachedBatch(split.labels[batch_plan.rows], batch_plan.views, first_row + batch_plan.rows)


def grey_levels_apart(
    batch: CropBatch, batch_plan: BatchPlan, split: Split, crop: int, device: Device, threads: Executor
) -> float:
    """Returns the worst image's mean absolute difference from Pillow's. It is infinite for a NaN or a wrong shape."""
    synchronize(device.feed)
    found = device.download(device.feed.borrow(batch.crops))

    images, views = len(batch_plan.rows), batch_plan.views
    decoder(split, threads)(batch_plan.rows, photos := np.empty((images, split.size, split.size, 3), np.uint8))
    expected = views.apply(photos, crop)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float(np.abs(found - expected).mean(axis=(1, 2, 3)).max())
