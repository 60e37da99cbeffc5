"""`bench`'s measurements of the feed: alone, and driving the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from time import perf_counter

from alexnet_cupy.batch import Batch
from alexnet_cupy.checks.speed import step_seconds
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.feeds.choice import FeedOptions, open_feeds
from alexnet_cupy.pipelines.feeds.plan import Draw, TrainingPlan
from alexnet_cupy.pipelines.prepared.split import Split

WARM_UP_BATCHES = 12  # more than a feed reads ahead, so that none of those timed was ready beforehand
FEED_SECONDS = 2.0
HARDWARE_SHARES = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)


def feed_rates(network: Network, split: Split, options: FeedOptions) -> tuple[float, float]:
    """Images per second of the feed alone, and of feed and step together."""
    with _full_batches(network, split, options) as batches:
        return _rate_alone(network, batches), network.batch_size / step_seconds(network, batches)


def sweep_hardware_share(network: Network, split: Split, options: FeedOptions) -> dict[float, float]:
    """Images per second of DALI alone, for each share of the JPEGs that the card's hardware decoder is offered."""
    rates = {}
    for share in HARDWARE_SHARES:
        with _full_batches(network, split, replace(options, hardware_share=share)) as batches:
            rates[share] = _rate_alone(network, batches)
    return rates


@contextmanager
def _full_batches(network: Network, split: Split, options: FeedOptions) -> Iterator[Iterator[Batch]]:
    size = network.batch_size
    whole_batches = max(len(split) // size * size, size)
    plan = TrainingPlan(network.model, whole_batches, size, 0, split.eigenvalues, split.eigenvectors)
    draws = (Draw(draw.rows % len(split), draw.views) for draw in plan.draws())
    with open_feeds(options, network, [(split, draws)]) as (batches,):
        yield batches


def _rate_alone(network: Network, batches: Iterator[Batch]) -> float:
    arrived = network.devices[0].feed.event()  # DALI makes this stream wait for each batch

    def take(count: int) -> int:
        taken = list(islice(batches, count))
        arrived.record()
        arrived.synchronize()
        return len(taken) * network.batch_size

    take(WARM_UP_BATCHES)
    images, start = 0, perf_counter()
    while perf_counter() - start < FEED_SECONDS:
        images += take(4)
    return images / (perf_counter() - start)
