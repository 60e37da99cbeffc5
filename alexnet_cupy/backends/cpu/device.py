"""The CPU as a device. Operations run as they are queued, so there is never anything to wait for."""

import time
import weakref
from collections.abc import Callable, Sequence
from math import prod
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.cpu import activation, batch_norm, learning
from alexnet_cupy.backends.cpu import augment as inputs
from alexnet_cupy.backends.cpu import matmul as products
from alexnet_cupy.backends.cpu.cores import one_blas_thread
from alexnet_cupy.backends.interface import Array, Device, Event, Precision
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.guest import delaying_forks
from alexnet_cupy.limits import CORES, available_bytes

_ALL_CORES = RLock()
"""A step takes all the cores, and sets BLAS's threads for the whole process. So the program's threads take turns."""


class CpuEvent:
    time = 0.0

    def record(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CpuEvent)
        return self.time - earlier.time


class CpuStream:
    crop = staticmethod(inputs.crop)
    augment = staticmethod(inputs.augment)
    im2col = staticmethod(products.im2col)
    col2im = staticmethod(products.col2im)
    flip = staticmethod(products.flip)
    matmul = staticmethod(products.matmul)
    sum_parts = staticmethod(learning.sum_parts)
    fused_activation = staticmethod(activation.fused_activation)
    fused_activation_backward = staticmethod(activation.fused_activation_backward)
    image_moments = staticmethod(batch_norm.image_moments)
    group_moments = staticmethod(batch_norm.group_moments)
    batch_norm_forward = staticmethod(batch_norm.batch_norm_forward)
    batch_norm_backward_sums = staticmethod(batch_norm.batch_norm_backward_sums)
    batch_norm_backward = staticmethod(batch_norm.batch_norm_backward)
    update_running_average = staticmethod(batch_norm.update_running_average)
    dropout = staticmethod(learning.dropout)
    softmax_loss = staticmethod(learning.softmax_loss)
    update = staticmethod(learning.update)
    flag_overflow = staticmethod(learning.flag_overflow)
    adjust_loss_scale = staticmethod(learning.adjust_loss_scale)

    def __init__(self, device: Device) -> None:
        self.device = device

    def event(self, timed: bool = False) -> Event:
        return CpuEvent()

    def wait(self, event: Event) -> None:
        pass

    def copy(self, source: Array, target: Array) -> None:
        target[...] = source.reshape(target.shape)

    def borrow(self, tensor: Any) -> Array:
        return np.from_dlpack(tensor)

    def concat_halves(self, first: Array, second: Array, whole: Array) -> None:
        np.concatenate([first, second], axis=-1, out=whole)

    def take_half(self, whole: Array, column: int, addend: Array | None, half: Array) -> None:
        half[...] = np.split(whole, 2, axis=-1)[column] + (0 if addend is None else addend)


class CpuDevice:
    name = f"the CPU ({CORES} core{'s' * (CORES > 1)})"
    gpu_id: int | None = None
    uses_host_memory = True

    def __init__(self, precision: Precision = "fp32") -> None:
        if precision not in ("fp32", "fp64"):
            raise AlexNetError(f"The CPU computes in fp32, not {precision}. Drop --precision, or use a GPU.")
        self.precision: Precision = precision
        self.dtype = self.master_dtype = np.dtype(np.float64 if precision == "fp64" else np.float32)
        self.main = self.side = self.feed = CpuStream(self)
        # Memory is only claimed when written. Without a budget, a model that is too large is killed in its first step.
        self._budget = available_bytes()
        self._scratch = self.zeros((0,))

    def zeros(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        dtype = np.dtype(dtype or self.dtype)
        if prod(shape) * dtype.itemsize > self._budget:
            raise AlexNetError(
                f"The model needs more than the {available_bytes() / 1e9:.1f} GB of memory "
                "that are free. Lower --batch-size or choose a smaller model."
            )
        array = np.zeros(shape, dtype)
        self._spend(array.nbytes)
        weakref.finalize(array, self._spend, -array.nbytes)
        return array

    empty = zeros

    def scratch(self, shape: Sequence[int]) -> Array:
        """Returns memory that all layers share. It holds its values only until another layer runs."""
        if prod(shape) > len(self._scratch):
            self._scratch = self.zeros((prod(shape),))
        return self._scratch[: prod(shape)].reshape(shape)

    def _spend(self, size: int) -> None:
        self._budget -= size

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def strided(self, array: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
        strides = [step * array.itemsize for step in steps]
        return np.ndarray(shape, array.dtype, array, start * array.itemsize, strides)

    def upload(self, values: NDArray[Any], array: Array) -> None:
        array.reshape(values.shape, copy=False)[...] = values

    def download(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def free_bytes(self) -> int:
        return self._budget

    total_bytes = free_bytes

    def enable_peer_access(self, other: Device) -> None:
        pass

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            # The trainer reports a run that diverges, once.
            with delaying_forks(), _ALL_CORES, one_blas_thread(), np.errstate(all="ignore"):
                work()

        return run
