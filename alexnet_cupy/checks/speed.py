"""The measurements of `bench`. Each is a median of timings between device events, after a warm-up, on random data."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, repeat
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, Batch, PixelBatch, Share, SharedBatch
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import weighted_layers
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.network.network import Network

CLASSES = 1000
CEILING_SIDE = 4096
ROUNDS = 5
SECONDS_PER_ROUND = 0.1
LEARNING_RATE = 1e-4  # low, so that the weights do not become NaN, which a GPU multiplies faster


def random_batch(model: ModelSpec, classes: int, images: int, seed: int = 0) -> PixelBatch:
    random, size = np.random.default_rng(seed), model.input.size
    top, left = random.integers(0, size - model.input.crop + 1, (2, images), np.int32)
    views = Augmentations(top, left, random.random(images) < 0.5, 10 * random.standard_normal((images, 3), np.float32))
    pixels = random.integers(0, 256, (images, size, size, 3), np.uint8)
    return PixelBatch(random.integers(0, classes, images, np.int32), views, pixels)


def random_mean(model: ModelSpec) -> NDArray[np.float32]:
    size = model.input.size
    return np.random.default_rng(0).uniform(100, 150, (size, size, 3)).astype(np.float32)


def seconds_each(device: Device, queue: Callable[[], object]) -> float:
    """Times one call of `queue`, which must put its work on the main stream or make that stream wait for it."""

    def timed(repeats: int) -> float:
        start, end = device.main.event(timed=True), device.main.event(timed=True)
        if device.gpu_id is not None:
            queue()  # so that the clock starts with the GPU already busy
        start.record()
        for _ in range(repeats):
            queue()
        end.record()
        end.synchronize()
        return end.seconds_since(start) / repeats

    timed(1)
    if (first := timed(1)) > SECONDS_PER_ROUND:
        return median([first, timed(1), timed(1)])
    return median(timed(max(1, round(SECONDS_PER_ROUND / max(first, 1e-5)))) for _ in range(ROUNDS))


def bench_network(
    model: ModelSpec, devices: Sequence[Device], batch_size: int, classes: int = CLASSES, row_wise: bool = True
) -> Network:
    gc.collect()  # networks have reference cycles, so the previous one may still hold its memory
    network = Network(model, classes, random_mean(model), devices, batch_size, row_wise=row_wise)
    network.assign(initial_weights(model, classes, seed=0))
    return network


def resident_batch(network: Network) -> SharedBatch:
    """Returns a batch of random pixels that every device has in its cache."""
    batch = random_batch(network.model, network.loss.probabilities.shape[1], network.batch_size)
    shares = [Share(device.empty(batch.pixels.shape, np.uint8)) for device in network.devices]
    for device, share in zip(network.devices, shares, strict=True):
        device.upload(batch.pixels, share.cache)
    return SharedBatch(batch.labels, batch.views, batch.rows, shares)


def step_seconds(network: Network, batches: Iterator[Batch] | None = None, validates: bool = False) -> float:
    """Times augmentation, forward, backward and update. Without `batches`, the pixels are already on the device."""
    batches = batches or repeat(resident_batch(network))
    steps = count()

    def step() -> None:
        if validates:
            network.infer(next(batches))
        else:
            network.train(next(batches), next(steps), LEARNING_RATE)
        network.collect()

    seconds = seconds_each(network.devices[0], step)
    network.collect(everything=True)
    return seconds


def layer_times(network: Network, only: Callable[[Layer], bool] = lambda layer: True) -> list[dict[str, Any]]:
    """Returns the milliseconds of each layer's forward pass, backward pass, and weight gradient with update.

    Each is timed alone, though a real step overlaps the last two. The network must be new and on one device.
    """
    (device,) = network.devices
    main, update = device.main, network.step.update
    # One step fills the buffers. Its learning rate is 0, because timing applies the same gradient thousands of times.
    network.train(resident_batch(network), step=0, lr=0)
    network.collect(everything=True)

    def milliseconds(*parts: Callable[[], None]) -> float:
        # A graph's launch takes as long as a small kernel, so each graph holds the work several times.
        times = 1 if device.gpu_id is None else 10

        def work() -> None:
            for part in parts * times:
                part()

        return 1000 * seconds_each(device, device.compile(work)) / times

    def time_layer(layer: Layer) -> dict[str, Any]:
        forward = milliseconds(partial(layer.forward, True))
        backward = 0 if layer is network.loss else milliseconds(layer.backward)
        learn = partial(layer.weight_gradient, main), partial(update, main, layer)
        weights = milliseconds(*learn) if layer.parameters else 0
        return {"layer": layer.name, "forward": forward, "backward": backward, "weights": weights}

    return [time_layer(layer) for layer in network.layers if only(layer)]


def step_flops(model: ModelSpec, classes: int, batch_size: int) -> int:
    """Counts three matrix products for each layer, but two for the first, whose input needs no gradient."""
    multiply_adds = [layer.multiply_adds for layer in weighted_layers(model, classes)]
    return 2 * batch_size * (3 * sum(multiply_adds) - multiply_adds[0])


def step_bytes(model: ModelSpec, classes: int, batch_size: int, itemsize: int) -> int:
    """Returns the bytes that the products and updates must read and write, not counting im2col's copies."""
    layers = weighted_layers(model, classes)
    # Maps and their gradients are each written once. An input is then read 3 times in all, and an output 4 times.
    maps = batch_size * sum(5 * layer.input.units + 6 * layer.output.units for layer in layers)
    # Two products read a weight; its gradient is written and read; so are its fp32 master and momentum.
    return maps * itemsize + sum(layer.parameters for layer in layers) * (4 * itemsize + 16)


def matmul_ceiling(device: Device) -> float:
    """Returns the FLOP/s of one large square matrix product."""
    side = CEILING_SIDE
    left, right, product = (device.empty((side, side)) for _ in range(3))
    device.upload(np.random.default_rng(0).standard_normal((side, side), np.float32) / 8, left)
    device.main.copy(left, right)
    return 2 * side**3 / seconds_each(device, device.compile(partial(device.main.matmul, left, right.T, product)))


def bandwidth_ceiling(device: Device) -> float:
    """Returns the bytes read plus written per second, in a copy far larger than any cache."""
    source, target = (device.zeros((16 * CEILING_SIDE**2,), np.uint8) for _ in range(2))
    device.upload(np.ones(source.shape, np.uint8), source)
    return 2 * int(source.nbytes) / seconds_each(device, partial(device.main.copy, source, target))
