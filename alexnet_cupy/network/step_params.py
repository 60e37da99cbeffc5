"""The few numbers that change from step to step, and the queue that lets the host run several steps ahead of a GPU.

A replayed step cannot take arguments, so these numbers are copied to device memory, as one record.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.batch import Batch, Scores

STEPS_AHEAD_OF_A_GPU = 8


class StepParams:
    """One device's copy of the record, with a view of each field."""

    def __init__(self, device: Device, record: np.dtype[Any]) -> None:
        self.bytes = device.zeros((record.itemsize,), np.uint8)

        def view(name: str) -> Array:
            assert record.fields
            field, start = record.fields[name][:2]
            return self.bytes[start : start + field.itemsize].view(field.base).reshape(field.shape)

        self.lr, self.step, self.count = view("lr"), view("step"), view("count")
        self.labels, self.views, self.lighting = view("labels"), view("views"), view("lighting")


class StepQueue:
    """A ring buffer in pinned memory. Each slot holds a queued step's record and, once the step is done, its scores."""

    def __init__(self, devices: Sequence[Device], batch_size: int) -> None:
        fields = [
            ("lr", np.float64, (1,)),
            ("step", np.uint32, (1,)),
            ("count", np.int32, (2,)),  # this replica's number of real images, and the divisor of the summed gradient
            ("labels", np.int32, (batch_size,)),
            ("views", np.int32, (batch_size, 4)),
            ("lighting", np.float32, (batch_size, 3)),
        ]
        self.params = {device: StepParams(device, np.dtype(fields)) for device in devices}
        self._device = device = devices[0]
        self.batch_size = batch_size
        self.slots = 1 if device.gpu_id is None else STEPS_AHEAD_OF_A_GPU
        self._records = device.pinned((self.slots, 1), fields)
        self._scores = device.pinned((self.slots, batch_size, 2), device.master_dtype)
        self._done = [device.main.event() for _ in range(self.slots)]
        self._queued: deque[tuple[int, bool, object]] = deque()
        self.next_slot = 0

    def begin(self, batch: Batch, step: int, lr: float, count: int, divisor: int) -> None:
        """Fills the record in `next_slot`, and queues its upload to every device."""
        assert len(self._queued) < self.slots, "collect() makes room"
        record = self._records[self.next_slot]
        images, views = len(batch.labels), batch.views
        record["lr"], record["step"], record["count"] = lr, step % 2**32, (count, divisor)
        record["labels"][0, :images] = batch.labels
        record["views"][0, :images] = np.array([batch.rows, views.top, views.left, views.mirror]).T
        record["lighting"][0, :images] = views.lighting
        for device, params in self.params.items():
            device.main.copy(record.view(np.uint8), params.bytes)

    def end(self, scores: Array, is_test: bool, keep_alive: object) -> None:
        """Queues the download of the step's scores, and moves on to the next slot."""
        self._device.main.copy(scores, self._scores[self.next_slot])
        self._done[self.next_slot].record()
        self._queued.append((self.next_slot, is_test, keep_alive))
        self.next_slot = (self.next_slot + 1) % self.slots

    def collect(self, everything: bool) -> list[Scores]:
        """If the ring is full, waits for its older half. The newer half keeps the device busy in the meantime."""
        steps = len(self._queued)
        if not everything:
            steps = steps - self.slots // 2 if steps == self.slots else 0
        if steps:
            self._done[self._queued[steps - 1][0]].synchronize()
        return [self._read(*self._queued.popleft()[:2]) for _ in range(steps)]

    def _read(self, slot: int, is_test: bool) -> Scores:
        (record,) = self._records[slot]
        count = int(record["count"][0])
        losses, ranks = self._scores[slot, :count].T
        missed = record["labels"][:count][ranks >= 1].tolist() if is_test else []
        misses = int((ranks >= 1).sum()), int((ranks >= 5).sum())
        return Scores(count, float(losses.sum(dtype=np.float64)), *misses, tuple(missed))
