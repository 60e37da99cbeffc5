from dataclasses import replace

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.layers.convolution import RowWiseConvolution
from alexnet_cupy.models.weights import initial_weights
from tests.nets import CLASSES, TINY, assert_close, build, changes, devices_for, random_batch, train
from tests.zoo import ONE_COLUMN, ZOO

START = initial_weights(TINY, CLASSES, 0)


def moves_after_steps(devices, steps=4, **options):
    network = build(TINY, devices, **options)
    for step in range(steps):
        train(network, random_batch(TINY, CLASSES, 4, step), step)
    return changes(network.read(), START)


def test_one_device_and_two_agree_with_dropout_on(gpus):
    assert any(layer.type == "dropout" for layer in TINY.layers)
    one = moves_after_steps(choose_devices(gpus[:1], precision="fp32"))
    for ids in (gpus, [gpus[0]] * 2):
        assert_close(moves_after_steps(choose_devices(ids, precision="fp32")), one, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(moves_after_steps(choose_devices(gpus, precision="fp32"), seed=1), one, 1e-2)


def test_runs_repeat_bit_for_bit_in_any_order_of_threads(machine):
    first = moves_after_steps(choose_devices([0, 1]))
    machine.hardware.reverse_thread_order = True
    assert_close(moves_after_steps(choose_devices([0, 1])), first, 0)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("place", ["cpu", "two cpus"])
def test_weights_come_back_as_they_went_in(name, place, request):
    weights = initial_weights(ZOO[name], CLASSES, 3)
    assert_close(build(ZOO[name], devices_for(place, request)[: ZOO[name].columns], weights=weights).read(), weights, 0)


@pytest.mark.parametrize("place", ["cpu", "one gpu"])
def test_padding_weights_stay_at_zero(place, request):
    network = build(TINY, devices_for(place, request))
    for step in range(3):
        train(network, random_batch(TINY, CLASSES, 4, step), step)
    for layer in (network.weighted[0], network.weighted[-1]):
        inner = layer.weight.read()
        assert inner.size > START[layer.name]["weight"].size
        assert np.count_nonzero(inner) == START[layer.name]["weight"].size


def test_scores_come_back_in_order_while_the_host_runs_ahead(gpus):
    network, scores = build(TINY, choose_devices(gpus)), []
    batches = [random_batch(TINY, CLASSES, 1 + step % 4, step) for step in range(19)]
    for batch in batches:
        network.infer(batch)
        scores += network.collect()
    assert 0 < len(scores) < len(batches)
    scores += network.collect(everything=True)
    for batch, found in zip(batches, scores, strict=True):
        network.infer(batch)
        assert network.collect(everything=True) == [found]


@pytest.mark.parametrize("place", ["cpu", "one gpu"])
@pytest.mark.parametrize(
    ("biases", "top1", "top5"),
    [([6, 5, 4, 3, 2, 1, 0], 6, 2), ([0] * 7, 6, 2), ([np.nan] * 7, 7, 7)],
    ids=["ranked", "tied", "nan"],
)
def test_misses(biases, top1, top5, place, request):
    weights = START | {"fc8": {"weight": 0 * START["fc8"]["weight"], "bias": np.float32(biases)}}
    network = build(TINY, devices_for(place, request), batch_size=8, weights=weights)
    network.infer(replace(random_batch(TINY, CLASSES, 7), labels=np.arange(7, dtype=np.int32)))
    (scores,) = network.collect(everything=True)
    assert (scores.images, scores.top1_misses, scores.top5_misses) == (7, top1, top5)


@pytest.mark.parametrize("place", ["cpu", "one gpu"])
def test_a_nan_in_the_first_layer_reaches_the_loss(place, request):
    bias = START["conv1"]["bias"].copy()
    bias[3] = np.nan
    network = build(TINY, devices_for(place, request), weights=START | {"conv1": START["conv1"] | {"bias": bias}})
    assert np.isnan(train(network, random_batch(TINY, CLASSES, 4), 0).loss)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_training_tracks_the_fp32_curve(precision, gpus):
    """Smaller batches make training chaotic: any change of rounding then moves the curve by up to 15%."""
    patterns = random_batch(TINY, CLASSES, CLASSES).pixels

    def curve(devices):
        network, random, losses = build(TINY, devices, 16), np.random.default_rng(0), []
        for step in range(100):
            labels = random.integers(0, CLASSES, 16, np.int32)
            pixels = (patterns[labels] + random.normal(0, 20, (16, 28, 28, 3))).clip(0, 255).astype(np.uint8)
            losses.append(
                train(network, PixelBatch(labels, Augmentations.central(16, 28, 24), pixels), step, 0.002).mean_loss
            )
        return np.reshape(losses, (-1, 10)).mean(axis=1)

    full, narrow = curve(choose_devices(cpu=True)), curve(choose_devices(gpus, precision=precision))
    assert full[-1] < full[0] / 2
    assert np.abs(narrow - full).max() < 0.025 * full[0]


def test_corrupted_peer_copies_go_through_the_host(machine, caplog):
    expected = moves_after_steps(choose_devices([0, 1]))
    assert not caplog.text
    machine.hardware.corrupts_peer_copies = True
    assert_close(moves_after_steps(choose_devices([0, 1])), expected, 0)
    assert "go through the host" in caplog.text


def test_cards_without_peer_access(machine):
    expected = moves_after_steps(choose_devices([0, 1]))
    assert machine.peers == {(0, 1), (1, 0)}
    machine.reset(peer_access=False)
    assert_close(moves_after_steps(choose_devices([0, 1])), expected, 0)


@pytest.mark.parametrize("behaviour", ["misreads", "refuses"])
def test_a_cublas_that_dislikes_a_zero_stride_gets_plain_im2col(behaviour, machine, caplog):
    def row_wise_layers():
        return sum(isinstance(layer, RowWiseConvolution) for layer in build(TINY, choose_devices([0])).layers)

    expected = moves_after_steps(choose_devices([0], precision="fp32"))
    assert (row_wise_layers(), caplog.text) == (3, "")
    machine.hardware.zero_batch_stride = behaviour
    assert row_wise_layers() == 0
    assert "conv2 disagrees with plain im2col" in caplog.text
    assert_close(moves_after_steps(choose_devices([0], precision="fp32")), expected, 1e-5)


@pytest.mark.parametrize("ids", [[0], [0, 1]], ids=str)
def test_a_capture_that_another_thread_spoils_runs_uncaptured(ids, machine, caplog, monkeypatch):
    import cupy

    from tests.gpusim.capture import Capture

    expected, add = moves_after_steps(choose_devices(ids)), Capture.add

    def add_and_synchronise(capture, stream, operation):
        add(capture, stream, operation)
        if operation.name == "update":  # on the second stream, which has then joined the capture
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
                cupy.cuda.runtime.deviceSynchronize()

    monkeypatch.setattr(Capture, "add", add_and_synchronise)
    assert_close(moves_after_steps(choose_devices(ids)), expected, 0)
    assert caplog.text.count("Capturing a CUDA graph failed") == 1
    assert machine.faults == ["cudaDeviceSynchronize is not allowed during a capture"]
    machine.faults.clear()


def test_one_column_cannot_use_two_devices(gpus):
    with pytest.raises(AlexNetError, match="has one column"):
        build(ONE_COLUMN, choose_devices(gpus))
