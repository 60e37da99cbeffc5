"""Winograd's convolution. `test_parity.py` also meets it, in the full-size nets."""

import numpy as np
import pytest

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.layers import winograd
from alexnet_cupy.layers.winograd import WinogradConvolution
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import initial_weights
from tests.nets import CLASSES, assert_close, build, devices_for, logits, random_batch, train
from tests.network.test_gradients import check_gradients
from tests.network.test_parity import compare
from tests.zoo import TRANSFORMED

BATCH = random_batch(TRANSFORMED, CLASSES, 4)


def transformed_layers(network):
    return [layer.name for layer in network.layers if isinstance(layer, WinogradConvolution)]


@pytest.fixture
def everywhere(monkeypatch):
    monkeypatch.setattr(winograd, "TRANSFORM_COST", 0)
    assert len(transformed_layers(build(TRANSFORMED, [CpuDevice()]))) == 4


@pytest.mark.parametrize(
    ("preset", "first"), [("alexnet", 2), ("mini", 2), ("mini-modern", 3)], ids=["alexnet", "mini", "mini-modern"]
)
def test_where_the_presets_use_it(preset, first):
    network = build(read_model(preset), [CpuDevice()], 1, learning=False)
    assert transformed_layers(network) == [f"conv{number}" for number in range(first, 6)]


@pytest.mark.parametrize("options", [{"row_wise": False}, {"winograd": False}], ids=str)
def test_plain_and_unfused_nets_do_without(options):
    assert not transformed_layers(build(read_model("mini"), [CpuDevice()], **options))


@pytest.mark.parametrize("place", ["cpu", "two cpus"])
def test_against_pytorch(place, everywhere, request):
    compare(TRANSFORMED, devices_for(place, request), 1e-5, 1e-4)


@pytest.mark.parametrize("preset", ["mini", "mini-modern"])
def test_the_small_presets_against_pytorch(preset):
    compare(read_model(preset), [CpuDevice("fp64")], 1e-12, 1e-10)


def test_against_finite_differences(everywhere):
    check_gradients(TRANSFORMED, devices=1)


def test_a_gradient_passes_through_a_frozen_layer(everywhere):
    networks = [build(TRANSFORMED, [CpuDevice()], frozen=["layer1"], row_wise=fast) for fast in (True, False)]
    for network in networks:
        train(network, BATCH, 0)
    found, expected = (network.read("gradient")["layer0"] for network in networks)
    assert_close({"layer0": found}, {"layer0": expected}, 1e-4)


def test_filters_are_transformed_again_when_they_are_assigned(everywhere):
    other = initial_weights(TRANSFORMED, CLASSES, seed=1)
    network = build(TRANSFORMED, [CpuDevice()], learning=False)
    logits(network, BATCH)
    network.assign(other)
    assert_close(logits(network, BATCH), logits(build(TRANSFORMED, [CpuDevice()], weights=other), BATCH), 0)


@pytest.mark.parametrize("size", [3, 5])
def test_a_nan_reaches_all_that_it_would_by_im2col_and_no_other_image(size, everywhere):
    def nans(row_wise):
        network = build(TRANSFORMED, [CpuDevice()], row_wise=row_wise, fused=row_wise, input_gradient=True)
        train(network, BATCH, 0)
        layer = network.weighted[size == 5]
        layer.input.value[1, 7, 4, 1] = np.nan
        layer.forward(training=True)
        output = layer.product.value.copy()
        layer.product.value[...] = 1
        layer.output.gradient[2] = np.nan
        layer.backward()
        layer.weight_gradient(layer.device.main)
        weights = layer.to_file({"weight": layer.weight.read_gradient()})["weight"]
        return [np.isnan(array) for array in (output, layer.input.gradient, weights)]

    found, expected = nans(True), nans(False)
    assert all(theirs.any() and ours[theirs].all() for ours, theirs in zip(found, expected, strict=True))
    assert [list(np.flatnonzero(maps.any(axis=(1, 2, 3)))) for maps in found[:2]] == [[1], [2]]
