"""What all layers have in common: the `Layer` class, the feature maps between layers, and a layer's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.interface import Array, Device, Patches, Stream, synchronize
from alexnet_cupy.backends.master_weights import REMAINDER_DTYPES, join_master, store_master
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.weights import Arrays


class MicroBatch(NamedTuple):
    """A range of a batch's images that goes forward alone: see `network/overlap.py` and `Step.infer_first`."""

    start: int = 0
    stop: int | None = None

    @property
    def images(self) -> slice:
        return slice(self.start, self.stop)

    def stream(self, device: Device) -> Stream:
        return device.side if self.start else device.main


WHOLE_BATCH = MicroBatch()


class Layer(ABC):
    """One device's part of a layer. It allocates every buffer when it is built; its passes only queue operations.

    On a GPU, `forward` and `backward` run once, to record a step that is then replayed. So a breakpoint or print in
    them fires only once. Use --cpu to step through every batch.
    """

    name: str
    device: Device
    arrays: Mapping[str, "LayerArray"] = {}
    """This device's share of the arrays that `ShapedLayer.arrays` declares, under the same names."""
    averages: Sequence["LayerArray"] = ()
    """The arrays that are running averages. Their `gradient` holds a change to add, not a gradient."""

    @property
    def parameters(self) -> list["LayerArray"]:
        """The arrays that SGD updates."""
        return [array for array in self.arrays.values() if array.gradient is not None and array not in self.averages]

    @abstractmethod
    def forward(self, training: bool, batch: MicroBatch = WHOLE_BATCH) -> None: ...

    @abstractmethod
    def backward(self) -> None:
        """Computes the gradients of the input and of any bias, from the gradient of the output."""

    def weight_gradient(self, stream: Stream) -> None:  # noqa: B027
        """Runs after `backward`. No earlier layer needs the result, so `network/step.py` may use another stream."""

    def from_file(self, arrays: Arrays) -> Arrays:
        """Converts arrays from the layout of the weights file to the layout on the device."""
        return arrays

    def to_file(self, arrays: Arrays) -> Arrays:
        return arrays


@dataclass(eq=False)
class Maps:
    """The feature maps between two layers on one device: values go forward, and their gradient comes back."""

    device: Device
    value: Array
    gradient: Array | None
    """None if no earlier layer needs a gradient."""
    fuses_im2col: bool = False
    fuses_col2im: bool = False
    """Whether the writer of these maps can also do the next convolution's im2col or col2im, which saves a pass."""
    patches: Patches | None = None
    patch_gradient: Patches | None = None
    """That convolution's buffers. When they are set, they are used instead of `value` and `gradient`."""

    @staticmethod
    def new(device: Device, images: int, shape: Shape, has_gradient: bool, dtype: DTypeLike | None = None) -> "Maps":
        value = device.empty((images, *shape), dtype)
        return Maps(device, value, device.empty(value.shape, dtype) if has_gradient else None)

    def followed_by(self, shape: Shape, learning: bool = False, dtype: DTypeLike | None = None) -> "Maps":
        """Allocates the output of a layer that reads these maps."""
        return Maps.new(self.device, self.images, shape, learning or self.gradient is not None, dtype)

    @property
    def images(self) -> int:
        return len(self.value)

    @property
    def shape(self) -> Shape:
        return Shape(*self.value.shape[1:])

    @property
    def grouped_gradient(self) -> Array | None:
        """The gradient with a leading axis of groups, like a convolution's: see `Stream.fused_activation_backward`."""
        return self.gradient if self.gradient is None or self.gradient.ndim == 5 else self.gradient[None]


class LayerArray:
    """A parameter or a buffer on a device, with its gradient if it is being trained."""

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
        """A weight has the precision of matrix products, and weight decay. Other parameters are treated as biases.

        Each group's gradient is written as `parts` partial sums. A group's values after the first `length` are padding.
        """
        self.device, self.is_weight, self.length = device, is_weight, length or prod(shape) // groups
        dtype = device.dtype if is_weight else device.master_dtype
        self.value = device.zeros(shape, dtype)
        """The copy to compute with. `backends/master_weights.py` explains what `remainder` adds to it."""
        self.version = 0
        """Counts the calls of `assign`, for a layer that keeps something computed from the value."""
        self.remainder: Array = None
        self._master_arrays = [self.value]
        if dtype != device.master_dtype:
            self.remainder = device.zeros(shape, REMAINDER_DTYPES[dtype.name])
            is_whole = self.remainder.dtype == device.master_dtype
            self._master_arrays = [self.remainder] if is_whole else [self.value, self.remainder]
        self.parts: Array = device.zeros((groups, parts, prod(shape) // groups), dtype) if learning else None
        self.gradient: Array = self.parts
        """What the update reads: the partial sums, or their total after `allocate_total`."""

    @property
    def whole_gradient(self) -> Array:
        """Where to write a gradient that has only one part."""
        return self.parts.reshape(self.value.shape)

    def allocate_total(self) -> None:
        """Makes room for the sum of the parts in full precision, which replicas need before the update."""
        groups, count, values = self.parts.shape
        if count > 1 or self.parts.dtype != self.device.master_dtype:
            self.gradient = self.device.zeros((groups, 1, values), self.device.master_dtype)

    def sum_parts(self, stream: Stream) -> None:
        if self.gradient is not self.parts:
            stream.sum_parts(self.parts, self.gradient)

    def assign(self, values: NDArray[Any]) -> None:
        self.version += 1
        if self.remainder is None:
            self.device.upload(values, self.value)
            return
        value, remainder = (np.empty(values.shape, array.dtype) for array in (self.value, self.remainder))
        store_master(values, value, remainder)
        self.device.upload(value, self.value)
        self.device.upload(remainder, self.remainder)

    def read(self) -> NDArray[Any]:
        return join_master(*map(self.device.download, self._master_arrays))

    def read_gradient(self) -> NDArray[Any]:
        parts = self.device.download(self.gradient).astype(self.device.master_dtype)
        return np.reshape(parts.sum(axis=1), self.value.shape)

    def allocate_snapshot(self) -> None:
        self._snapshot = [self.device.pinned(array.shape, array.dtype) for array in self._master_arrays]

    def snapshot(self) -> None:
        """Queues a copy to the host without waiting for it, so it returns much sooner than `read`."""
        for array, pinned in zip(self._master_arrays, self._snapshot, strict=True):
            self.device.main.copy(array, pinned)

    def read_snapshot(self) -> NDArray[Any]:
        synchronize(self.device.main)
        return join_master(*self._snapshot)
