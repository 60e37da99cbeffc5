"""Chooses a data loader, and runs it for the splits that a command needs, with a cache for what fits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from itertools import cycle
from math import ceil, inf
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Batch, SharedBatch
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, install_advice
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.images import BATCHES_AHEAD, DEFAULT_THREADS, read_ahead
from alexnet_cupy.pipelines.dataset.raw import RawPixels, has_raw
from alexnet_cupy.pipelines.dataset.split import ReadPixels, Split, decoder
from alexnet_cupy.pipelines.feeds.cache import ImageCache, Route, allocate_caches, cache_sizes, usable_bytes
from alexnet_cupy.pipelines.feeds.plan import BatchPlan

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.feeds.dali_feed import Decoder


Loader = Literal["dali", "pillow", "raw"]
_NAMES = {"dali": "DALI", "pillow": "Pillow", "raw": "the set's raw pixels"}

MAX_GREY_LEVELS = 3.0
"""How far DALI may differ from Pillow. Decoders differ by about 1; a wrong crop or channel order, by tens."""
GROUP_STEPS, GROUP_BYTES = 4, 128 << 20
"""DALI decodes for this many steps at once, or for fewer if their photos would take more than these bytes."""


class Sampling(NamedTuple):
    split: Split
    plans: Iterator[BatchPlan]
    """Without end."""
    images: int
    """How many different images the plans use."""


class BatchConsumer(Protocol):
    """The part of a network's `InputStage` that a data loader needs."""

    devices: list[Device]
    spec: InputSpec
    batch_size: int
    steps_ahead: int
    """A batch's memory is in use until this many further batches have been taken."""

    def drain(self) -> None: ...


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def choose_loader(requested: Loader | None, device: Device, splits: Sequence[Split]) -> Loader:
    if requested == "dali" and not has_dali():
        advice = f"{install_advice('cuda12')} (or cuda13)"
        raise AlexNetError(f"DALI is not installed, and exists only for Linux. {advice}, or use --loader pillow.")
    return requested or ("raw" if has_raw(splits) else "dali" if device.gpu_id is not None and has_dali() else "pillow")


@contextmanager
def open_feeds(
    loader: Loader,
    options: LoaderOptions,
    consumer: BatchConsumer,
    samplings: Sequence[Sampling],
    announce: Callable[[str], None] = lambda _: None,
    local_ranks: int = 1,
) -> Iterator[list[Iterator[Batch]]]:
    """Yields an iterator of batches for each sampling. `loader` comes from `choose_loader`."""
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(options.workers or DEFAULT_THREADS, "alexnet-decode"))
        # DALI starts first, so that the cache is sized from the memory that it leaves.
        decoders = _start_dali(options, consumer, samplings, threads, stack) if loader == "dali" else []
        loader = "pillow" if loader == "dali" and not decoders else loader
        budgets, images = cache_budgets(loader, options, consumer, local_ranks), [each.images for each in samplings]
        arrays, is_divided = allocate_caches(consumer.devices, budgets, consumer.spec.size, images)
        caches = [ImageCache(each.split.labels, own, is_divided) for each, own in zip(samplings, arrays, strict=True)]
        announce(f"The images are fed by {_NAMES[loader]}. {_describe(caches, sum(images))}")

        feeds: list[Iterator[Batch]] = []
        for number, ((split, plans, _), cache) in enumerate(zip(samplings, caches, strict=True)):
            routes = map(cache.route, plans)
            if decoders:
                from alexnet_cupy.pipelines.feeds import dali_feed

                steps = _group_steps(consumer.spec, consumer.batch_size)
                batches = dali_feed.batches(split, routes, decoders[number], steps, threads)
            else:
                read = (RawPixels if loader == "raw" else decoder)(split, threads)
                batches = read_ahead(host_batches(read, routes, consumer.spec, pinned_buffers(consumer, BATCHES_AHEAD)))
            feeds.append(stack.enter_context(closing(batches)))
        stack.callback(consumer.drain)  # the device may still be reading a loader's memory
        yield feeds


