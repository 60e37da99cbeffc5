"""Run by the tests beside it, under `mpiexec -n 2`: NCCL on two simulated pairs of cards."""

import gc
import sys
import time

import numpy as np
import pytest

from tests import gpusim

machine = gpusim.install(with_dali=False, with_nccl=True)

from alexnet_cupy.backends.devices import choose_devices  # noqa: E402
from alexnet_cupy.errors import AlexNetError  # noqa: E402
from alexnet_cupy.models.weights import by_full_name  # noqa: E402
from alexnet_cupy.training.replicas import init_process_group  # noqa: E402
from tests.gpusim import nccl_api  # noqa: E402
from tests.nets import CLASSES, TINY, assert_close, build, random_batch  # noqa: E402


def three_steps(world, precision, ignored_wait=None, pixels_overflow=False):
    gc.collect(1)
    machine.reset(gpus=4, ignored_wait=ignored_wait)
    network = build(TINY, choose_devices([2 * world.rank, 2 * world.rank + 1], precision=precision), 8, world=world)
    batch = random_batch(TINY, CLASSES, 4)
    batch.pixels[...] //= 1 + world.rank
    batch.views.lighting[...] = 1e9 if pixels_overflow else 0
    for step in range(3):
        network.train(batch, step, 0.01, 8)
    network.collect(everything=True)
    world.close()
    return network


def replicas_stay_identical(world):
    network = three_steps(world, "bf16")
    assert not machine.faults, machine.faults
    assert (machine.launches["ncclAllGather"], machine.calls["ncclCommDestroy"]) == (2 + 3 * 6, 2)
    assert machine.contexts == {2 * world.rank, 2 * world.rank + 1}
    assert_close(*world.gather(network.read()), 0)


def an_overflow_in_one_replica_skips_the_step_in_all(world):
    network = three_steps(world, "fp16", pixels_overflow=world.rank == 1)
    assert not machine.faults, machine.faults
    assert [network.loss_scale.read(device) for device in network.devices] == [(2**11, 0)] * 2
    assert not any(np.any(array) for array in by_full_name(network.read("velocity")).values())


def the_race_checker_sees_the_collectives(world):
    three_steps(world, "bf16")
    faults = set()
    for wait in range(len(machine.waits)):
        three_steps(world, "bf16", ignored_wait=wait)
        faults |= set(machine.faults)
    assert any(fault.startswith("race: ncclAllGather") for fault in faults)


def the_stand_in_refuses_what_nccl_does(world):
    machine.reset(gpus=4)
    device, other = choose_devices([world.rank, 3], precision="fp32")
    collectives, array = world.collectives(device), device.zeros((4,))
    for misuse, reason in [
        (lambda: collectives.combine(device.side, [array[world.rank :]]), "meets another call"),
        (lambda: collectives.combine(other.side, [array]), "a stream of another card"),
        (lambda: collectives.combine(device.side, [], [(array, device.zeros((7,)))]), "outside allocated memory"),
        (lambda: world.collectives(other), "one card twice"),
    ]:
        with pytest.raises(AlexNetError):
            misuse()
        assert reason in machine.faults.pop()


def corrupted_copies_are_refused(world):
    machine.reset(gpus=4, corrupts_peer_copies=True)
    with pytest.raises(AlexNetError, match="NCCL_P2P_DISABLE=1"):
        world.collectives(*choose_devices([world.rank]))


def hang_as_when_the_network_fails(world):
    world.collectives(*choose_devices([world.rank]))
    if world.rank == 1:
        nccl_api.fail_network()
    time.sleep(200)


with init_process_group() as world:
    if "network fails" in sys.argv:
        hang_as_when_the_network_fails(world)
    corrupted_copies_are_refused(world)
    world.close()
    replicas_stay_identical(world)
    an_overflow_in_one_replica_skips_the_step_in_all(world)
    the_race_checker_sees_the_collectives(world)
    the_stand_in_refuses_what_nccl_does(world)
print("passed")
