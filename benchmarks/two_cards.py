"""Three uses of two H100s, as multiples of one card's images/s. Modelled, not measured.

python -m benchmarks.two_cards
"""

import numpy as np

from alexnet_cupy.backends.cuda.graphs import Call, submit
from benchmarks.counts import BATCH_SIZE
from benchmarks.estimate.cards import choose_card
from benchmarks.estimate.step_time import StepModel
from benchmarks.estimate.trace import trace_step
from benchmarks.replica_traffic import CountingProcessGroup
from tests import gpusim

LINKS = (12, 25, 50, 450)  # GB/s each way: PCIe 3, 4 and 5, and NVLink


class CopyingProcessGroup(CountingProcessGroup):
    """In place of a collective, one copy of the bytes that a ring would send. NCCL's own costs are left out."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._buffers = []

    def combine(self, stream, sums, gathers=()) -> None:
        before = self.summed + self.gathered
        super().combine(stream, sums, gathers)
        shape, device = (round(self.summed + self.gathered - before),), stream.device
        self._buffers.append((device.empty(shape, np.uint8), device.pinned(shape, np.uint8)))
        submit(Call(stream.handle, lambda: None, crosses_streams=True, capturable=False))  # no graph holds a collective
        stream.copy(*self._buffers[-1])


def rates(machine, cards: int, batch_size: int, replicas: int = 1) -> list[float]:
    """Images/s over each link."""
    machine.reset()
    card = choose_card("h100", cards)
    options = {"world": CopyingProcessGroup(replicas)} if replicas > 1 else {}
    model = StepModel(trace_step(machine, card, images=batch_size // replicas, **options), card)
    return [batch_size / model.microseconds(choose_card("h100", cards, link)) * 1e6 for link in LINKS]


if __name__ == "__main__":
    machine = gpusim.install(with_dali=False)
    alone = rates(machine, 1, BATCH_SIZE)
    print(f"{'Modelled, not measured':34}" + "".join(f"{link:5} GB/s" for link in LINKS))
    for title, shape in {
        "one net, split": (2, BATCH_SIZE),
        "two replicas": (1, BATCH_SIZE, 2),
        "one net, split, twice the batch": (2, 2 * BATCH_SIZE),
        "two replicas, twice the batch": (1, 2 * BATCH_SIZE, 2),
    }.items():
        ratios = (rate / one for rate, one in zip(rates(machine, *shape), alone, strict=True))
        print(f"{title:34}" + "".join(f"{ratio:10.2f}" for ratio in ratios))
