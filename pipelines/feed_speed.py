"""`bench`'s measurements of the feed: alone, and driving the network."""

from itertools import islice
from time import perf_counter

from alexnet_cupy.batch import CropBatch
from alexnet_cupy.network import Network
from alexnet_cupy.pipelines.feeds import FeedOptions, open_feeds
from alexnet_cupy.pipelines.packed import Split
from alexnet_cupy.pipelines.plan import Draw, TrainingPlan
from alexnet_cupy.speed import step_seconds

WARM_UP_BATCHES = 12  # more than a feed reads ahead, so that none of those timed was ready beforehand
FEED_SECONDS = 2.0


def feed_rates(network: Network, split: Split, options: FeedOptions) -> tuple[float, float]:
    """Images per second of the feed alone, and of feed and step together."""
    size, device = network.batch_size, network.devices[0]
    whole_batches = max(len(split) // size * size, size)
    plan = TrainingPlan(network.model, whole_batches, size, 0, split.eigenvalues, split.eigenvectors)
    draws = (Draw(draw.rows % len(split), draw.views) for draw in plan.draws())

    with open_feeds(options, network, split.mean, [(split, draws)]) as (batches,):
        arrived = device.feed.event()

        def take(count: int) -> int:
            for batch in islice(batches, count):
                if isinstance(batch, CropBatch):
                    device.feed.borrow(batch.crops)
            arrived.record()
            arrived.synchronize()
            return count * size

        take(WARM_UP_BATCHES)
        images, start = 0, perf_counter()
        while perf_counter() - start < FEED_SECONDS:
            images += take(4)
        return images / (perf_counter() - start), size / step_seconds(network, batches)
