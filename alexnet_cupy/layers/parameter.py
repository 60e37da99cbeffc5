"""An array that learns."""

from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device, Learner, Stream
from alexnet_cupy.backends.master import REST_DTYPES, join_master, store_master


class Parameter:
    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        learning: bool,
        enters_products: bool,
        *,
        parts: int = 1,
        groups: int = 1,
        length: int | None = None,
    ) -> None:
        """Each group's gradient is written in `parts`, and its first `length` values learn: the rest are padding."""
        self.device, dtype = device, device.dtype if enters_products else device.master_dtype
        self.value = device.zeros(shape, dtype)
        """The copy to compute with. `backends/master.py` says what `rest` adds to it."""
        self.rest: Array = device.zeros(shape, REST_DTYPES[dtype.name]) if dtype != device.master_dtype else None
        self.velocity: Array = device.zeros(shape, device.master_dtype) if learning else None
        self.parts: Array = device.zeros((groups, parts, prod(shape) // groups), dtype) if learning else None
        self.gradient = self.parts
        """What the update adds up: the parts, or after `keep_total` their total."""
        self._length = length or prod(shape) // groups

    @property
    def learner(self) -> Learner:
        return Learner(self.gradient, self._length, self.velocity, self.value, self.rest)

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

    def read(self, what: Literal["master", "velocity", "gradient"]) -> NDArray[Any]:
        """A frozen layer has neither momentum nor gradient: they read as zero."""
        download, shape, dtype = self.device.download, self.value.shape, self.device.master_dtype
        if what == "master":
            if self.rest is not None and self.rest.dtype == dtype:
                return download(self.rest)
            return join_master(download(self.value), None if self.rest is None else download(self.rest))
        if self.velocity is None:
            return np.zeros(shape, dtype)
        if what == "velocity":
            return download(self.velocity)
        return np.reshape(download(self.gradient).astype(dtype).sum(axis=1), shape)

    def assign(self, values: NDArray[Any]) -> None:
        if self.rest is None:
            self.device.upload(values, self.value)
            return
        value, rest = (np.empty(values.shape, array.dtype) for array in (self.value, self.rest))
        store_master(values, value, rest)
        self.device.upload(value, self.value)
        self.device.upload(rest, self.rest)
