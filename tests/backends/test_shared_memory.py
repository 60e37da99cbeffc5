"""Every barrier is needed, and the simulator says so whatever the values come out as."""

import re

import pytest

from alexnet_cupy.backends.devices import choose_devices
from tests.backends.planting import plant
from tests.commands import ROOT
from tests.nets import CLASSES, TINY, build, random_batch, train

KERNELS = ROOT / "alexnet_cupy/backends/cuda/kernels"
# Each with the line after it, which tells apart those of one file.
BARRIERS = {
    f"{path.name}:{number}": barrier
    for path in sorted(KERNELS.glob("*.cu*"))
    for number, barrier in enumerate(re.findall(r"__syncthreads\(\);.*\n+.*", path.read_text()))
}


@pytest.mark.parametrize("name", BARRIERS)
def test_without_a_barrier_there_is_a_race(name, machine, monkeypatch):
    plant(monkeypatch, BARRIERS[name], BARRIERS[name].removeprefix("__syncthreads();"))
    train(build(TINY, choose_devices([0])), random_batch(TINY, CLASSES, 4), 0)
    assert machine.faults
    assert all(fault.endswith("races in shared memory") for fault in machine.faults)
    machine.faults.clear()


def test_the_barriers_were_found():
    assert len(BARRIERS) == sum(path.read_text().count("__syncthreads") for path in KERNELS.glob("*.cu*")) >= 5
