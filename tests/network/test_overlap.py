"""What runs beside each crossing. `test_races.py` proves the order safe, and `test_parity.py` the result right."""

import pytest

from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network.overlap import MicroBatched, deferred_updates, forward_order
from tests.nets import CLASSES, TINY, assert_close, build, changes, devices_for, random_batch, train

MINI = read_model("mini")  # which has alexnet's layers


def plan(place, request, **options):
    """Of the first device: the layers that go forward whole, and whose weights are due after which layer."""
    network = build(MINI, devices := devices_for(place, request), **options)
    order = [stage for stage in forward_order(network.layers, devices) if not isinstance(stage, MicroBatched)]
    due = deferred_updates(
        network.layers, [layer for layer in network.layers if layer.parameters and layer.device is devices[0]]
    )
    whole = [layer.name for layer in order if layer in network.weighted and layer.device is devices[0]]
    return whole, {layer.name: [other.name for other in trainable] for layer, trainable in due.items()}


def test_on_two_devices_every_long_crossing_has_work_beside_it(gpus, request):
    whole, due = plan("two gpus", request)
    assert whole == ["fc6", "fc7", "fc8"]
    assert due == {
        "fc7": ["fc8"],
        "fc6": ["fc7"],
        "conv3": ["fc6", "conv5", "conv4", "conv3"],
        "conv2": ["conv2"],
        "conv1": ["conv1"],
    }


def test_nothing_waits_for_a_gradient_that_does_not_cross(request):
    _, due = plan("two cpus", request, frozen=["conv1", "conv2"])
    assert due == {"fc7": ["fc8"], "fc6": ["fc7", "fc6"], "conv5": ["conv5"], "conv4": ["conv4"], "conv3": ["conv3"]}


def test_on_one_device_nothing_is_divided_or_deferred(request):
    whole, due = plan("cpu", request)
    assert len(whole) == 8
    assert due == {name: [name] for name in whole}


@pytest.mark.parametrize("images", [1, 3])
def test_a_batch_need_not_have_halves(images, gpus, request):
    one, two = (build(TINY, devices_for(place, request), images) for place in ("cpu", "two gpus"))
    start, batch = one.read(), random_batch(TINY, CLASSES, images)
    assert train(two, batch, 0).mean_loss == pytest.approx(train(one, batch, 0).mean_loss, rel=1e-5)
    assert_close(changes(two.read(), start), changes(one.read(), start), 1e-4)
