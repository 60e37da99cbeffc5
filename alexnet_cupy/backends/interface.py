"""The backend interface: every operation that a layer may ask of the CPU or a GPU.

Feature maps are (images, height, width, channels). An operation never allocates or returns anything. It writes
into arrays made beforehand, so that a whole step can be recorded once and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.models.geometry import Window
from alexnet_cupy.models.schema import Activation, LrnSpec

Array = Any
"""A NumPy or CuPy array. Layers may take views of an array, but only a `Stream` computes with it."""

Precision = Literal["fp64", "fp32", "tf32", "bf16", "fp16"]


@dataclass(frozen=True)
class ActivationRule:
    """The settings of a fused activation: the nonlinearity, then LRN, then pooling."""

    window: Window
    activation: Activation = "none"
    lrn: LrnSpec | None = None
    columns: int = 1
    """LRN does not cross from one column's channels to the other's."""
    pool: Literal["max_pool", "average_pool"] | None = None


class BatchNormRule(NamedTuple):
    group: int
    """The number of consecutive images that share a mean and a variance. A batch's last group may be smaller."""
    pixels: int
    epsilon: float
    averaging_rate: float


class DropoutRule(NamedTuple):
    """A unit is kept, and multiplied by `gain`, if its random 32-bit word is at least `threshold`."""

    threshold: int
    gain: float
    seed: int
    layer: int
    first_channel: int
    all_channels: int
    first_image: int = 0
    """The last three fields locate this device's units in the whole layer and batch, so every split gets one mask."""


@dataclass(frozen=True)
class UpdateRule:
    momentum: float
    weight_decay: float
    """Applies to weights only, not to biases."""
    bias_rate_factor: float = 1


class SgdParameter(NamedTuple):
    """The arrays that the SGD update reads and writes for one parameter."""

    gradient: Array
    """Partial sums, as (groups, parts, values). They are added up in full precision, in a fixed order."""
    length: int
    """The number of values in a group that are updated. Any further values are padding."""
    velocity: Array
    value: Array
    remainder: Array | None
    """The precision that a 16-bit `value` lacks. See `master_weights.py`."""


class Patches(NamedTuple):
    """A convolution's im2col buffer, or the gradient of that buffer.

    An operation that is given `Patches` as well as its output maps also does the work of `im2col`, and may leave the
    maps unwritten. The buffer's padding must already be zero.
    """

    layout: PatchLayout
    values: Array


class UnsupportedMatmulError(RuntimeError):
    """The library behind `matmul` does not accept these operands."""


class Event(Protocol):
    """A marker in the queue of the stream that created it."""

    def record(self) -> None:
        """Moves the marker to the end of the work queued so far."""

    def synchronize(self) -> None:
        """Blocks the host until the stream has reached the marker."""

    def seconds_since(self, earlier: "Event") -> float:
        """Returns the time between two timed events. The stream must have reached both."""


