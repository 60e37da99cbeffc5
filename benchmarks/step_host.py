"""The host's time to queue a step of `alexnet`, with the CUDA calls stubbed: `python -m benchmarks.step_host`.

A stub is a callback into Python, whose cost is included. The driver's own time is not.
"""

from statistics import median
from timeit import repeat

from alexnet_cupy.network.step_params import STEPS_AHEAD_OF_A_GPU
from benchmarks.counts import BOOKKEEPING, ready_step
from tests import gpusim

STEPS, ROUNDS = 200, 15


def host_microseconds(machine, ids: list[int]) -> float:
    machine.reset()
    step = ready_step(machine, ids)

    def run() -> None:
        step.run()
        step.network.collect()

    machine.reset_counts()
    for _ in range(STEPS_AHEAD_OF_A_GPU):  # by then the host has made every kind of call
        run()
    machine.hardware.stubbed = frozenset(machine.calls) - set(BOOKKEEPING)  # CuPy checks which card is current
    return 1e6 * median(repeat(run, number=STEPS, repeat=ROUNDS)) / STEPS


if __name__ == "__main__":
    machine = gpusim.install(with_dali=False)
    for ids in ([0], [0, 1]):
        microseconds = host_microseconds(machine, ids)
        print(f"--gpus {' '.join(map(str, ids)):4}{microseconds:6.0f} us a step")
