"""Small models, random batches and comparisons, shared by the tests."""

from pathlib import Path

import numpy as np
from numpy.random import default_rng

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.backends.interface import relative_error
from alexnet_cupy.checkpoint.weights_file import WeightsFile, write_weights
from alexnet_cupy.checks.speed import random_batch, random_mean  # noqa: F401
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import by_full_name, initial_weights
from alexnet_cupy.network.network import Network

TINY_FILE = Path(__file__).with_name("tiny.toml")
TINY = read_model(str(TINY_FILE))
TINY_MODERN_FILE = Path(__file__).with_name("tiny-modern.toml")
TINY_MODERN = read_model(str(TINY_MODERN_FILE))
CLASSES = 7


def devices_for(place, request, precision="fp32"):
    """`place` is "cpu", "two cpus", "one gpu" or "two gpus"."""
    count = 2 if place.startswith("two") else 1
    if "cpu" in place:
        return [CpuDevice(precision) for _ in range(count)]
    return choose_devices(request.getfixturevalue("gpus")[:count], precision=precision)


def build(model, devices, batch_size=4, classes=CLASSES, weights=None, **options):
    network = Network(model, classes, random_mean(model), devices, batch_size, **options)
    network.assign(weights or initial_weights(model, classes, seed=0))
    return network


def save_random_weights(path, model, classes=CLASSES, seed=0):
    keys = [f"class{number}" for number in range(classes)] if isinstance(classes, int) else classes
    file = WeightsFile(model, keys, keys, random_mean(model), initial_weights(model, len(keys), seed))
    for arrays in file.weights.values():
        if "variance" in arrays:  # ones and zeros would hide a mix-up
            for array, values in zip(arrays.values(), default_rng(seed).random((4, len(arrays["gain"]))), strict=True):
                array += values - 0.5
    write_weights(path, file)
    return file


def train(network, batch, step, lr=0.01):
    network.train(batch, step, lr)
    return network.collect(everything=True)[0]


def logits(network, batch):
    network.infer(batch)
    network.collect(everything=True)
    return network.read_logits()[: len(batch.labels)]


def mapped(function, weights, *more):
    """`function` of each array, and of its namesakes in `more`."""
    return {
        layer: {name: function(array, *(other[layer][name] for other in more)) for name, array in arrays.items()}
        for layer, arrays in weights.items()
    }


def changes(after, before):
    """Weights hardly move in a few steps, so comparing them whole would pass with no update at all."""
    return mapped(lambda old, new: np.float64(new) - old, before, after)


def assert_close(found, expected, tolerance):
    """For arrays, or for weights by layer."""
    found, expected = (by_full_name(x) if isinstance(x, dict) else {"": x} for x in (found, expected))
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) <= tolerance, errors
