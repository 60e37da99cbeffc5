"""The hand-written backward passes against finite differences, in float64."""

import numpy as np
import pytest

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import initial_weights
from tests.nets import CLASSES, build, mapped, random_batch, train
from tests.zoo import ZOO

NUDGE = 1e-6


def check_gradients(model, devices, **options):
    weights = mapped(np.float64, initial_weights(model, CLASSES, 0))
    network = build(model, [CpuDevice("fp64") for _ in range(devices)], 3, weights=weights, set_size=2, **options)
    batch, random = random_batch(model, CLASSES, 2), np.random.default_rng(1)

    def loss(name, part, nudge):
        network.assign({name: weights[name] | {part: weights[name][part] + nudge}})
        return train(network, batch, step=5, lr=0).mean_loss

    train(network, batch, step=5, lr=0)
    for name, gradients in network.read("gradient").items():
        for part, gradient in gradients.items():
            direction = random.standard_normal(gradient.shape)
            direction *= NUDGE / np.linalg.norm(direction)
            slope = (loss(name, part, direction) - loss(name, part, -direction)) / 2
            typical = NUDGE * np.sqrt(np.mean(gradient**2))
            assert typical > 0
            assert abs(slope - np.vdot(gradient, direction)) <= 1e-4 * typical, (name, part)
        network.assign({name: weights[name]})


@pytest.mark.parametrize("row_wise", [True, False], ids=["row_wise", "plain"])
@pytest.mark.parametrize("name", ZOO)
def test_every_kind_of_layer(name, row_wise):
    check_gradients(ZOO[name], devices=1, row_wise=row_wise)


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name].columns == 2])
def test_across_two_devices(name):
    check_gradients(ZOO[name], devices=2)


def test_all_eight_layers():
    check_gradients(read_model("mini"), devices=1)
