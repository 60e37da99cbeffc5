"""An array that a layer keeps on its device."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.master import REST_DTYPES, join_master, store_master


class LayerArray:
    """A parameter has a gradient, unless it is frozen. A buffer does not learn: see `Layer.averages`."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        learning: bool,
        *,
        is_weight: bool = False,
        parts: int = 1,
        groups: int = 1,
        length: int | None = None,
    ) -> None:
        """A weight enters products, in their precision, and decays. Any other parameter learns as a bias does.

        Each group's gradient is written in `parts`, and its first `length` values learn: the rest are padding.
        """
        self.device, self.is_weight, self.length = device, is_weight, length or prod(shape) // groups
        dtype = device.dtype if is_weight else device.master_dtype
        self.value = device.zeros(shape, dtype)
        """The copy to compute with. `backends/master.py` says what `rest` adds to it."""
        self.rest: Array = device.zeros(shape, REST_DTYPES[dtype.name]) if dtype != device.master_dtype else None
        self.parts: Array = device.zeros((groups, parts, prod(shape) // groups), dtype) if learning else None
        self.gradient: Array = self.parts
        """What the update adds up: the parts, or after `keep_total` their total."""
        self._aside: list[NDArray[Any]] = []

    @property
    def only_part(self) -> Array:
        """Where to write a gradient that comes whole."""
        return self.parts.reshape(self.value.shape)

    def keep_total(self) -> None:
        """For a gradient that is needed whole, and in full precision, before the update."""
        groups, count, values = self.parts.shape
        if count > 1 or self.parts.dtype != self.device.master_dtype:
            self.gradient = self.device.zeros((groups, 1, values), self.device.master_dtype)

    def add_up(self, stream: Stream) -> None:
        if self.gradient is not self.parts:
            stream.sum_parts(self.parts, self.gradient)

    def read(self) -> NDArray[Any]:
        return join_master(*map(self.device.download, self._master_parts))

    def make_room_aside(self) -> None:
        self._aside = [self.device.pinned(part.shape, part.dtype) for part in self._master_parts]

    def set_aside(self) -> None:
        """Only queues a copy, and so takes far less time than `read`."""
        for part, room in zip(self._master_parts, self._aside, strict=True):
            self.device.main.copy(part, room)

    def read_aside(self) -> NDArray[Any]:
        copied = self.device.main.event()
        copied.record()
        copied.synchronize()
        return join_master(*self._aside)

    @property
    def _master_parts(self) -> list[Array]:
        if self.rest is None:
            return [self.value]
        return [self.rest] if self.rest.dtype == self.device.master_dtype else [self.value, self.rest]

    def read_gradient(self) -> NDArray[Any]:
        parts = self.device.download(self.gradient).astype(self.device.master_dtype)
        return np.reshape(parts.sum(axis=1), self.value.shape)

    def assign(self, values: NDArray[Any]) -> None:
        if self.rest is None:
            self.device.upload(values, self.value)
            return
        value, rest = (np.empty(values.shape, array.dtype) for array in (self.value, self.rest))
        store_master(values, value, rest)
        self.device.upload(value, self.value)
        self.device.upload(rest, self.rest)
