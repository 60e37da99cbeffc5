"""An array that learns."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device


class Parameter:
    """Updates are too small for 16 bits to register, so they go to a full-precision master copy."""

    def __init__(self, device: Device, shape: tuple[int, ...], learning: bool, enters_products: bool) -> None:
        self.device = device
        self.master = device.zeros(shape, device.master_dtype)
        self.rounded = device.zeros(shape) if enters_products and device.dtype != device.master_dtype else None
        self.gradient: Array = device.zeros(shape, device.master_dtype) if learning else None
        self.velocity: Array = device.zeros(shape, device.master_dtype) if learning else None

    @property
    def value(self) -> Array:
        """The copy to compute with."""
        return self.master if self.rounded is None else self.rounded

    def read(self, what: Literal["master", "velocity", "gradient"]) -> NDArray[Any]:
        """A frozen layer has neither momentum nor gradient: they read as zero."""
        array = getattr(self, what)
        return np.zeros(self.master.shape, self.master.dtype) if array is None else self.device.download(array)

    def assign(self, values: NDArray[Any]) -> None:
        self.device.upload(values, self.master)
        if self.rounded is not None:
            self.device.upload(values, self.rounded)
