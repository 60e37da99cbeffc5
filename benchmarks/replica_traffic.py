"""The bytes that a replica of `alexnet` sends in a step, at 128 images each, counted on the simulated GPU.

python -m benchmarks.replica_traffic
"""

from alexnet_cupy.backends.process_group import ProcessGroup
from benchmarks.counts import count_step
from tests import gpusim

GRADIENT_BYTES = 4 * 60_965_224


class CountingProcessGroup(ProcessGroup):
    """Stands in for a process group and its collectives, and counts the bytes that a ring would send."""

    def __init__(self, size: int) -> None:
        self.size, self.summed, self.gathered = size, 0.0, 0.0

    def collectives(self, device):
        return self

    def combine(self, stream, sums, gathers=()) -> None:
        self.summed += sum(all_reduce_bytes(array.nbytes, self.size) for array in sums)
        self.gathered += sum(local.nbytes * (self.size - 1) for local, _ in gathers)


def all_reduce_bytes(size: int, replicas: int) -> float:
    return 2 * size * (replicas - 1) / replicas


def count_traffic(machine, replicas: int, ids: list[int], precision: str) -> tuple[float, float, float]:
    """Summed and gathered bytes, and their share of a plain all-reduce's. A step's calls are listed only once."""
    count_step(machine, ids, precision, world=(world := CountingProcessGroup(replicas)))
    return world.summed, world.gathered, (world.summed + world.gathered) / all_reduce_bytes(GRADIENT_BYTES, replicas)


if __name__ == "__main__":
    machine = gpusim.install()
    for replicas, ids, precision in [
        *((4, ids, precision) for precision in ("bf16", "fp32") for ids in ([0], [0, 1])),
        (8, [0], "bf16"),
        (32, [0, 1], "bf16"),
        (64, [0], "bf16"),
    ]:
        summed, gathered, share = count_traffic(machine, replicas, ids, precision)
        print(
            f"{replicas} replicas of {len(ids)} card(s), {precision}: {summed / 1e6:.1f} MB summed and "
            f"{gathered / 1e6:.1f} MB gathered, {share:.1%} of a plain all-reduce"
        )
