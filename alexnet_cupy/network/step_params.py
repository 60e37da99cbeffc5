"""The few numbers that change from step to step, and the queue that lets the host run several steps ahead of a GPU.

A replayed step cannot take arguments, so they travel to device memory, as one record in one copy.
"""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.batch import Batch, CachedBatch, Scores

STEPS_AHEAD_OF_A_GPU = 8


def record_type(batch_size: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("lr", np.float64, (1,)),
            ("step", np.uint32, (1,)),
            ("count", np.int32, (2,)),  # this replica's real images, and what the summed gradient is divided by
            ("labels", np.int32, (batch_size,)),
            ("views", np.int32, (batch_size, 4)),
            ("lighting", np.float32, (batch_size, 3)),
        ]
    )


def fill_record(record: NDArray[Any], batch: Batch, step: int, lr: float, counts: tuple[int, int]) -> None:
    count = len(batch.labels)
    record["lr"], record["step"], record["count"] = lr, step % 2**32, counts
    record["labels"][0, :count] = batch.labels
    rows, views = batch.rows if isinstance(batch, CachedBatch) else np.arange(count), batch.views
    record["views"][0, :count] = np.stack([rows, views.top, views.left, views.mirror], axis=1)
    record["lighting"][0, :count] = views.lighting


class StepParams:
    """One device's copy of the record, and a view of each field."""

    def __init__(self, device: Device, batch_size: int) -> None:
        record = record_type(batch_size)
        self._device, self._bytes = device, device.zeros((record.itemsize,), np.uint8)

        def view(name: str) -> Array:
            assert record.fields
            field, start = record.fields[name][:2]
            return self._bytes[start : start + field.itemsize].view(field.base).reshape(field.shape)

        self.lr, self.step, self.count = view("lr"), view("step"), view("count")
        self.labels, self.views, self.lighting = view("labels"), view("views"), view("lighting")

    def load(self, record: NDArray[Any]) -> None:
        self._device.main.copy(record.view(np.uint8), self._bytes)


class InFlight:
    """A ring of pinned slots, each holding one queued step's controls and, once it is done, its scores."""

    def __init__(self, device: Device, batch_size: int) -> None:
        self._device = device
        self.slots = 1 if device.gpu_id is None else STEPS_AHEAD_OF_A_GPU
        self._records = device.pinned((self.slots, 1), record_type(batch_size))
        self._scores = device.pinned((self.slots, batch_size, 2), device.master_dtype)
        self._done = [device.main.event() for _ in range(self.slots)]
        self._queued: deque[tuple[int, int, bool, object]] = deque()
        self.next_slot = 0

    def next_record(self) -> NDArray[Any]:
        assert len(self._queued) < self.slots, "collect() makes room"
        record: NDArray[Any] = self._records[self.next_slot]
        return record

    def add(self, scores: Array, count: int, is_test: bool, keep_alive: object) -> None:
        """The step that used `next_slot` is queued; queue the return of its scores."""
        self._device.main.copy(scores, self._scores[self.next_slot])
        self._done[self.next_slot].record()
        self._queued.append((self.next_slot, count, is_test, keep_alive))
        self.next_slot = (self.next_slot + 1) % self.slots

    def collect(self, everything: bool) -> list[Scores]:
        """Once the ring is full, wait for its older half. The newer half keeps the device busy meanwhile."""
        steps = len(self._queued)
        if not everything:
            steps = steps - self.slots // 2 if steps == self.slots else 0
        if steps:
            self._done[self._queued[steps - 1][0]].synchronize()
        return [self._read(*self._queued.popleft()[:3]) for _ in range(steps)]

    def _read(self, slot: int, count: int, is_test: bool) -> Scores:
        losses, ranks = self._scores[slot, :count].T
        missed = self._records[slot]["labels"][0, :count][ranks >= 1].tolist() if is_test else []
        misses = int((ranks >= 1).sum()), int((ranks >= 5).sum())
        return Scores(count, float(losses.sum(dtype=np.float64)), *misses, tuple(missed))
