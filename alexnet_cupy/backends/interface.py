"""What the layers ask of a backend.

Feature maps are (images, height, width, channels). No operation allocates or returns anything: each writes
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
"""A NumPy or a CuPy array. Layers only take views of one; they never compute with it."""

Precision = Literal["fp64", "fp32", "tf32", "bf16", "fp16"]


@dataclass(frozen=True)
class ResponseRule:
    """What follows a product, in one pass: the bias, the nonlinearity, normalisation, then pooling."""

    window: Window
    activation: Activation = "none"
    lrn: LrnSpec | None = None
    columns: int = 1
    """Normalisation does not cross from one column's channels to the other's."""
    pool: Literal["max_pool", "average_pool"] | None = None


@dataclass(frozen=True)
class BatchNormRule:
    group: int
    """This many neighbouring images share a mean and a variance. The batch's last group may be short."""
    pixels: int
    epsilon: float
    averaging_rate: float


@dataclass(frozen=True)
class DropoutRule:
    """A unit survives, times `gain`, if its random word is at least `threshold`."""

    threshold: int
    gain: float
    seed: int
    layer: int
    first_channel: int
    all_channels: int
    first_image: int = 0
    """These three place this device's units in the whole layer and batch, so that any split draws one mask."""


@dataclass(frozen=True)
class UpdateRule:
    momentum: float
    weight_decay: float
    """Of the weights. Biases have none."""
    bias_rate_factor: float = 1


class Learner(NamedTuple):
    """A parameter, as the update takes it."""

    gradient: Array
    """(groups, parts, values). The parts are added up in full precision, in a fixed order."""
    length: int
    """A group's values beyond these are padding, and stay as they are."""
    velocity: Array
    value: Array
    rest: Array | None
    """See `master.py`."""


class Patches(NamedTuple):
    """A convolution's patches, or their gradient.

    An operation that is given these beside its output maps also does the work of `im2col`, into a buffer whose
    padding is zero already. It need not write the maps themselves.
    """

    layout: PatchLayout
    values: Array


class RefusedProductError(RuntimeError):
    """The library behind `matmul` will not take these operands."""


class Event(Protocol):
    """A point in the work of the stream that made it."""

    def record(self) -> None:
        """Move the point to the end of what has been queued so far."""

    def synchronize(self) -> None:
        """Block the host until the stream has reached the point."""

    def seconds_since(self, earlier: "Event") -> float:
        """For two timed events that have been reached."""


