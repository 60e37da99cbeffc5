"""What the layers have in common."""

from dataclasses import dataclass
from typing import Protocol

from numpy.typing import DTypeLike

from alexnet_cupy.backends.interface import Array, Device, Patches
from alexnet_cupy.models.geometry import Shape


@dataclass(eq=False)
class Maps:
    """What passes between two layers on one device: values forward, and their gradient back."""

    device: Device
    value: Array
    gradient: Array | None
    """None where nothing earlier learns."""
    writer_does_im2col: bool = False
    writer_does_col2im: bool = False
    """Whether whoever writes these maps also does that for a convolution, which saves a pass over them each way."""
    patches: Patches | None = None
    patch_gradient: Patches | None = None
    """Set by a convolution that reads them. Where the writer uses these, `value` or `gradient` may stay unwritten."""

    @staticmethod
    def new(device: Device, images: int, shape: Shape, learning: bool, dtype: DTypeLike | None = None) -> "Maps":
        value = device.empty((images, *shape), dtype)
        return Maps(device, value, device.empty(value.shape, dtype) if learning else None)

    def followed_by(self, shape: Shape) -> "Maps":
        """The output of a layer that has no weights."""
        return Maps.new(self.device, self.images, shape, self.gradient is not None)

    @property
    def images(self) -> int:
        return len(self.value)

    @property
    def shape(self) -> Shape:
        return Shape(*self.value.shape[1:])


class Layer(Protocol):
    @property
    def name(self) -> str: ...

    def forward(self, training: bool) -> None: ...

    def backward(self) -> None:
        """From the gradient of the output to that of the input."""
