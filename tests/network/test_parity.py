"""Logits, every gradient and the weights after several steps, against an independent model in PyTorch."""

from functools import lru_cache

import numpy as np
import pytest
import torch

from alexnet_cupy.models.reading import ablate, read_model
from alexnet_cupy.models.weights import by_full_name, initial_weights
from tests.marks import further
from tests.nets import CLASSES, TINY, assert_close, build, devices_for, logits, mapped, random_batch, random_mean, train
from tests.pytorch_reference import Reference
from tests.zoo import SMOOTH, ZOO

PLACES = ["cpu", "one gpu", "two gpus"]
LEARNING_RATES = np.array([0.01, 0.01, 0.002])  # a drop shows whether lr is inside the momentum, as in the paper
SEED = 12345


def steps_for(model, classes, size):
    """(batch, step, lr). The lr shrinks with the batch, or the full-size nets would blow up."""
    batches = [random_batch(model, classes, images, seed) for seed, images in enumerate((size, size - 1, size), 1)]
    return list(zip(batches, range(3), LEARNING_RATES * size / model.training.batch_size, strict=True))


@lru_cache(maxsize=1)
def expected_run(model, classes, size):
    start, (first, *rest) = initial_weights(model, classes, 0), steps_for(model, classes, size)
    reference = Reference(model, start, random_mean(model), SEED)
    first_logits = reference.logits(first[0]).detach().numpy()
    first_loss, gradients = reference.train(*first)
    losses = [first_loss, *(reference.train(*step, full_batch=size)[0] for step in rest)]
    return start, first_logits, losses, gradients, reference


def compare(model, devices, close, gradients_close, classes=CLASSES, size=4, **options):
    start, first_logits, losses, gradients, reference = expected_run(model, classes, size)
    network = build(model, devices, size, classes, start, seed=SEED, **options)
    first, *rest = steps_for(model, classes, size)
    scale, _ = network.loss_scale.read(devices[0])

    assert_close(logits(network, first[0]), first_logits, close)
    found_losses = [train(network, *first).mean_loss]
    assert_close(mapped(lambda array: array / scale, network.read("gradient")), gradients, gradients_close)
    found_losses += [train(network, *step).mean_loss for step in rest]
    assert_close(found_losses, losses, close)
    assert_close(network.read("velocity"), reference.velocity, gradients_close)

    # Weights hardly move, so they are judged by how far they did, and by the last bit that stores them.
    last_bit = np.finfo(devices[0].master_dtype).eps
    found, expected, initial = map(by_full_name, (network.read(), reference.read(), start))
    for name in initial:
        moved, size = np.linalg.norm(expected[name] - initial[name]), np.linalg.norm(initial[name])
        assert np.linalg.norm(found[name] - expected[name]) <= gradients_close * moved + last_bit * size, name


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ZOO)
def test_every_kind_of_layer(name, place, request):
    compare(ZOO[name], devices_for(place, request)[: ZOO[name].columns], 1e-5, 1e-4)


@pytest.mark.parametrize("place", PLACES)
def test_plain_im2col(place, request):
    compare(TINY, devices_for(place, request), 1e-5, 1e-4, row_wise=False)


@pytest.mark.parametrize("place", PLACES)
def test_unfused(place, request):
    compare(TINY, devices_for(place, request), 1e-5, 1e-4, fused=False)
    assert len(build(TINY, devices_for("cpu", request), fused=False).layers) == len(TINY.layers) + 1  # and the loss


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_the_gradient_by_the_input_though_nothing_learns(fused, place, request):
    start, batch = initial_weights(TINY, CLASSES, 0), random_batch(TINY, CLASSES, 4)
    network = build(TINY, devices_for(place, request), learning=False, fused=fused, input_gradient=True)
    reference = Reference(TINY, start, random_mean(TINY))
    reference.logits(batch).backward(torch.tensor(dy := np.random.default_rng(0).normal(size=(4, CLASSES))))
    for _ in range(2):  # the second pass must not race with the first, or add to it
        network.infer(batch)
        network.backpropagate(dy)
        network.collect()
    network.collect(everything=True)
    assert_close(network.read_input_gradient(), reference.crops.grad.numpy(), 1e-4)
    assert not any(layer.parameters for layer in network.layers)
    assert_close(network.read(), start, 0)


@pytest.mark.parametrize(
    ("preset", "place"),
    [
        *(("alexnet", place) for place in ("cpu in fp64", *PLACES)),
        *(("alexnet-paper", place) for place in ("cpu in fp64", "cpu")),
        *(pytest.param("alexnet-paper", place, marks=further) for place in PLACES[1:]),
    ],
)
def test_full_size(preset, place, request):
    """Among a million units, fp32's rounding flips a ReLU or a pooling winner now and then."""
    precision, *tolerances = ("fp64", 1e-12, 1e-10) if "fp64" in place else ("fp32", 1e-5, 5e-3)
    compare(read_model(preset), devices_for(place, request, precision), *tolerances, classes=1000, size=2)


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 4e-3), ("tf32", 4e-3)])
def test_narrow_precisions(precision, tolerance, place, request):
    compare(SMOOTH, devices_for(place, request, precision), tolerance, tolerance)


@pytest.mark.parametrize("without", ["lrn", "overlap", "dropout"])
def test_ablations(without, request):
    compare(ablate(TINY, [without]), devices_for("cpu", request), 1e-5, 1e-4)


@pytest.mark.parametrize("place", PLACES[:2])
def test_the_first_of_tied_maxima_takes_the_gradient(place, request):
    """With no weights conv1's maps are its biases, so every window is one tie. PyTorch also picks the first."""
    start, batch = initial_weights(TINY, CLASSES, 0), random_batch(TINY, CLASSES, 4)
    start["conv1"] = {"weight": 0 * start["conv1"]["weight"], "bias": np.linspace(0.5, 1, 16, dtype=np.float32)}
    network = build(TINY, devices_for(place, request), weights=start)
    train(network, batch, 0)
    assert_close(network.read("gradient"), Reference(TINY, start, random_mean(TINY)).train(batch, 0, 0)[1], 1e-4)