class Stream(Protocol):
    """A queue of operations on one device. They run in order; two streams are ordered only by `wait`."""

    device: "Device"

    def event(self, timed: bool = False) -> Event: ...

    def wait(self, event: Event) -> None:
        """Hold back later operations until the point at which `event` was last recorded."""

    def copy(self, source: Array, target: Array) -> None:
        """Between contiguous arrays of one size, on any device or in pinned memory."""

    def borrow(self, tensor: Any) -> Array:
        """One of DALI's tensors as an array, with no copy. DALI must have been told of this stream."""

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
        """images = (crop of (pixels - mean) + lighting) * scales for the first `count`, and 0 for the rest.

        Each row of `views` holds the image's row in `pixels`, the crop's top and left, and whether to mirror.
        Pixels that are not uint8 have been cropped, mirrored and lit already; then only the mean is cropped.
        """

    def im2col(self, layout: PatchLayout, maps: Array, patches: Array) -> None:
        """Copy out the patch under each position of the window. `patches.py` draws the layout."""

    def col2im(self, layout: PatchLayout, patches: Array, maps: Array) -> None:
        """The adjoint of `im2col`: each pixel becomes the sum of its copies."""

    def flip(self, weights: Array, flipped: Array) -> None:
        """(group, strip number, value, filter) to (group, value, strip number reversed, filter)."""

    def matmul(self, left: Array, right: Array, product: Array) -> None:
        """As `numpy.matmul`, on views of two or three axes, each with a unit stride in one of its last two."""

    def sum_parts(self, parts: Array, total: Array) -> None:
        """total[g, 0] = the sum over p of parts[g, p], in a fixed order."""

    def respond(
        self, rule: ResponseRule, x: Array, bias: Array | None, y: Array, winners: Array | None, patches: Patches | None
    ) -> None:
        """y = pool(lrn(activation(x + bias))). Max pooling notes each winner's place in its window."""

    def respond_backward(
        self,
        rule: ResponseRule,
        x: Array,
        bias: Array | None,
        winners: Array | None,
        dy: Array | Patches,
        dx: Array,
        bias_parts: Array | None,
    ) -> None:
        """The gradient of `respond`. The rows of `bias_parts` sum to the bias's.

        `dx` is (groups, images, height, margin + width + margin, channels of a group), as a convolution wants
        it. The margins are left alone. Without normalisation or pooling, `dy` may come as patches, before col2im.
        """

    def image_moments(self, x: Array, moments: Array) -> None:
        """`moments` is (2, images, channels): each map's mean, then its variance."""

    def group_moments(
        self,
        rule: BatchNormRule,
        count: Array,
        moments: Array,
        running_mean: Array,
        running_variance: Array,
        mean: Array,
        variance: Array,
        mean_drift: Array,
        variance_drift: Array,
    ) -> None:
        """The last four are (groups, channels), of the first `count[0]` images alone.

        A drift is how far the group moves a running average, as its share of a full batch of `count[1]`.
        """

    def normalise(
        self, rule: BatchNormRule, count: Array, x: Array, mean: Array, variance: Array, gain: Array, z: Array
    ) -> None:
        """z = gain u, where u = (x - mean) / sqrt(variance + epsilon); or 0, after the first `count[0]` images."""

    def normalise_sums(
        self, rule: BatchNormRule, x: Array, mean: Array, variance: Array, dz: Array, sums: Array, products: Array
    ) -> None:
        """Over each map, the sums of dz and of dz u. Those of dz u are the parts of the gain's gradient."""

    def normalise_backward(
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
        """The gradient of `normalise`, given each group's totals of `normalise_sums`. `dx` is as in `respond_backward`.

        Without the totals, the mean and the variance count as constants.
        """

    def add_drift(self, overflow: Array, drift: Array, average: Array) -> None:
        """Add each row of `drift`, unless one of the two `overflow` flags is set."""

    def dropout(self, rule: DropoutRule, step: Array, x: Array, y: Array) -> None: ...

    def join(self, first: Array, second: Array, whole: Array) -> None:
        """Concatenate two columns' channels."""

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
        """Each image's probabilities and scores: its loss, and how many classes outrank its label.

        `gradient` is that of the first `count[0]` images' summed loss, over `count[1]`, times
        `loss_scale`. Where `logits` are wider than `probabilities`, the rest is padding.
        The loss's target gives a share of `smoothing` to all classes evenly, and the rest to the label.
        """

    def update(
        self, rule: UpdateRule, rate: Array, loss_scale: Array, overflow: Array, weight: Learner, bias: Learner
    ) -> None:
        """One step of section 5's rule for a layer, unless one of the two `overflow` flags is set."""

    def flag_overflow(self, gradient: Array, flag: Array) -> None:
        """Set the flag if any value is not finite."""

    def adjust_loss_scale(self, patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
        """Halve the scale after an overflow, double it after `patience` steps without; clear the first flag."""


ARITHMETIC = [name for name in vars(Stream) if name[0] != "_" and name not in ("event", "wait", "copy", "borrow")]
"""The operations that compute something."""


class Collectives(Protocol):
    """Joins a device to its counterparts in the other replicas. All make the same calls, in the same order."""

    def combine(self, stream: Stream, sums: Sequence[Array], gathers: Sequence[tuple[Array, Array]] = ()) -> None:
        """Each of `sums` becomes the sum over the replicas. In each (own, everyone's) pair, the rows are joined."""


class Device(Protocol):
    """Memory and three streams. The methods themselves block until they are done."""

    name: str
    gpu_id: int | None
    precision: Precision
    dtype: np.dtype[Any]
    """Of feature maps, the weights that enter products, and the gradients of both."""
    master_dtype: np.dtype[Any]
    """Of the weights that are updated, their momentum, the biases and the logits."""

    @property
    def main(self) -> Stream:
        """The forward and backward passes."""

    @property
    def side(self) -> Stream:
        """Weight gradients and updates, which nothing else in the step waits for."""

    @property
    def feed(self) -> Stream:
        """The next batch's way onto the device."""

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array: ...

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Host memory that streams can copy to and from while the host goes on."""

    def strided(self, array: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
        """A view of a contiguous array, with `steps` and `start` counted in values."""

    def upload(self, values: NDArray[Any], array: Array) -> None: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def free_bytes(self) -> int: ...

    def reach(self, other: "Device") -> None:
        """Let copies to `other` go directly, if the hardware can."""

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quicker way to queue, again and again, what `work` queues on this device or any other."""


def relative_error(found: ArrayLike, expected: ArrayLike, norm: float = 2) -> float:
    """The norm of the difference over the norm of `expected`. With `np.inf`, a single wrong value shows.

    Infinite if the shapes differ or a value is not finite, so that a NaN fails every comparison.
    """
    a, b = np.asarray(found).astype(np.float64), np.asarray(expected).astype(np.float64)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.inf
    difference, size = (float(np.linalg.norm(values.ravel(), norm)) for values in (a - b, b))
    return difference / size if size else np.inf if difference else 0.0
