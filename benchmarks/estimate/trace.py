"""The operations of steps of `alexnet`, as the simulated GPU receives them."""

from itertools import islice

import numpy as np

from alexnet_cupy.pipelines.feeds.cache import ImageCache
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from benchmarks.counts import BATCH_SIZE, ready_step
from benchmarks.estimate.cards import Card
from tests.gpusim.records import Record


def trace_step(machine, card: Card, **options) -> list[Record]:
    machine.hardware.compute_capability = divmod(card.architecture, 10)
    step = ready_step(machine, list(range(card.count)), card.precision, **options)
    machine.records = records = []
    step.run()
    machine.records = None
    assert not machine.faults, machine.faults
    return records


def trace_fed_steps(machine, card: Card, held: float, method: str, steps: int) -> tuple[list[Record], list[int]]:
    """Steps of a second epoch, with this share of the images cached. Also returns where each step's records end."""
    machine.hardware.compute_capability = divmod(card.architecture, 10)
    network, images = ready_step(machine, list(range(card.count)), card.precision).network, steps * BATCH_SIZE
    devices, size, crop = network.devices, network.model.input.size, network.model.input.crop
    arrays = [device.empty((round(held * images / card.count), size, size, 3), np.uint8) for device in devices]
    decoded = [device.empty((BATCH_SIZE, crop, crop, 3), np.uint8) for device in devices]
    cache = ImageCache(np.zeros(images, np.int32), arrays, is_divided=card.count > 1)
    plans = TrainingPlan(network.model, images, BATCH_SIZE, 0, np.ones(3), np.eye(3)).batch_plans()
    routes = list(islice(map(cache.route, plans), steps, 2 * steps))

    machine.records, ends = (records := []), []
    for route in routes:
        batch = route.complete(
            [((), own[: len(each.passing)]) for own, each in zip(decoded, route.requests, strict=True)]
        )
        network.train(batch, 0, 0.01) if method == "train" else network.infer(batch)
        ends.append(len(records))
    machine.records = None
    assert not machine.faults, machine.faults
    return records, ends
