"""Chooses a feed, and runs it for the splits that a command needs."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate, chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Batch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import install_advice
from alexnet_cupy.network import Network
from alexnet_cupy.pipelines import pillow_feed
from alexnet_cupy.pipelines.feed_comparison import MAX_GREY_LEVELS, grey_levels_apart
from alexnet_cupy.pipelines.packed import Split
from alexnet_cupy.pipelines.pillow_feed import DEFAULT_THREADS
from alexnet_cupy.pipelines.plan import Draw
from alexnet_cupy.pipelines.read_ahead import read_ahead

log = logging.getLogger(__name__)

Loader = Literal["dali", "pillow"]
Source = tuple[Split, Iterator[Draw]]
"""A split, and draws from it without end."""


@dataclass(frozen=True)
class FeedOptions:
    loader: Loader
    threads: int | None = None
    hardware_share: float = 0.65
    """Of the JPEGs, for the card's hardware decoder if it has one."""
    may_cache: bool = True


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def choose_loader(wish: Loader | None, device: Device) -> Loader:
    if wish == "dali" and not has_dali():
        raise AlexNetError(f"DALI is not installed. {install_advice('cuda12')} (or cuda13), or use --loader pillow.")
    return wish or ("dali" if device.gpu_id is not None and has_dali() else "pillow")


@contextmanager
def open_feeds(
    options: FeedOptions, network: Network, mean: NDArray[np.float32], sources: Sequence[Source]
) -> Iterator[list[Iterator[Batch]]]:
    """One stream of batches for each source."""
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(options.threads or DEFAULT_THREADS, "alexnet-decode"))
        if options.loader == "dali":
            feeds = [_dali_feed(options, network, mean, source, threads, stack) for source in sources]
        else:
            feeds = _pillow_feeds(options, network, sources, threads, stack)
        # The device may still be reading a feed's memory.
        stack.callback(network.collect, everything=True)
        yield feeds


def _pillow_feeds(
    options: FeedOptions, network: Network, sources: Sequence[Source], threads: Executor, stack: ExitStack
) -> list[Iterator[Batch]]:
    splits = [split for split, _ in sources]
    *first_rows, total = accumulate(map(len, splits), initial=0)
    feeds: list[Iterator[Batch]]
    if options.may_cache and network.intake.cache(total, pillow_feed.every_image(splits, threads)):
        log.info("All %s images are decoded and in memory.", f"{total:,}")
        feeds = [pillow_feed.cached_batches(*source, row) for source, row in zip(sources, first_rows, strict=True)]
    else:
        feeds = [pillow_feed.pixel_batches(*source, threads) for source in sources]
    return [stack.enter_context(closing(read_ahead(feed))) for feed in feeds]


def _dali_feed(
    options: FeedOptions,
    network: Network,
    mean: NDArray[np.float32],
    source: Source,
    threads: Executor,
    stack: ExitStack,
) -> Iterator[Batch]:
    """Its first batch is compared with Pillow's, since a feed that is wrong would train without complaint."""
    from alexnet_cupy.pipelines import dali_feed

    (split, draws), spec, device = source, network.model.input, network.devices[0]
    first_draw = next(draws)
    jpegs = read_ahead(dali_feed.jpeg_batches(split, chain([first_draw], draws), spec, threads))
    stack.callback(jpegs.close)
    batches = dali_feed.crop_batches(
        jpegs, spec, mean, device, network.batch_size, options.threads or DEFAULT_THREADS, options.hardware_share
    )
    stack.callback(batches.close)

    first = next(batches)
    if (apart := grey_levels_apart(first, first_draw, split, spec, mean, device, threads)) > MAX_GREY_LEVELS:
        raise AlexNetError(
            f"DALI's first batch differs from Pillow's by {apart:.1f} grey levels in an image, which is more than "
            "decoders' rounding. Use --loader pillow, and see what `alexnet-cupy check` says."
        )
    return chain([first], batches)
