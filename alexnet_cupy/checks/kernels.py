"""Every kernel and product against NumPy, on the very inputs that it meets in a step.

A whole step in 16 bits can only agree roughly, since one rounding can change which unit wins a pooling window.
One operation at a time, the agreement must be as close as the last bit of the stored type.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.cuda.device import CudaDevice
from alexnet_cupy.backends.interface import ARITHMETIC, Array, Precision
from alexnet_cupy.batch import CropBatch
from alexnet_cupy.checks.finding import Finding
from alexnet_cupy.comparison import relative_error
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.network import Network
from alexnet_cupy.random_data import random_batch, random_mean
from alexnet_cupy.weights import initial_weights

# The worst difference over the largest value: one step of the stored type, or fp32's rounding over a long sum.
_LIMITS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 1e-4}
_TF32_LIMIT = 2.0**-9
# The share of pooling windows whose winner may differ, for two candidates that agree to the last bits.
_NEAR_TIES = 1e-4


class ShadowedDevice(CudaDevice):
    """Runs each operation at once, and again in NumPy on a copy of its arguments."""

    def __init__(self, gpu_id: int, precision: Precision, worst: dict[str, tuple[float, float]]) -> None:
        """`worst` collects each operation's (error, limit)."""
        super().__init__(gpu_id, precision)
        self.side = self.feed = self.main
        self._worst, numpy = worst, CpuDevice().main
        for name in ARITHMETIC:
            setattr(self.main, name, partial(self._both, name, getattr(self.main, name), getattr(numpy, name)))

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        """Zeroed, so that what neither side writes compares equal."""
        array = super().empty(shape, dtype)
        self.upload(np.zeros(shape, array.dtype), array)
        return array

    def _both(self, name: str, on_card: Callable[..., None], in_numpy: Callable[..., None], *arguments: Any) -> None:
        shadows = [self._fetch(x) if isinstance(x, cupy.ndarray) else x for x in arguments]
        in_numpy(*shadows)
        on_card(*arguments)
        for number, (array, expected) in enumerate(zip(arguments, shadows, strict=True), 1):
            if not isinstance(array, cupy.ndarray):
                continue
            found = self._fetch(array)
            if name == "respond_backward" and number == len(arguments):  # each backend parts the bias its own way
                found, expected = found.sum(axis=0), expected.sum(axis=0)
            if array.dtype.name in _LIMITS:
                is_tf32 = name == "matmul" and self.precision == "tf32"
                result = (
                    relative_error(found, expected, np.inf),
                    _TF32_LIMIT if is_tf32 else _LIMITS[array.dtype.name],
                )
            else:
                result = float(np.mean(found != expected)), _NEAR_TIES
            self._worst[name] = max(self._worst.get(name, result), result, key=lambda pair: pair[0] / pair[1])

    def _fetch(self, array: Array) -> NDArray[Any]:
        """A host copy of any view, with 16-bit values widened."""
        steps = [stride // array.itemsize for stride in array.strides]
        span = 1 + sum((length - 1) * step for length, step in zip(array.shape, steps, strict=True))
        values = self.download(self.strided(array, (span,), (1,)))
        values = values.astype(np.float32) if array.itemsize == 2 else values
        return np.ndarray(array.shape, values.dtype, values, 0, [step * values.itemsize for step in steps])


def check_kernels(
    model: ModelSpec, classes: int, gpu_ids: Sequence[int], precision: Precision, batch_size: int, compact: bool = True
) -> list[Finding]:
    worst: dict[str, tuple[float, float]] = {}
    devices = [ShadowedDevice(gpu_id, precision, worst) for gpu_id in gpu_ids]
    network = Network(model, classes, random_mean(model), devices, batch_size, compact=compact)
    network.assign(initial_weights(model, classes, seed=0))
    short_batch = random_batch(model, classes, max(batch_size - 1, 1))
    network.train(short_batch, step=1, rate=0.01)
    network.collect(everything=True)

    crops = short_batch.pixels[:, : model.input.crop, : model.input.crop]
    tensor = devices[0].empty(crops.shape, np.float16 if devices[0].dtype.itemsize == 2 else np.float32)
    devices[0].upload(crops, tensor)
    network.intake.load(CropBatch(short_batch.labels, tensor), slot=0)
    return [Finding.within(f"{name} in {precision}", *worst[name]) for name in ARITHMETIC if name in worst]