def held_shares(
    loader: Loader, options: LoaderOptions, consumer: BatchConsumer, images: Sequence[int]
) -> tuple[list[float], bool]:
    """Returns the share of each split that `open_feeds` would cache, and whether the devices would divide it."""
    rooms = [budget // (consumer.spec.size**2 * 3) for budget in cache_budgets(loader, options, consumer)]
    sizes, is_divided = cache_sizes(images, rooms)
    return [(sum if is_divided else max)(own) / count for own, count in zip(sizes, images, strict=True)], is_divided


def cache_budgets(loader: Loader, options: LoaderOptions, consumer: BatchConsumer, local_ranks: int = 1) -> list[int]:
    """Returns the bytes that each device's cache may take. Ranks have their own GPUs, but share a machine's memory."""
    limit = 0 if options.no_cache else inf if options.cache_gb is None else options.cache_gb * 1e9
    in_flight = dali_bytes(consumer.spec, consumer.batch_size, consumer.steps_ahead) if loader == "dali" else 0
    budgets = []
    for device in consumer.devices:
        sharing = sum(other.gpu_id == device.gpu_id for other in consumer.devices)
        free = device.free_bytes() // (local_ranks if device.uses_host_memory else 1)
        budgets.append(int(min(usable_bytes(free, device.uses_host_memory, sharing * in_flight), limit)) // sharing)
    return budgets


def dali_bytes(spec: InputSpec, batch_size: int, steps_ahead: int) -> int:
    """Returns the most that DALI's outputs take on a device: the queued steps', and two groups more for each split."""
    return (steps_ahead + 5 * _group_steps(spec, batch_size)) * batch_size * 3 * (spec.size**2 + spec.crop**2)


def _group_steps(spec: InputSpec, batch_size: int) -> int:
    return min(max(GROUP_BYTES // (batch_size * 3 * spec.size**2), 1), GROUP_STEPS)


def _describe(caches: Sequence[ImageCache], images: int) -> str:
    held = sum(cache.capacity for cache in caches)
    if not held:
        return f"None of the {images:,} is cached."
    amount = "all" if held == images else f"{held:,} ({100 * held // images}%) of the"
    return f"The cache will hold {amount} {images:,}{', each on one GPU' * caches[0].is_divided}."


def _start_dali(
    options: LoaderOptions, consumer: BatchConsumer, samplings: Sequence[Sampling], threads: Executor, stack: ExitStack
) -> list[list["Decoder"]]:
    """Returns each split's decoders, or none if DALI does not work here and the user has not asked for it.

    Each is compared with Pillow, because wrong images would train without any error.
    """
    from alexnet_cupy.pipelines.feeds.dali_feed import DaliError, Decoder, grey_levels_apart

    devices, most = consumer.devices, _group_steps(consumer.spec, consumer.batch_size) * consumer.batch_size
    settings = consumer.spec.crop, most, ceil_div(options.workers or DEFAULT_THREADS, len(devices))
    shares, is_divided = held_shares("dali", options, consumer, [each.images for each in samplings])
    try:
        decoders = [[Decoder(device, *settings, options.hw_decoder_load) for device in devices] for _ in samplings]
        for own, sampling, held in zip(decoders, samplings, shares, strict=True):
            usual = ceil(most * (1 - held if held < 1 else 1) / (1 + is_divided))
            if (apart := grey_levels_apart(own, sampling.split, usual, threads)) > MAX_GREY_LEVELS:
                raise DaliError(
                    f"DALI's first batch differs from Pillow's by {apart:.1f} grey levels in an image, which is more "
                    "than decoders' rounding. Use --loader pillow, and see what `alexnet-cupy check` says."
                )
    except DaliError as error:
        if options.loader:
            raise
        log.warning("Pillow will decode the images, which is slower. %s", error)
        return []
    for own in decoders:
        for each in own:
            stack.callback(each.close)
    return decoders


def pinned_buffers(consumer: BatchConsumer, batches_ahead: int) -> Iterator[NDArray[np.uint8]]:
    """Returns an endless cycle of buffers for a loader that runs at most `batches_ahead` batches ahead."""
    shape = (consumer.steps_ahead + batches_ahead, consumer.batch_size * consumer.spec.size**2 * 3)
    return cycle(consumer.devices[0].pinned(shape, np.uint8))


def host_batches(
    read: ReadPixels, routes: Iterable[Route], spec: InputSpec, pinned: Iterable[NDArray[np.uint8]]
) -> Iterator[SharedBatch]:
    """The Pillow and raw loaders. Of an image that the cache does not keep, they send only the crop."""
    for route, free in zip(routes, pinned, strict=False):
        decoded = []
        for kept, passing, corners in route.requests:
            photos, free = _carve(free, len(kept), spec.size)
            crops, free = _carve(free, len(passing), spec.crop)
            if len(kept):
                read(kept, photos)
            if len(passing):
                read(passing, crops, corners)
            decoded.append((photos, crops))
        yield route.complete(decoded * (len(route.batch.shares) // len(decoded)))


def _carve(free: NDArray[np.uint8], images: int, side: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    size = images * side * side * 3
    return free[:size].reshape(images, side, side, 3), free[size:]
