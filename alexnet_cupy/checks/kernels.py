"""Compares every kernel and matrix product with the CPU's, on the inputs that it gets in a real step.

A whole step in 16 bits can only agree roughly, because one rounding error can change a pooling window's argmax.
Compared one operation at a time, the results must agree to the last bit of the stored type.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.stats import poisson

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.cuda.device import CudaDevice
from alexnet_cupy.backends.interface import (
    ARITHMETIC,
    Array,
    Device,
    Patches,
    Precision,
    SgdParameter,
    relative_error,
    synchronize,
)
from alexnet_cupy.backends.master_weights import join_master
from alexnet_cupy.checks.findings import Finding
from alexnet_cupy.checks.speed import random_batch, resident_batch
from alexnet_cupy.checks.whole_step import trial_network
from alexnet_cupy.models.schema import ModelSpec

EXTRA_LAYERS = Path(__file__).with_name("extra-layers.toml")

# The largest difference, relative to the largest value: one ulp of a 16-bit type, or fp32's error in a long sum.
_LIMITS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 1e-4}
_TF32_LIMIT = 2.0**-9
# The chance that a pooling window's argmax differs because two candidates are almost equal.
_NEAR_TIES = 1e-4
_FALSE_ALARMS = 1e-6
# The position of the output maps that an operation may leave unwritten when it writes patches.
_MAPS_ARGUMENT = {"augment": 6, "fused_activation": 3}


def near_tie_limit(windows: int) -> float:
    """Returns the fraction of argmax values that may differ. With few windows, chance can far exceed `_NEAR_TIES`."""
    return float(poisson.isf(_FALSE_ALARMS, _NEAR_TIES * windows)) / windows


class ShadowedDevice(CudaDevice):
    """A GPU that runs each operation immediately, and repeats it on the CPU with a copy of its arguments."""

    def __init__(
        self, gpu_id: int, precision: Precision, specialised: bool, worst: dict[str, tuple[float, float]]
    ) -> None:
        """`worst` collects each kernel's largest error and its limit."""
        super().__init__(gpu_id, precision)
        self.side = self.feed = self.main
        self.main.uses_specialised_kernels = specialised
        self._worst, self._launched, cpu = worst, list[str](), CpuDevice().main
        for name in ARITHMETIC:
            setattr(self.main, name, partial(self.run_both, name, getattr(self.main, name), getattr(cpu, name)))
        self.main.launch = partial(self._launch, self.main.launch)  # type: ignore[method-assign]

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        """Returns zeros, so that values which neither backend writes compare equal."""
        array = super().empty(shape, dtype)
        self.upload(np.zeros(shape, array.dtype), array)
        return array

    def _launch(self, launch: Callable[..., None], kernel: str, *arguments: Any) -> None:
        self._launched.append(kernel.partition(":")[2])
        launch(kernel, *arguments)

    def run_both(self, name: str, on_gpu: Callable[..., None], on_cpu: Callable[..., None], *arguments: Any) -> None:
        shadows, launches = self.fetch(arguments), len(self._launched)
        on_cpu(*shadows)
        on_gpu(*arguments)
        kernel = next(iter(self._launched[launches:]), name)
        for array, found, expected in _comparable(name, arguments, self.fetch(arguments), shadows):
            if array.dtype.name in _LIMITS:
                limit = _TF32_LIMIT if name == "matmul" and self.precision == "tf32" else _LIMITS[array.dtype.name]
                result = relative_error(found, expected, np.inf), limit
            elif name == "fused_activation":
                result = float(np.mean(found != expected)), near_tie_limit(array.size)
            else:  # no other integer may differ
                result = float(np.any(found != expected)), _NEAR_TIES
            self._worst[kernel] = max(self._worst.get(kernel, result), result, key=lambda pair: pair[0] / pair[1])

    def fetch(self, value: Any) -> Any:
        """Returns a host copy of a view, or of every view in a tuple. 16-bit floats become float32."""
        if isinstance(value, SgdParameter | Patches):
            return type(value)(*map(self.fetch, value))
        if type(value) is tuple:
            return tuple(map(self.fetch, value))
        if not isinstance(value, cupy.ndarray):
            return value
        values = self.download(self.whole(value))
        values = values.astype(np.float32) if value.dtype.name in _LIMITS else values
        strides = [stride // value.itemsize * values.itemsize for stride in value.strides]
        return np.ndarray(value.shape, values.dtype, values, 0, strides)

    def whole(self, view: Array) -> Array:
        """Returns a flat array of all the memory that a view spans."""
        last = sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
        return self.strided(view, (last // view.itemsize + 1,), (1,))


def _comparable(
    name: str, arguments: Sequence[Any], found: Sequence[Any], expected: Sequence[Any]
) -> Iterator[tuple[Array, NDArray[Any], NDArray[Any]]]:
    """Yields each GPU array, whose type sets the limit, with the GPU's and the CPU's results for it."""
    unwritten = _MAPS_ARGUMENT.get(name) if isinstance(arguments[-1], Patches) else None
    for number, (array, ours, theirs) in enumerate(zip(arguments, found, expected, strict=True)):
        if isinstance(array, SgdParameter):
            yield array.velocity, ours.velocity, theirs.velocity
            yield array.velocity, join_master(ours.value, ours.remainder), join_master(theirs.value, theirs.remainder)
            yield array.value, ours.value, theirs.value
        elif isinstance(array, Patches):
            yield array.values, ours.values, theirs.values
        elif not isinstance(array, cupy.ndarray) or number == unwritten:
            continue
        elif name == "fused_activation_backward" and array is arguments[-1]:  # the partial sums may differ
            yield array, ours.sum(axis=0), theirs.sum(axis=0)
        else:
            yield array, ours, theirs


def exercise(model: ModelSpec, classes: int, devices: Sequence[Device], batch_size: int) -> None:
    """Runs every operation of a step, and also the operations that only other kinds of batch and replicas need."""
    network = trial_network(model, classes, devices, batch_size)
    short_batch = random_batch(model, classes, max(batch_size - 1, 1))
    network.train(short_batch, step=1, lr=0.01)
    network.collect(everything=True)

    cached = resident_batch(network)
    windows = np.column_stack([cached.rows, cached.views.corners])
    cut = replace(cached, shares=[replace(share, windows=windows) for share in cached.shares])
    for batch in (cached, cut, replace(short_batch, pixels=short_batch.pixels.astype(np.float32))):
        network.input_stage.load(batch)
        for device in devices:
            synchronize(device.main)  # each is loaded from the same pinned memory

    first = network.weighted[0]
    for parameter in first.parameters:
        parameter.allocate_total()
        parameter.sum_parts(first.device.main)


def check_kernels(
    model: ModelSpec,
    classes: int,
    gpu_ids: Sequence[int],
    precision: Precision,
    batch_size: int,
    extra: ModelSpec | None = None,
) -> list[Finding]:
    """Checks the general kernels, then the specialised ones, and then any further kernels that `extra` uses."""
    worst: dict[str, tuple[float, float]] = {}
    for specialised in (False, True):
        exercise(
            model, classes, [ShadowedDevice(gpu_id, precision, specialised, worst) for gpu_id in gpu_ids], batch_size
        )
    if extra:
        exercise(extra, classes, [ShadowedDevice(gpu_ids[0], precision, True, worst)], extra.training.batch_size)
    return [Finding.within(f"{kernel} in {precision}", *worst[kernel]) for kernel in sorted(worst)]
