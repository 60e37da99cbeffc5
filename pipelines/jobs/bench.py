"""`bench`: the step, the feed and each layer, beside the device's ceilings."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from alexnet_cupy.backends.devices import describe
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Batch
from alexnet_cupy.checks import speed
from alexnet_cupy.layers.convolution import Convolution
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_fit
from alexnet_cupy.pipelines.feeds.loaders import FeedOptions, choose_loader, open_feeds
from alexnet_cupy.pipelines.feeds.plan import BatchPlan, TrainingPlan

log = logging.getLogger(__name__)

WARM_UP_BATCHES = 12  # more than a feed reads ahead, so that none of those timed was ready beforehand
FEED_SECONDS = 2.0
DECODER_LOADS = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)


def bench(
    model: ModelSpec, devices: Sequence[Device], batch_size: int | None, data: Path | None, feed: FeedOptions
) -> dict[str, Any]:
    batch_size = batch_size or model.training.batch_size
    with TemporaryDirectory() as scratch:
        split = open_split(data or synthetic_set(Path(scratch), model.input.size, train=32, val=1), "train")
        require_fit(model, split)
        feed = replace(feed, loader=choose_loader(feed.loader, devices[0], [split]), may_cache=False)
        log.info("Measuring %s on %s.", model.name, describe(devices))
        report = {"model": model.name, "devices": describe(devices), "batch_size": batch_size, "loader": feed.loader}
        return report | _measure(model, devices, batch_size, split, feed)


def _measure(
    model: ModelSpec, devices: Sequence[Device], batch_size: int, split: Split, feed: FeedOptions
) -> dict[str, Any]:
    flops, bandwidth = speed.matmul_ceiling(devices[0]), speed.bandwidth_ceiling(devices[0])
    cards, classes = len({device.gpu_id for device in devices}), max(speed.CLASSES, len(split.classes))
    build = partial(speed.bench_network, model, batch_size=batch_size, classes=classes)

    # Only one network exists at a time. Each is new, since timing a step trains it on one batch of noise.
    plain_layers = speed.layer_times(build(devices[:1], row_wise=False), lambda layer: isinstance(layer, Convolution))
    plain_seconds = speed.step_seconds(build(devices[:1], row_wise=False))
    layers, seconds = speed.layer_times(build(devices[:1])), speed.step_seconds(build(devices))
    feed_alone, together = _feed_rates(network := build(devices), split, feed)
    is_on_card = feed.loader == "dali" and devices[0].gpu_id is not None
    sweep = _sweep_decoder_load(network, split, feed) if is_on_card else {}

    step_flops = speed.step_flops(model, classes, batch_size)
    step_bytes = speed.step_bytes(model, classes, batch_size, devices[0].dtype.itemsize)
    return {
        "images_per_second": {
            "step": batch_size / seconds,
            "feed": feed_alone,
            "feed_and_step": together,
            "plain_im2col_step": batch_size / plain_seconds,
        },
        "hw_decoder_loads": [{"load": load, "images_per_second": rate} for load, rate in sweep.items()],
        "matmul": {"ceiling_tflops": flops / 1e12, "share": step_flops / seconds / flops / cards},
        "memory": {"ceiling_gb_per_second": bandwidth / 1e9, "share": step_bytes / seconds / bandwidth / cards},
        "layers_ms": [asdict(layer) for layer in layers],
        "plain_im2col_layers_ms": [asdict(layer) for layer in plain_layers],
    }


def _feed_rates(network: Network, split: Split, options: FeedOptions) -> tuple[float, float]:
    """Images per second of the feed alone, and of feed and step together."""
    with _full_batches(network, split, options) as batches:
        return _rate_alone(network, batches), network.batch_size / speed.step_seconds(network, batches)


def _sweep_decoder_load(network: Network, split: Split, options: FeedOptions) -> dict[float, float]:
    """Images per second of DALI alone, for each share of the JPEGs that the card's hardware decoder is offered."""
    rates = {}
    for share in DECODER_LOADS:
        with _full_batches(network, split, replace(options, hw_decoder_load=share)) as batches:
            rates[share] = _rate_alone(network, batches)
    return rates


@contextmanager
def _full_batches(network: Network, split: Split, options: FeedOptions) -> Iterator[Iterator[Batch]]:
    size = network.batch_size
    whole_batches = max(len(split) // size * size, size)
    plan = TrainingPlan(network.model, whole_batches, size, 0, split.eigenvalues, split.eigenvectors)
    draws = (BatchPlan(draw.rows % len(split), draw.views) for draw in plan.draws())
    with open_feeds(options, network.input_stage, [(split, draws)]) as (batches,):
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
