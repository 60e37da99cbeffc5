"""What a full-size step moves and asks of the host, counted on the simulated GPU.

python -m benchmarks.counts
"""

import gc
from collections import Counter
from dataclasses import dataclass

import numpy as np

from alexnet_cupy.backends.choice import choose_devices
from alexnet_cupy.batch import CachedBatch
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network import Network
from alexnet_cupy.random_data import random_batch, random_mean
from alexnet_cupy.replicas.team import ALONE, Team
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


def count_step(
    machine, ids: list[int], precision: str = "bf16", compact: bool = True, cached: bool = True, team: Team = ALONE
) -> Counts:
    gc.collect()
    machine.hardware.trace_only = True
    model, before = read_model("alexnet"), [machine.memory.used(gpu) for gpu in ids]
    devices = choose_devices(ids, precision=precision)
    network = Network(model, CLASSES, random_mean(model), devices, team.size * BATCH_SIZE, compact=compact, team=team)
    batch = random_batch(model, CLASSES, BATCH_SIZE)
    if cached:
        network.intake.cache(BATCH_SIZE, [batch.pixels])
        batch = CachedBatch(batch.labels, batch.views, np.arange(BATCH_SIZE))
    for step in range(3):
        machine.reset_counts()
        network.train(batch, step, 0.01)
    buffers = max(machine.memory.used(gpu) - used for gpu, used in zip(ids, before, strict=True))
    rewritten = sum(2 * p.master.nbytes for layer in network.weighted for p in (layer.weight, layer.bias))
    return Counts(+machine.traffic, +machine.launches, +machine.calls, machine.crossed_bytes, buffers, rewritten)


if __name__ == "__main__":
    machine = gpusim.install()
    for title, options in {
        "one card, bf16": {"ids": [0]},
        "one card, bf16, pixels uploaded": {"ids": [0], "cached": False},
        "one card, bf16, plain im2col": {"ids": [0], "compact": False},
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
