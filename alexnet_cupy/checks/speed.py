"""`bench`'s measurements: medians between events on the device, after a warm-up, on random data."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from statistics import median
from typing import Any

import numpy as np

from alexnet_cupy.backends.interface import ARITHMETIC, Device, Learner
from alexnet_cupy.batch import Batch, CachedBatch
from alexnet_cupy.checks.random_data import random_batch, random_mean
from alexnet_cupy.layers.base import Layer
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import weighted_layers
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.network.network import Network

CLASSES = 1000
CEILING_SIDE = 4096
ROUNDS = 5
SECONDS_PER_ROUND = 0.1
RATE = 1e-4  # low, so that noise cannot drive the weights to NaN, which a card multiplies faster


def seconds_each(device: Device, queue: Callable[[], object]) -> float:
    """`queue` must put its work on the main stream, or end with that stream waiting for it."""

    def timed(repeats: int) -> float:
        start, end = device.main.event(timed=True), device.main.event(timed=True)
        if device.gpu_id is not None:
            queue()  # so that the clock starts with the card already busy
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
    model: ModelSpec, devices: Sequence[Device], batch_size: int, classes: int = CLASSES, compact: bool = True
) -> Network:
    gc.collect()  # a network refers to itself, so the one before this may still hold its memory
    network = Network(model, classes, random_mean(model), devices, batch_size, compact=compact)
    network.assign(initial_weights(model, classes, seed=0))
    return network


def resident_batch(network: Network) -> Batch:
    """Random pixels, in the cache if they fit."""
    pixels = random_batch(network.model, network.loss.probabilities.shape[1], network.batch_size)
    if not network.intake.can_cache(network.batch_size):
        return pixels
    network.intake.cache(network.batch_size, [pixels.pixels])
    return CachedBatch(pixels.labels, pixels.views, np.arange(network.batch_size))


def step_seconds(network: Network, batches: Iterator[Batch] | None = None) -> float:
    """Augmentation, forward, backward and update. Without `batches`, of pixels already on the device."""
    batches = batches or repeat(resident_batch(network))
    steps = count()

    def step() -> None:
        network.train(next(batches), next(steps), RATE)
        network.collect()

    seconds = seconds_each(network.devices[0], step)
    network.collect(everything=True)
    return seconds


@dataclass(frozen=True)
class LayerTime:
    """Milliseconds, each part alone on one stream. In a step the third overlaps the backward pass."""

    layer: str
    forward: float
    backward: float
    weights: float
    """Their gradient and update."""


def layer_times(network: Network, only: Callable[[Layer], bool] = lambda layer: True) -> list[LayerTime]:
    """For a new network on one device. Its weights stay as they are."""
    (device,) = network.devices
    # One step fills the buffers with real values. Its rate of 0 stays, since its gradient is then applied
    # thousands of times.
    network.train(resident_batch(network), step=0, rate=0)
    network.collect(everything=True)

    def milliseconds(work: Callable[[], None]) -> float:
        # A graph's launch takes as long as a small kernel, so each graph holds the work several times.
        times = 1 if device.gpu_id is None else 10
        return 1000 * seconds_each(device, device.compile(partial(_repeat, work, times))) / times

    return [
        LayerTime(
            layer.name,
            milliseconds(partial(layer.forward, True)),
            0 if layer is network.loss else milliseconds(layer.backward),
            milliseconds(partial(_learn, network, layer)) if isinstance(layer, WeightedLayer) else 0,
        )
        for layer in filter(only, network.layers)
    ]


def _repeat(work: Callable[[], None], times: int) -> None:
    for _ in range(times):
        work()


def _learn(network: Network, layer: WeightedLayer) -> None:
    layer.weight_gradient(layer.device.main)
    network.sgd.update(layer.device.main, layer)


def step_flops(model: ModelSpec, classes: int, batch_size: int) -> int:
    """Three products for each layer, but two for the first, whose input needs no gradient."""
    multiply_adds = [layer.multiply_adds for layer in weighted_layers(model, classes)]
    return 2 * batch_size * (3 * sum(multiply_adds) - multiply_adds[0])


def step_bytes(network: Network) -> int:
    """The arrays that a step's operations are given, summed. The network must be on one device."""
    (device,), total = network.devices, Counter[str]()

    def add(name: str, *arguments: Any) -> None:
        arrays = [
            x for item in arguments for x in (item if isinstance(item, tuple) else [item]) if hasattr(x, "strides")
        ]
        # An update writes the momentum and the master weights that it reads.
        arrays += 2 * [item.velocity for item in arguments if isinstance(item, Learner)]
        # Patches overlap, so such a view holds no more than its span.
        total[name] += sum(min(x.nbytes, x.itemsize + int(np.dot(np.subtract(x.shape, 1), x.strides))) for x in arrays)

    for name in ARITHMETIC:
        setattr(device.main, name, partial(add, name))
    try:
        for layer in network.layers:
            layer.forward(True)
            layer.backward()
            if isinstance(layer, WeightedLayer):
                _learn(network, layer)
    finally:
        for name in ARITHMETIC:
            delattr(device.main, name)
    return total.total()


def matmul_ceiling(device: Device) -> float:
    """FLOP/s of one large square product."""
    side = CEILING_SIDE
    left, product = device.empty((side, side)), device.empty((side, side))
    device.upload(np.random.default_rng(0).standard_normal((side, side), np.float32) / 8, left)
    right = device.empty((side, side))
    device.main.copy(left, right)
    return 2 * side**3 / seconds_each(device, device.compile(partial(device.main.matmul, left, right.T, product)))


def bandwidth_ceiling(device: Device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than any cache."""
    source, target = (device.zeros((16 * CEILING_SIDE**2,), np.uint8) for _ in range(2))
    device.upload(np.ones(source.shape, np.uint8), source)
    return 2 * int(source.nbytes) / seconds_each(device, partial(device.main.copy, source, target))
