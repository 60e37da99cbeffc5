"""`bench`: measures the training step, the data loader and each layer, and compares them with the device's limits."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from alexnet_cupy.backends.devices import describe
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checks import speed
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.console import log
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.layers.convolution import Convolution
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.feeds.loaders import choose_loader
from alexnet_cupy.pipelines.jobs.forecast import FeedTrial, forecast

DECODER_LOADS = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)


def bench(
    model: ModelSpec, devices: Sequence[Device], batch_size: int | None, data: Path | None, feed: LoaderOptions
) -> dict[str, Any]:
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        if data and is_photos(data):
            photos = PhotoFolder(data)
            data = stack.enter_context(photos.prepared(photos.scaled(Preprocessing.of(model.input, {}))))
        split = open_split(data or synthetic_set(Path(scratch), model.input.size, train=32, val=1), "train")
        split.as_seen_with(Preprocessing(model.input.size))
        val_images = len(open_split(data, "val")) if data else 0
        return _measure(model, devices, batch_size or model.training.batch_size, split, val_images, feed)


def _measure(
    model: ModelSpec, devices: Sequence[Device], batch_size: int, split: Split, val_images: int, feed: LoaderOptions
) -> dict[str, Any]:
    loader = choose_loader(feed.loader, devices[0], [split])
    log.info("Measuring %s on %s.", model.name, describe(devices))
    flops, bandwidth = speed.matmul_ceiling(devices[0]), speed.bandwidth_ceiling(devices[0])
    gpu_count, classes = len({device.gpu_id for device in devices}), max(speed.CLASSES, len(split.classes))
    build = partial(speed.bench_network, model, batch_size=batch_size, classes=classes)

    # Only one network exists at a time. Each is new, since timing a step trains it on one batch of noise.
    plain_layers = speed.layer_times(build(devices[:1], row_wise=False), lambda layer: isinstance(layer, Convolution))
    plain_seconds = speed.step_seconds(build(devices[:1], row_wise=False))
    layers, seconds = speed.layer_times(build(devices[:1])), speed.step_seconds(build(devices))
    trial = FeedTrial(build(devices), split, loader, feed)
    feed_alone, together, sweep = trial.seconds_alone(), trial.seconds(), []
    if loader == "dali" and devices[0].gpu_id is not None:
        for load in DECODER_LOADS:
            alone = replace(trial, options=replace(feed, hw_decoder_load=load)).seconds_alone()
            sweep.append({"load": load, "images_per_second": batch_size / alone})

    step_flops = speed.step_flops(model, classes, batch_size)
    step_bytes = speed.step_bytes(model, classes, batch_size, devices[0].dtype.itemsize)
    about = {"model": model.name, "devices": describe(devices), "batch_size": batch_size, "loader": loader}
    return about | {
        "images_per_second": {
            "step": batch_size / seconds,
            "feed": batch_size / feed_alone,
            "feed_and_step": batch_size / together,
            "plain_im2col_step": batch_size / plain_seconds,
        },
        "hw_decoder_loads": sweep,
        "matmul": {"ceiling_tflops": flops / 1e12, "share": step_flops / seconds / flops / gpu_count},
        "memory": {"ceiling_gb_per_second": bandwidth / 1e9, "share": step_bytes / seconds / bandwidth / gpu_count},
        "layers_ms": layers,
        "plain_im2col_layers_ms": plain_layers,
        "run": forecast(trial, val_images, seconds, together) if val_images else None,
    }