class Stream(Protocol):
    """A queue of operations on one device. They run in order; two streams are ordered only by `wait`."""

    device: "Device"

    def event(self, timed: bool = False) -> Event: ...

    def wait(self, event: Event) -> None:
        """Delays this stream's later operations until the point at which `event` was last recorded."""

    def copy(self, source: Array, target: Array) -> None:
        """Copies between contiguous arrays of the same size, on any device or in pinned host memory."""

    def borrow(self, tensor: Any) -> Array:
        """Returns a DALI tensor as an array, without copying it. DALI must have been given this stream."""

    def crop(self, photos: Array, windows: Array, crops: Array) -> None:
        """Cuts crops out of photos, as bytes. A row of `windows` holds a photo's row, and its crop's top and left."""

    def augment(
        self,
        pixels: Array,
        views: Array,
        lighting: Array,
        mean: Array,
        scales: Sequence[float],
        count: int,
        images: Array,
        patches: Patches | None = None,
    ) -> None:
        """images = (crop of (pixels - mean) + lighting) * scales for the first `count` images, and 0 for the others.

        Each row of `views` holds the image's row in `pixels`, the crop's top and left, and whether to mirror.
        If the pixels are no larger than the images, they are already cropped, and only the mean is.
        """

    def im2col(self, layout: PatchLayout, maps: Array, patches: Array) -> None:
        """Copies out the patch under each position of the window. `patches.py` draws the layout."""

    def col2im(self, layout: PatchLayout, patches: Array, maps: Array) -> None:
        """The adjoint of `im2col`: each pixel becomes the sum of its copies."""

    def flip(self, weights: Array, flipped: Array) -> None:
        """Reorders weights from (group, strip, value, filter) to (group, value, strip reversed, filter)."""

    def matmul(self, left: Array, right: Array, product: Array) -> None:
        """Like `numpy.matmul`, for views. A GPU takes two or three axes, and one of the last two has a stride of 1."""

    def sum_parts(self, parts: Array, total: Array) -> None:
        """total[g, 0] = the sum over p of parts[g, p], in a fixed order."""

    def fused_activation(
        self,
        rule: ActivationRule,
        x: Array,
        bias: Array | None,
        y: Array,
        argmax: Array | None,
        patches: Patches | None,
    ) -> None:
        """y = pool(lrn(activation(x + bias))). Max pooling also stores where each window's maximum was, in `argmax`."""

    def fused_activation_backward(
        self,
        rule: ActivationRule,
        x: Array,
        bias: Array | None,
        argmax: Array | None,
        dy: Array | Patches,
        dx: Array,
        bias_parts: Array | None,
    ) -> None:
        """Writes the gradient of `fused_activation`. The rows of `bias_parts` add up to the bias's gradient.

        `dx` has the layout that a convolution needs: (groups, images, height, margin + width + margin, channels of a
        group). The margins are not written. Without LRN or pooling, `dy` may be given as patches, before col2im.
        """

    def image_moments(self, x: Array, moments: Array) -> None:
        """Writes the mean and the variance of each feature map into `moments`, which is (2, images, channels)."""

    def group_moments(
        self,
        rule: BatchNormRule,
        count: Array,
        moments: Array,
        running_mean: Array,
        running_variance: Array,
        mean: Array,
        variance: Array,
        mean_delta: Array,
        variance_delta: Array,
    ) -> None:
        """Combines the moments of the first `count[0]` images into the last four arrays, each (groups, channels).

        A delta is the group's change to a running average, weighted by its share of a full batch of `count[1]` images.
        """

    def batch_norm_forward(
        self, rule: BatchNormRule, count: Array, x: Array, mean: Array, variance: Array, gain: Array, z: Array
    ) -> None:
        """z = gain u, where u = (x - mean) / sqrt(variance + epsilon). After the first `count[0]` images, z = 0."""

    def batch_norm_backward_sums(
        self, rule: BatchNormRule, x: Array, mean: Array, variance: Array, dz: Array, sums: Array, products: Array
    ) -> None:
        """Sums dz and dz u over each feature map. The sums of dz u are also the partial sums of the gain's gradient."""

    def batch_norm_backward(
        self,
        rule: BatchNormRule,
        count: Array,
        x: Array,
        mean: Array,
        variance: Array,
        gain: Array,
        dz: Array,
        sums: Array | None,
        products: Array | None,
        dx: Array,
    ) -> None:
        """Writes the gradient of `batch_norm_forward`. `dx` has the same layout as in `fused_activation_backward`.

        `sums` and `products` are each group's totals from `batch_norm_backward_sums`. If they are None, the mean and
        the variance are treated as constants.
        """

    def update_running_average(self, overflow: Array, delta: Array, average: Array) -> None:
        """Adds every row of `delta` to `average`, unless either `overflow` flag is set."""

    def dropout(self, rule: DropoutRule, step: Array, x: Array, y: Array) -> None: ...

    def concat_halves(self, first: Array, second: Array, whole: Array) -> None:
        """Concatenates the two columns' channels."""

    def take_half(self, whole: Array, column: int, addend: Array | None, half: Array) -> None:
        """half = one column's channels of `whole`, plus `addend`."""

    def softmax_loss(
        self,
        logits: Array,
        labels: Array,
        count: Array,
        loss_scale: Array,
        probabilities: Array,
        scores: Array,
        gradient: Array | None,
        smoothing: float,
    ) -> None:
        """Writes each image's probabilities and two scores: its loss, and the number of classes ranked above its label.

        `gradient` is the gradient of (summed loss of the first `count[0]` images) * `loss_scale` / `count[1]`.
        If `logits` is wider than `probabilities`, the extra columns are padding. With label smoothing, the target
        spreads `smoothing` evenly over all classes and gives 1 - `smoothing` to the label.
        """

    def update(
        self, rule: UpdateRule, lr: Array, loss_scale: Array, overflow: Array, weight: SgdParameter, bias: SgdParameter
    ) -> None:
        """Applies one SGD update (section 5) to a layer, unless either `overflow` flag is set."""

    def flag_overflow(self, gradient: Array, flag: Array) -> None:
        """Sets the flag if any value is infinite or NaN."""

    def adjust_loss_scale(self, patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
        """Halves the scale after an overflow, or doubles it after `patience` good steps. Clears the first flag."""


ARITHMETIC = [name for name in vars(Stream) if name[0] != "_" and name not in ("event", "wait", "copy", "borrow")]
"""The names of the operations that compute something."""


class Collectives(Protocol):
    """Connects a device to the matching device of every other replica. All must make the same calls in one order."""

    def combine(self, stream: Stream, sums: Sequence[Array], gathers: Sequence[tuple[Array, Array]] = ()) -> None:
        """All-reduces each array in `sums` in place, and all-gathers the rows of each (local, gathered) pair."""


class Device(Protocol):
    """The memory and the three streams of the CPU or one GPU. Unlike a stream's, its methods block until done."""

    name: str
    gpu_id: int | None
    uses_host_memory: bool
    """True for the CPU, and for a GPU that has no memory of its own."""
    precision: Precision
    dtype: np.dtype[Any]
    """The type of feature maps, of the weights that matrix products read, and of the gradients of both."""
    master_dtype: np.dtype[Any]
    """The type of the master weights, the momentum, the biases and the logits."""

    @property
    def main(self) -> Stream:
        """The stream for the forward and backward passes."""

    @property
    def side(self) -> Stream:
        """The stream for weight gradients and updates, which nothing else in the step waits for."""

    @property
    def feed(self) -> Stream:
        """The stream that copies the next batch to the device."""

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array: ...

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates pinned host memory, which streams can copy to and from asynchronously."""

    def strided(self, array: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
        """Returns a view of a contiguous array. `steps` and `start` count values, not bytes."""

    def upload(self, values: NDArray[Any], array: Array) -> None: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def free_bytes(self) -> int: ...

    def total_bytes(self) -> int: ...

    def enable_peer_access(self, other: "Device") -> None:
        """Allows direct copies to `other`, if the hardware supports them."""

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that quickly queues the same operations as `work`, on this device or any other.

        On a GPU, `work` runs only once, here: its operations are recorded, and the returned function replays them.
        So a breakpoint or print in `work` fires only once. On the CPU (--cpu), `work` runs on every call.
        """


def synchronize(*streams: Stream) -> None:
    """Blocks the host until the streams have finished everything queued so far."""
    for stream in streams:
        event = stream.event()
        event.record()
        event.synchronize()


def relative_error(found: ArrayLike, expected: ArrayLike, norm: float = 2) -> float:
    """Returns |found - expected| / |expected|. With `norm=np.inf`, even a single wrong value is noticed.

    The result is infinite if the shapes differ or a value is not finite, so that a NaN fails every comparison.
    """
    a, b = np.asarray(found).astype(np.float64), np.asarray(expected).astype(np.float64)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.inf
    difference, size = (float(np.linalg.norm(values.ravel(), norm)) for values in (a - b, b))
    return difference / size if size else np.inf if difference else 0.0
