"""A layer that declares more than a weight and a bias needs no change to saving, loading or the optimiser."""

from dataclasses import replace

import numpy as np
import pytest

from alexnet_cupy.backends.interface import ActivationRule
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.layers.activation import FusedActivation
from alexnet_cupy.layers.base import LayerArray, Maps
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.models.geometry import Shape, Window
from alexnet_cupy.models.shapes import ArraySpec, ShapedLayer
from alexnet_cupy.network import assembly
from tests.commands import succeed
from tests.nets import CLASSES, TINY, assert_close, build, devices_for, random_batch, save_random_weights, train


class Extended(Dense):
    """fc6 gains a parameter, whose gradient is always 1, and a buffer, which copies it as of the forward pass."""

    def __init__(self, name, input, units, *rest):
        super().__init__(name, input, units, *rest)
        if name == "fc6":
            self.arrays["gain"] = LayerArray(self.device, (units,), learning=True)
            self.arrays["seen"] = LayerArray(self.device, (units,), learning=False)
            self.device.upload(np.ones(units), self.arrays["gain"].parts)

    def forward(self, training):
        super().forward(training)
        if self.name == "fc6":
            self.device.main.copy(self.arrays["gain"].value, self.arrays["seen"].value)


@pytest.fixture
def extended(monkeypatch):
    def arrays(layer, usual=ShapedLayer.arrays.fget):
        shape = (layer.output.channels,)
        more = {"gain": ArraySpec(shape, constant=3), "seen": ArraySpec(shape, learns=False)}
        return usual(layer) | (more if layer.name == "fc6" else {})

    monkeypatch.setattr(ShapedLayer, "arrays", property(arrays))
    monkeypatch.setattr(assembly, "Dense", Extended)


@pytest.mark.parametrize("place", ["cpu", "two gpus"])
def test_a_third_parameter_learns_and_a_buffer_is_only_saved(place, extended, request, tmp_path):
    file, batch = save_random_weights(tmp_path / "w.h5", TINY), random_batch(TINY, CLASSES, 4)
    network = build(TINY, devices_for(place, request), weights=file.weights)
    for step in range(2):
        train(network, batch, step, lr=0.01)
    weights, momentum, move = network.read(), network.read("velocity"), 0.01 * TINY.training.bias_rate_factor
    assert weights["fc6"]["gain"] == pytest.approx(3 - move - 1.9 * move)
    assert weights["fc6"]["seen"] == pytest.approx(3 - move)
    assert list(momentum["fc6"]) == ["weight", "bias", "gain"]

    write_weights(tmp_path / "w.h5", replace(file, weights=weights, momentum=momentum))
    saved, resumed = read_weights(tmp_path / "w.h5", with_momentum=True), build(TINY, devices_for("cpu", request))
    resumed.assign(saved.weights, saved.momentum)
    assert_close(resumed.read(), weights, 0)
    assert_close(resumed.read("velocity"), momentum, 0)

    succeed("export", "--weights", tmp_path / "w.h5", "--out", tmp_path / "w.safetensors")
    succeed("import", tmp_path / "w.safetensors", "--out", tmp_path / "back.h5")
    assert_close(read_weights(tmp_path / "back.h5").weights, weights, 0)


@pytest.mark.parametrize("place", ["cpu", "one gpu"])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_an_activation_needs_no_bias(activation, place, request):
    (device,), (x, dy) = devices_for(place, request), np.random.default_rng(0).standard_normal((2, 4, 3, 3, 16))
    input = Maps.new(device, 4, Shape(3, 3, 16), has_gradient=True)
    layer = FusedActivation("alone", ActivationRule(Window(1, 1, 0, 0, 3, 3), activation), input)
    device.upload(x, input.value)
    device.upload(dy, layer.output.gradient)
    layer.forward(training=True)
    layer.backward()
    y, slope = {
        "relu": (np.maximum(x, 0), x > 0),
        "tanh": (np.tanh(x), np.cosh(x) ** -2),
        "sigmoid": (0.5 + np.tanh(x / 2) / 2, np.cosh(x / 2) ** -2 / 4),
    }[activation]
    assert_close(device.download(layer.output.value), y, 1e-5)
    assert_close(device.download(input.gradient), dy * slope, 1e-5)
