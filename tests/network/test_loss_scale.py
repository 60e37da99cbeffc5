import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.weights import by_full_name, initial_weights
from alexnet_cupy.network import sgd
from tests.nets import CLASSES, TINY, assert_close, build, random_batch, train

BATCH = random_batch(TINY, CLASSES, 4)


def scales(network):
    return [network.loss_scale.read(device) for device in network.devices]


@pytest.mark.parametrize("column", [0, 1])
def test_an_overflow_in_one_column_skips_the_step_in_both(column, gpus):
    # Shrinking one column's conv1 and enlarging its conv2 keeps the forward pass in range, but only that
    # column's gradient is enlarged on the way back, after the last exchange.
    weights = initial_weights(TINY, CLASSES, 0)
    np.split(weights["conv1"]["weight"], 2)[column][...] /= 4000
    np.split(weights["conv2"]["weight"], 2)[column][...] *= 4000
    network = build(TINY, choose_devices(gpus, precision="fp16"), weights=weights)

    assert np.isfinite(train(network, BATCH, 0).loss)
    halves = np.split(network.read("gradient")["conv1"]["weight"], 2)
    assert not np.isfinite(halves[column]).all()
    assert np.isfinite(halves[1 - column]).all()
    assert_close(network.read(), weights, 0)
    assert not any(array.any() for array in by_full_name(network.read("velocity")).values())
    assert scales(network) == [(sgd.INITIAL_LOSS_SCALE / 2, 0)] * 2

    while scales(network)[0][1] == 0 and scales(network)[0][0] > 1:
        train(network, BATCH, 0)
    assert all(np.isfinite(array).all() and array.any() for array in by_full_name(network.read("velocity")).values())


@pytest.mark.parametrize("devices", [1, 2])
def test_the_scale_doubles_after_enough_good_steps(devices, gpus, monkeypatch):
    monkeypatch.setattr(sgd, "STEPS_BEFORE_DOUBLING", 3)
    monkeypatch.setattr(sgd, "INITIAL_LOSS_SCALE", 16)
    network = build(TINY, choose_devices(gpus[:devices], precision="fp16"))
    for step in range(7):
        train(network, BATCH, step)
    assert scales(network) == [(64, 1)] * devices


def test_cards_without_bf16_default_to_fp16(machine):
    assert choose_devices([0, 1])[0].precision == "bf16"
    machine.hardware.compute_capability = (7, 5)
    assert choose_devices([0, 1])[0].precision == "fp16"
    with pytest.raises(AlexNetError, match="too old for bf16"):
        choose_devices([0], precision="bf16")
