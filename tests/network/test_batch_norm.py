"""What the parity and gradient tests leave open: padding, freezing, overflow, and large means."""

import numpy as np
import pytest
import torch

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.checks.whole_step import without_idle_biases
from alexnet_cupy.models.reading import ablate, validate_model
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.training.fine_tuning import frozen_layers
from tests.nets import (
    CLASSES,
    TINY,
    TINY_MODERN,
    assert_close,
    build,
    devices_for,
    logits,
    random_batch,
    save_random_weights,
    train,
)
from tests.pytorch_reference import Reference

PLACES = ["cpu", "two gpus"]


@pytest.mark.parametrize(("place", "precision", "tolerance"), [("cpu", "fp64", 1e-11), ("two gpus", "fp32", 1e-4)])
def test_padding_counts_for_nothing(place, precision, tolerance, request):
    """Five images: a whole group, a short one, and in the larger batch an empty one that held images before."""
    batch = random_batch(TINY_MODERN, CLASSES, 5)
    padded = build(TINY_MODERN, devices_for(place, request, precision), 12, set_size=5)
    exact = build(TINY_MODERN, devices_for("cpu", request, "fp64"), 5)
    start = exact.read()
    train(padded, random_batch(TINY_MODERN, CLASSES, 12, seed=1), 0, lr=0)
    padded.assign(start)
    assert train(padded, batch, 1).loss == pytest.approx(train(exact, batch, 1).loss, rel=1e-6)
    assert_close(padded.read("gradient"), exact.read("gradient"), tolerance)
    assert_close(padded.read(), exact.read(), tolerance)


@pytest.mark.parametrize("place", PLACES)
def test_at_test_time_the_running_averages_stand_in(place, request, tmp_path):
    file, batch = save_random_weights(tmp_path / "w.h5", TINY_MODERN), random_batch(TINY_MODERN, CLASSES, 4)
    network = build(TINY_MODERN, devices_for(place, request), weights=file.weights, learning=False, input_gradient=True)
    reference = Reference(TINY_MODERN, file.weights, file.mean)
    dy = np.random.default_rng(0).normal(size=(4, CLASSES))
    (expected := reference.logits(batch)).backward(torch.tensor(dy))
    assert_close(logits(network, batch), expected.detach().numpy(), 1e-5)
    network.backpropagate(dy)
    assert_close(network.read_input_gradient(), reference.crops.grad.numpy(), 1e-4)
    assert_close(network.read(), file.weights, 0)


def test_a_frozen_layer_takes_its_norm_with_it(request, tmp_path):
    file, batch = save_random_weights(tmp_path / "w.h5", TINY_MODERN), random_batch(TINY_MODERN, CLASSES, 4)
    assert frozen_layers(TINY_MODERN, "conv1") == ["conv1", "norm1"]
    network = build(
        TINY_MODERN, devices_for("cpu", request), 4, 7, file.weights, frozen=frozen_layers(TINY_MODERN, "conv2")
    )
    tested = logits(network, batch)
    train(network, batch, 0)
    assert_close(network.loss.logits.value[:, 0, 0, :CLASSES], tested, 0)
    after = network.read()
    assert not np.array_equal(after.pop("fc8")["weight"], file.weights.pop("fc8")["weight"])
    assert_close(after, file.weights, 0)


def test_a_step_that_overflows_leaves_the_averages_alone(gpus):
    network, batch = build(TINY_MODERN, choose_devices(gpus, precision="fp16")), random_batch(TINY_MODERN, CLASSES, 4)
    network.loss_scale.assign(16, 0)
    train(network, batch, 0)
    before = network.read()
    assert before["norm1"]["mean"].all()
    batch.views.lighting[...] = 1e9
    train(network, batch, 1)
    assert_close(network.read(), before, 0)


@pytest.mark.parametrize("place", ["cpu", "one gpu"])
def test_a_large_mean_does_not_swamp_the_variance(place, request):
    (device,), x = devices_for(place, request), np.float32(1e4 + np.random.default_rng(0).normal(size=(2, 9, 9, 8)))
    maps, moments = device.empty(x.shape), device.empty((2, 2, 8))
    device.upload(x, maps)
    device.main.image_moments(maps, moments)
    assert_close(device.download(moments)[1], np.float64(x).var(axis=(1, 2)), 1e-4)


def test_it_can_take_the_place_of_lrn_with_no_other_change():
    table = TINY.model_dump()
    table["layers"] = [{"type": "batch_norm"} if row["type"] == "lrn" else row for row in table["layers"]]
    arrays = declared_arrays(model := validate_model(table, "a test"), CLASSES)
    assert [list(arrays[name]) for name in ("conv1", "norm1")] == [
        ["weight", "bias"],
        ["gain", "bias", "mean", "variance"],
    ]
    assert model.layers[1].activation == "none"
    assert list(declared_arrays(TINY_MODERN, CLASSES)["conv1"]) == ["weight"]
    assert [layer.activation for layer in ablate(TINY_MODERN, activation="sigmoid").layers[:2]] == ["none", "sigmoid"]


@pytest.mark.parametrize(("replicas", "starts"), [(1, [0]), (2, [0, 64]), (3, [0, 64, 128]), (4, [0, 32, 64, 96])])
def test_no_replica_splits_a_group(replicas, starts):
    world = ProcessGroup()
    world.size = replicas
    for world.rank, start in enumerate(starts):
        assert world.places(100, together=32).start == start


def test_check_does_not_compare_a_gradient_that_is_only_rounding(request):
    table = TINY_MODERN.model_dump()
    table["layers"][1]["activation"] = "none"  # its bias goes through a maximum and conv2, and norm2 takes it away
    model = validate_model(table, "a test")

    def gradient(model):
        train(network := build(model, devices_for("cpu", request, "fp64")), random_batch(model, CLASSES, 4), 0)
        return np.abs(network.read("gradient")["norm1"]["bias"]).max()

    assert gradient(model) < 1e-12 < 1e-3 < gradient(without_idle_biases(model))
    assert without_idle_biases(TINY_MODERN) == TINY_MODERN
