"""The few numbers that change from step to step.

A replayed step cannot take arguments, so they travel to device memory, as one record in one copy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.batch import Batch, CachedBatch


def record_type(batch_size: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("rate", np.float64, (1,)),
            ("step", np.uint32, (1,)),
            ("count", np.int32, (2,)),  # this replica's real images, and what the summed gradient is divided by
            ("labels", np.int32, (batch_size,)),
            ("views", np.int32, (batch_size, 4)),
            ("lighting", np.float32, (batch_size, 3)),
        ]
    )


def fill_record(record: NDArray[Any], batch: Batch, step: int, rate: float, counts: tuple[int, int]) -> None:
    count = len(batch.labels)
    record["rate"], record["step"], record["count"] = rate, step % 2**32, counts
    record["labels"][0, :count] = batch.labels
    rows, views = batch.rows if isinstance(batch, CachedBatch) else np.arange(count), batch.views
    record["views"][0, :count] = np.stack([rows, views.top, views.left, views.mirror], axis=1)
    record["lighting"][0, :count] = views.lighting


class Controls:
    """One device's copy of the record, and a view of each field."""

    def __init__(self, device: Device, batch_size: int) -> None:
        record = record_type(batch_size)
        self._device, self._bytes = device, device.zeros((record.itemsize,), np.uint8)

        def view(name: str) -> Array:
            assert record.fields
            field, start = record.fields[name][:2]
            return self._bytes[start : start + field.itemsize].view(field.base).reshape(field.shape)

        self.rate, self.step, self.count = view("rate"), view("step"), view("count")
        self.labels, self.views, self.lighting = view("labels"), view("views"), view("lighting")

    def load(self, record: NDArray[Any]) -> None:
        self._device.main.copy(record.view(np.uint8), self._bytes)
