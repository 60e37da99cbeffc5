"""What a full-size step moves and asks of the host, counted on the simulated GPU.

python -m benchmarks.counts
"""

import gc
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.backends.process_group import SINGLE_PROCESS, ProcessGroup
from alexnet_cupy.batch import Batch
from alexnet_cupy.checks.speed import random_batch, random_mean, resident_batch
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network import assembly
from alexnet_cupy.network.network import Network
from tests import gpusim

BATCH_SIZE, CLASSES = 128, 1000
# These only read or set a variable of the calling thread.
BOOKKEEPING = ("cudaGetDevice", "cudaSetDevice")


@dataclass
class Counts:
    traffic: Counter
    launches: Counter
    calls: Counter
    crossed_bytes: int
    buffer_bytes: int
    """On the fuller card."""
    rewritten_bytes: int
    """The weights and momentum, which the update both reads and writes, but `traffic` counts once."""

    def calls_like(self, *words: str) -> int:
        return sum(count for name, count in self.calls.items() if any(word in name for word in words))

    @property
    def moved_bytes(self) -> int:
        return self.traffic.total() + self.rewritten_bytes

    @property
    def host_calls(self) -> int:
        return self.calls.total() - self.calls_like(*BOOKKEEPING)


@dataclass
class Step:
    network: Network
    batch: Batch

    def run(self) -> None:
        self.network.train(self.batch, 0, 0.01)


def without_trial():
    """With no arithmetic, the start-up test of row-wise im2col would only compare zeros."""
    return mock.patch.object(assembly, "row_wise_works", return_value=True)


def ready_step(
    machine,
    ids: list[int],
    precision: str = "bf16",
    row_wise: bool = True,
    cached: bool = True,
    world: ProcessGroup = SINGLE_PROCESS,
    images: int = BATCH_SIZE,
) -> Step:
    """A step of `alexnet` that has run before, on a simulator that skips the arithmetic. `images` is per replica."""
    machine.hardware.trace_only = True
    model, devices = read_model("alexnet"), choose_devices(ids, precision=precision)
    with without_trial():
        network = Network(
            model, CLASSES, random_mean(model), devices, world.size * images, row_wise=row_wise, world=world
        )
    step = Step(network, resident_batch(network) if cached else random_batch(model, CLASSES, images))
    step.run()
    return step


def count_step(machine, ids: list[int], precision: str = "bf16", **options) -> Counts:
    gc.collect()
    before = [machine.memory.used(gpu) for gpu in ids]
    step = ready_step(machine, ids, precision, **options)
    machine.reset_counts()
    step.run()
    buffers = max(machine.memory.used(gpu) - used for gpu, used in zip(ids, before, strict=True))
    rewritten = sum(2 * velocity.nbytes for velocity in step.network.sgd.velocity.values())
    return Counts(+machine.traffic, +machine.launches, +machine.calls, machine.crossed_bytes, buffers, rewritten)


if __name__ == "__main__":
    machine = gpusim.install()
    for title, options in {
        "one card, bf16": {"ids": [0]},
        "one card, bf16, pixels uploaded": {"ids": [0], "cached": False},
        "one card, bf16, plain im2col": {"ids": [0], "row_wise": False},
        "one card, fp16": {"ids": [0], "precision": "fp16"},
        "two cards, bf16": {"ids": [0, 1]},
    }.items():
        counts = count_step(machine, **options)
        print(
            f"{title}: {counts.traffic.total() / 1e9:.2f} GB distinct, {counts.moved_bytes / 1e9:.2f} GB moved, "
            f"in {counts.launches.total()} launches; "
            f"{counts.host_calls} host calls ({counts.calls.total()} with bookkeeping), "
            f"{counts.calls_like('Alloc', 'Malloc')} allocations, {counts.calls_like('Synchronize')} synchronisations; "
            f"{counts.crossed_bytes / 1e6:.1f} MB cross; buffers {counts.buffer_bytes / 1e9:.2f} GB per card"
        )
        print("   ", ", ".join(f"{name} {size / 1e9:.2f}" for name, size in counts.traffic.most_common(6)))
    assert not machine.faults, machine.faults
