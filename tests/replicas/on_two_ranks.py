"""Run by the tests beside it, under `mpiexec -n 2`: NCCL on two simulated pairs of cards."""

import gc
import sys
import time

import numpy as np
import pytest

from tests import gpusim

machine = gpusim.install(with_dali=False, with_nccl=True)

from alexnet_cupy.backends.choice import choose_devices  # noqa: E402
from alexnet_cupy.errors import AlexNetError  # noqa: E402
from alexnet_cupy.models.weights import by_full_name  # noqa: E402
from alexnet_cupy.replicas.launch import join_team  # noqa: E402
from tests.gpusim import nccl_api  # noqa: E402
from tests.nets import CLASSES, TINY, assert_close, build, random_batch  # noqa: E402


def three_steps(team, precision, ignored_wait=None, pixels_overflow=False):
    gc.collect(1)
    machine.reset(gpus=4, ignored_wait=ignored_wait)
    network = build(TINY, choose_devices([2 * team.rank, 2 * team.rank + 1], precision=precision), 8, team=team)
    batch = random_batch(TINY, CLASSES, 4)
    batch.pixels[...] //= 1 + team.rank
    batch.views.lighting[...] = 1e9 if pixels_overflow else 0
    for step in range(3):
        network.train(batch, step, 0.01, 8)
    network.collect(everything=True)
    team.close()
    return network


def replicas_stay_identical(team):
    network = three_steps(team, "bf16")
    assert not machine.faults, machine.faults
    assert (machine.launches["ncclAllGather"], machine.calls["ncclCommDestroy"]) == (2 + 3 * 6, 2)
    assert machine.contexts == {2 * team.rank, 2 * team.rank + 1}
    assert_close(*team.gather(network.read()), 0)


def an_overflow_in_one_replica_skips_the_step_in_all(team):
    network = three_steps(team, "fp16", pixels_overflow=team.rank == 1)
    assert not machine.faults, machine.faults
    assert [network.loss_scale.read(device) for device in network.devices] == [(2**11, 0)] * 2
    assert not any(np.any(array) for array in by_full_name(network.read("velocity")).values())


def the_race_checker_sees_the_collectives(team):
    three_steps(team, "bf16")
    faults = set()
    for wait in range(len(machine.waits)):
        three_steps(team, "bf16", ignored_wait=wait)
        faults |= set(machine.faults)
    assert any(fault.startswith("race: ncclAllGather") for fault in faults)


def the_stand_in_refuses_what_nccl_does(team):
    machine.reset(gpus=4)
    device, other = choose_devices([team.rank, 3], precision="fp32")
    collectives, array = team.collectives(device), device.zeros((4,))
    for misuse, reason in [
        (lambda: collectives.combine(device.side, [array[team.rank :]]), "meets another call"),
        (lambda: collectives.combine(other.side, [array]), "a stream of another card"),
        (lambda: collectives.combine(device.side, [], [(array, device.zeros((7,)))]), "outside allocated memory"),
        (lambda: team.collectives(other), "one card twice"),
    ]:
        with pytest.raises(AlexNetError):
            misuse()
        assert reason in machine.faults.pop()


def corrupted_copies_are_refused(team):
    machine.reset(gpus=4, corrupts_peer_copies=True)
    with pytest.raises(AlexNetError, match="NCCL_P2P_DISABLE=1"):
        team.collectives(*choose_devices([team.rank]))


def hang_as_when_the_network_fails(team):
    team.collectives(*choose_devices([team.rank]))
    if team.rank == 1:
        nccl_api.fail_network()
    time.sleep(200)


with join_team() as team:
    if "network fails" in sys.argv:
        hang_as_when_the_network_fails(team)
    corrupted_copies_are_refused(team)
    team.close()
    replicas_stay_identical(team)
    an_overflow_in_one_replica_skips_the_step_in_all(team)
    the_race_checker_sees_the_collectives(team)
    the_stand_in_refuses_what_nccl_does(team)
print("passed")
