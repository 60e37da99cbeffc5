"""The batches that a data loader gives to the network, and the scores that come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field


@dataclass(frozen=True)
class Augmentations:
    """The crop, mirror and colour shift of each image in a batch (section 4.1)."""

    top: NDArray[np.int32]
    left: NDArray[np.int32]
    mirror: NDArray[np.bool_]
    lighting: NDArray[np.float32]
    """(images, 3): added to the red, green and blue of every pixel."""

    @staticmethod
    def central(images: int, size: int, crop: int) -> "Augmentations":
        corner = np.full(images, (size - crop) // 2, np.int32)
        return Augmentations(corner, corner, np.zeros(images, np.bool_), np.zeros((images, 3), np.float32))

    @property
    def corners(self) -> NDArray[np.int32]:
        return np.array([self.top, self.left]).T

    def apply(self, photos: NDArray[Any], crop: int) -> NDArray[np.float32]:
        """Returns the augmented photos, computed on the host. In training, `Stream.augment` computes them."""
        crops = [
            photo[top : top + crop, left : left + crop][:, :: -1 if mirror else 1]
            for photo, top, left, mirror in zip(photos, self.top, self.left, self.mirror, strict=True)
        ]
        return np.asarray(np.stack(crops) + self.lighting[:, None, None], np.float32)


@dataclass(frozen=True)
class PixelBatch:
    """Images on the host, as bytes or floats: (images, size, size, 3)."""

    labels: NDArray[np.int32]
    views: Augmentations
    pixels: NDArray[Any]

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.arange(len(self.labels))


@dataclass
class Share:
    """The images of a batch that come from one device. Decoded ones lie in its memory, or in pinned memory."""

    cache: Any = ()
    """The device's cached photos. The last rows are still to be filled, with `photos`."""
    photos: Any = ()
    crops: Any = ()
    """Of the decoded images for which the cache has no room."""
    windows: Any = ()
    """The row, top and left of each crop to cut from the cache."""

    @property
    def count(self) -> int:
        return len(self.crops) + len(self.windows)


@dataclass
class SharedBatch:
    """A data loader's batch, with a share for each device. `network/input_stage.py` gathers the shares' crops."""

    labels: NDArray[np.int32]
    views: Augmentations
    rows: NDArray[np.integer[Any]]
    """Each image's place among the gathered crops or, if the shares have none, in the cache."""
    shares: Sequence[Share]
    is_divided: bool = False
    """Whether the devices have different images, and so must send each other their crops."""
    keep_alive: object = None


Batch = PixelBatch | SharedBatch


@dataclass(frozen=True)
class Scores:
    """The loss and the errors, summed over some images."""

    images: int = 0
    loss: float = 0.0
    top1_misses: int = 0
    top5_misses: int = 0
    missed_labels: Annotated[tuple[int, ...], Field(exclude=True)] = ()
    """The true labels of the top-1 misses. They are only kept at test time."""

    def __add__(self, other: "Scores") -> "Scores":
        images, loss = self.images + other.images, self.loss + other.loss
        misses = self.top1_misses + other.top1_misses, self.top5_misses + other.top5_misses
        return Scores(images, loss, *misses, self.missed_labels + other.missed_labels)

    @property
    def mean_loss(self) -> float:
        return self.loss / self.images

    @property
    def top1_error(self) -> float:
        return self.top1_misses / self.images

    @property
    def top5_error(self) -> float:
        return self.top5_misses / self.images


def has_top5(classes: int) -> bool:
    """Returns whether a top-5 error means anything. With five classes or fewer, it is always 0."""
    return classes > 5


def with_top5(error: float, classes: int, form: str = ".1%") -> str:
    """Returns the text to print after a top-1 error, such as " (top-5 12.3%)"."""
    return f" (top-5 {error:{form}})" if has_top5(classes) else ""
