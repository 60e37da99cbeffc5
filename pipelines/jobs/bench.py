"""`bench`: measures the training step, the data loader and each layer, and compares them with the device's limits."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from alexnet_cupy.backends.devices import describe
from alexnet_cupy.backends.interface import Device, synchronize
from alexnet_cupy.batch import Batch
from alexnet_cupy.checks import speed
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.layers.convolution import Convolution
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.split import Split, open_split, require_fit
from alexnet_cupy.pipelines.feeds.loaders import Loader, choose_loader, open_feeds
from alexnet_cupy.pipelines.feeds.plan import BatchPlan, TrainingPlan

log = logging.getLogger(__name__)

WARM_UP_BATCHES = 12  # more than a loader prefetches, so that no timed batch was ready beforehand
FEED_SECONDS = 2.0
DECODER_LOADS = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)


def bench(
    model: ModelSpec, devices: Sequence[Device], batch_size: int | None, data: Path | None, feed: LoaderOptions
) -> dict[str, Any]:
    batch_size = batch_size or model.training.batch_size
    with TemporaryDirectory() as scratch:
        split = open_split(data or synthetic_set(Path(scratch), model.input.size, train=32, val=1), "train")
        require_fit(model, split)
        loader = choose_loader(feed.loader, devices[0], [split])
        log.info("Measuring %s on %s.", model.name, describe(devices))
        report = {"model": model.name, "devices": describe(devices), "batch_size": batch_size, "loader": loader}
        return report | _measure(model, devices, batch_size, split, loader, replace(feed, no_cache=True))


def _measure(
    model: ModelSpec, devices: Sequence[Device], batch_size: int, split: Split, loader: Loader, feed: LoaderOptions
) -> dict[str, Any]:
    flops, bandwidth = speed.matmul_ceiling(devices[0]), speed.bandwidth_ceiling(devices[0])
    gpu_count, classes = len({device.gpu_id for device in devices}), max(speed.CLASSES, len(split.classes))
    build = partial(speed.bench_network, model, batch_size=batch_size, classes=classes)

    # Only one network exists at a time. Each is new, since timing a step trains it on one batch of noise.
    plain_layers = speed.layer_times(build(devices[:1], row_wise=False), lambda layer: isinstance(layer, Convolution))
    plain_seconds = speed.step_seconds(build(devices[:1], row_wise=False))
    layers, seconds = speed.layer_times(build(devices[:1])), speed.step_seconds(build(devices))
    network = build(devices)
    with _full_batches(network, split, loader, feed) as batches:
        feed_alone = _loader_throughput(network, batches)
        together = network.batch_size / speed.step_seconds(network, batches)
    sweep = []
    if loader == "dali" and devices[0].gpu_id is not None:
        for load in DECODER_LOADS:
            with _full_batches(network, split, loader, replace(feed, hw_decoder_load=load)) as batches:
                sweep.append({"load": load, "images_per_second": _loader_throughput(network, batches)})

    step_flops = speed.step_flops(model, classes, batch_size)
    step_bytes = speed.step_bytes(model, classes, batch_size, devices[0].dtype.itemsize)
    return {
        "images_per_second": {
            "step": batch_size / seconds,
            "feed": feed_alone,
            "feed_and_step": together,
            "plain_im2col_step": batch_size / plain_seconds,
        },
        "hw_decoder_loads": sweep,
        "matmul": {"ceiling_tflops": flops / 1e12, "share": step_flops / seconds / flops / gpu_count},
        "memory": {"ceiling_gb_per_second": bandwidth / 1e9, "share": step_bytes / seconds / bandwidth / gpu_count},
        "layers_ms": layers,
        "plain_im2col_layers_ms": plain_layers,
    }


@contextmanager
def _full_batches(network: Network, split: Split, loader: Loader, options: LoaderOptions) -> Iterator[Iterator[Batch]]:
    size = network.batch_size
    whole_batches = max(len(split) // size * size, size)
    plan = TrainingPlan(network.model, whole_batches, size, 0, split.eigenvalues, split.eigenvectors)
    plans = (BatchPlan(batch_plan.rows % len(split), batch_plan.views) for batch_plan in plan.batch_plans())
    with open_feeds(loader, options, network.input_stage, [(split, plans)]) as (batches,):
        yield batches


def _loader_throughput(network: Network, batches: Iterator[Batch]) -> float:
    """Returns the images per second of the data loader alone."""

    def take(count: int) -> int:
        taken = list(islice(batches, count))
        synchronize(network.devices[0].feed)  # DALI makes this stream wait for each batch
        return len(taken) * network.batch_size

    take(WARM_UP_BATCHES)
    images, start = 0, perf_counter()
    while perf_counter() - start < FEED_SECONDS:
        images += take(4)
    return images / (perf_counter() - start)
