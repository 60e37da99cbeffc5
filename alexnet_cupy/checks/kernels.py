"""Every kernel and product against NumPy, on the very inputs that it meets in a step.

A whole step in 16 bits can only agree roughly, since one rounding can change which unit wins a pooling window.
One operation at a time, the agreement must be as close as the last bit of the stored type.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.stats import poisson

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.cuda.device import CudaDevice
from alexnet_cupy.backends.interface import ARITHMETIC, Array, Device, Learner, Patches, Precision, relative_error
from alexnet_cupy.backends.master_weights import join_master
from alexnet_cupy.batch import CropBatch
from alexnet_cupy.checks.findings import Finding
from alexnet_cupy.checks.speed import random_batch
from alexnet_cupy.checks.whole_step import trial_network
from alexnet_cupy.models.schema import ModelSpec

LATER_IDEAS = Path(__file__).with_name("later-ideas.toml")

# The worst difference over the largest value: one step of the stored type, or fp32's rounding over a long sum.
_LIMITS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 1e-4}
_TF32_LIMIT = 2.0**-9
# The chance that a pooling window's winner differs, for two candidates that agree to the last bits.
_NEAR_TIES = 1e-4
_FALSE_ALARMS = 1e-6
# Where an operation is given the maps that it need not write, if it writes their patches.
_MAPS_ARGUMENT = {"augment": 6, "respond": 3}


def near_tie_limit(windows: int) -> float:
    """The share of winners that may differ. Among few windows, chance alone takes it well above `_NEAR_TIES`."""
    return float(poisson.isf(_FALSE_ALARMS, _NEAR_TIES * windows)) / windows


class ShadowedDevice(CudaDevice):
    """Runs each operation at once, and again in NumPy on a copy of its arguments."""

    def __init__(self, gpu_id: int, precision: Precision, fast: bool, worst: dict[str, tuple[float, float]]) -> None:
        """`worst` collects each kernel's (error, limit)."""
        super().__init__(gpu_id, precision)
        self.side = self.feed = self.main
        self.main.uses_fast_forms = fast
        self._worst, self._launched, numpy = worst, list[str](), CpuDevice().main
        for name in ARITHMETIC:
            setattr(self.main, name, partial(self.run_both, name, getattr(self.main, name), getattr(numpy, name)))
        self.main.launch = partial(self._launch, self.main.launch)  # type: ignore[method-assign]

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        """Zeroed, so that what neither side writes compares equal."""
        array = super().empty(shape, dtype)
        self.upload(np.zeros(shape, array.dtype), array)
        return array

    def _launch(self, launch: Callable[..., None], kernel: str, *arguments: Any) -> None:
        self._launched.append(kernel.partition(":")[2])
        launch(kernel, *arguments)

    def run_both(self, name: str, on_card: Callable[..., None], in_numpy: Callable[..., None], *arguments: Any) -> None:
        shadows, launches = self.fetch(arguments), len(self._launched)
        in_numpy(*shadows)
        on_card(*arguments)
        kernel = next(iter(self._launched[launches:]), name)
        for array, found, expected in _comparable(name, arguments, self.fetch(arguments), shadows):
            if array.dtype.name in _LIMITS:
                limit = _TF32_LIMIT if name == "matmul" and self.precision == "tf32" else _LIMITS[array.dtype.name]
                result = relative_error(found, expected, np.inf), limit
            elif name == "respond":
                result = float(np.mean(found != expected)), near_tie_limit(array.size)
            else:  # no other integer may differ
                result = float(np.any(found != expected)), _NEAR_TIES
            self._worst[kernel] = max(self._worst.get(kernel, result), result, key=lambda pair: pair[0] / pair[1])

    def fetch(self, value: Any) -> Any:
        """A host copy of any view, or of all those in a tuple, with 16-bit floats widened."""
        if isinstance(value, tuple):
            copies = map(self.fetch, value)
            return type(value)(*copies) if isinstance(value, Learner | Patches) else tuple(copies)
        if not isinstance(value, cupy.ndarray):
            return value
        values = self.download(self.whole(value))
        values = values.astype(np.float32) if value.dtype.name in _LIMITS else values
        strides = [stride // value.itemsize * values.itemsize for stride in value.strides]
        return np.ndarray(value.shape, values.dtype, values, 0, strides)

    def whole(self, view: Array) -> Array:
        """All the memory that it spans."""
        last = sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
        return self.strided(view, (last // view.itemsize + 1,), (1,))


def _comparable(
    name: str, arguments: Sequence[Any], found: Sequence[Any], expected: Sequence[Any]
) -> Iterator[tuple[Array, NDArray[Any], NDArray[Any]]]:
    """Each array on the card, for its type, with the two results that must agree."""
    unwritten = _MAPS_ARGUMENT.get(name) if isinstance(arguments[-1], Patches) else None
    for number, (array, ours, theirs) in enumerate(zip(arguments, found, expected, strict=True)):
        if isinstance(array, Learner):
            yield array.velocity, ours.velocity, theirs.velocity
            yield array.velocity, join_master(ours.value, ours.rest), join_master(theirs.value, theirs.rest)
            yield array.value, ours.value, theirs.value
        elif isinstance(array, Patches):
            yield array.values, ours.values, theirs.values
        elif not isinstance(array, cupy.ndarray) or number == unwritten:
            continue
        elif name == "respond_backward" and array is arguments[-1]:  # each backend parts the bias its own way
            yield array, ours.sum(axis=0), theirs.sum(axis=0)
        else:
            yield array, ours, theirs


def exercise(model: ModelSpec, classes: int, devices: Sequence[Device], batch_size: int) -> None:
    """Every operation of a step, and those that only DALI's batches and replicas need."""
    network = trial_network(model, classes, devices, batch_size)
    short_batch = random_batch(model, classes, max(batch_size - 1, 1))
    network.train(short_batch, step=1, lr=0.01)
    network.collect(everything=True)

    crops = short_batch.pixels[:, : model.input.crop, : model.input.crop]
    tensor = devices[0].empty(crops.shape, np.float16 if devices[0].dtype.itemsize == 2 else np.float32)
    devices[0].upload(crops, tensor)
    network.input_stage.load(CropBatch(short_batch.labels, short_batch.views, tensor))

    first = network.weighted[0]
    for parameter in first.parameters:
        parameter.keep_total()
        parameter.add_up(first.device.main)


def check_kernels(
    model: ModelSpec,
    classes: int,
    gpu_ids: Sequence[int],
    precision: Precision,
    batch_size: int,
    extra: ModelSpec | None = None,
) -> list[Finding]:
    """The general kernels, and then the fast forms that this model gets. `extra` brings kernels that it may lack."""
    worst: dict[str, tuple[float, float]] = {}
    for fast in (False, True):
        exercise(model, classes, [ShadowedDevice(gpu_id, precision, fast, worst) for gpu_id in gpu_ids], batch_size)
    if extra:
        exercise(extra, classes, [ShadowedDevice(gpu_ids[0], precision, True, worst)], extra.training.batch_size)
    return [Finding.within(f"{kernel} in {precision}", *worst[kernel]) for kernel in sorted(worst)]
