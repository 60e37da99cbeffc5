"""What the layers have in common: feature maps, and the arrays that a layer keeps on its device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.interface import Array, Device, Patches, Stream
from alexnet_cupy.backends.master_weights import REST_DTYPES, join_master, store_master
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.weights import Arrays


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

    def allocate_snapshot(self) -> None:
        self._aside = [self.device.pinned(part.shape, part.dtype) for part in self._master_parts]

    def snapshot(self) -> None:
        """Only queues a copy, and so takes far less time than `read`."""
        for part, room in zip(self._master_parts, self._aside, strict=True):
            self.device.main.copy(part, room)

    def read_snapshot(self) -> NDArray[Any]:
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


@dataclass(eq=False)
class Maps:
    """What passes between two layers on one device: values forward, and their gradient back."""

    device: Device
    value: Array
    gradient: Array | None
    """None where nothing earlier needs one."""
    writer_does_im2col: bool = False
    writer_does_col2im: bool = False
    """Whether whoever writes these maps also does that for a convolution, which saves a pass over them each way."""
    patches: Patches | None = None
    patch_gradient: Patches | None = None
    """Where the convolution then wants its patches, and leaves their gradient. `value` and `gradient` go unused."""

    @staticmethod
    def new(device: Device, images: int, shape: Shape, has_gradient: bool, dtype: DTypeLike | None = None) -> "Maps":
        value = device.empty((images, *shape), dtype)
        return Maps(device, value, device.empty(value.shape, dtype) if has_gradient else None)

    def followed_by(self, shape: Shape, learning: bool = False, dtype: DTypeLike | None = None) -> "Maps":
        """The output of a layer that reads these."""
        return Maps.new(self.device, self.images, shape, learning or self.gradient is not None, dtype)

    @property
    def images(self) -> int:
        return len(self.value)

    @property
    def shape(self) -> Shape:
        return Shape(*self.value.shape[1:])


class MicroBatch(NamedTuple):
    """Some of a batch's images, which go forward on a stream of their own. `network/overlap.py` says why."""

    start: int = 0
    stop: int | None = None

    @property
    def images(self) -> slice:
        return slice(self.start, self.stop)

    def stream(self, device: Device) -> Stream:
        return device.side if self.start else device.main


WHOLE_BATCH = MicroBatch()


class Layer(ABC):
    name: str
    device: Device
    arrays: Mapping[str, LayerArray] = {}
    """This device's share of those that `ShapedLayer.arrays` declares, by the same names."""
    averages: Sequence[LayerArray] = ()
    """Those of them that follow the batches. In place of a gradient, each has a drift to add."""

    @property
    def parameters(self) -> list[LayerArray]:
        """The arrays that are learning."""
        return [array for array in self.arrays.values() if array.gradient is not None and array not in self.averages]

    @abstractmethod
    def forward(self, training: bool) -> None: ...

    @abstractmethod
    def backward(self) -> None:
        """From the gradient of the output to that of the input, and of any bias."""

    def weight_gradient(self, stream: Stream) -> None:  # noqa: B027
        """Follows `backward`. No earlier layer needs it, so `network/step.py` may put it on another stream."""

    def from_file(self, arrays: Arrays) -> Arrays:
        """From the layout of the weights file to the one that suits the device."""
        return arrays

    def to_file(self, arrays: Arrays) -> Arrays:
        return arrays
