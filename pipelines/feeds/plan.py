"""The sampler: which images each step gets, and how they are augmented (section 4.1).

Every choice is a function of the seed, the step and the place in the batch. So the step number is enough to resume
the stream of data, and the stream is the same for every data loader and backend.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.philox import Purpose, normal, philox
from alexnet_cupy.batch import Augmentations
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.schema import ModelSpec

STEPS_DRAWN_AT_ONCE = 32
"""Planned one batch at a time, NumPy's overhead would be a sixth of a fast GPU's step."""


@dataclass(frozen=True)
class BatchPlan:
    """The rows and the augmentations of one batch, before any pixels are read."""

    rows: NDArray[np.int64]
    views: Augmentations

    def share(self, places: range) -> "BatchPlan":
        """Returns a replica's part. A replica that a short batch leaves empty gets one image, which is then ignored."""
        part = slice(places.start, places.stop) if places.start < len(self.rows) else slice(1)
        return BatchPlan(self.rows[part], Augmentations(*(values[part] for values in vars(self.views).values())))


@dataclass(frozen=True)
class TrainingPlan:
    model: ModelSpec
    images: int
    batch_size: int
    seed: int
    eigenvalues: NDArray[Any]
    eigenvectors: NDArray[Any]
    """The principal components of the training set's colours, on the 0..255 scale. The i-th is `[:, i]`."""
    labels_to_balance: NDArray[np.int32] | None = None

    def batch_plans(self, first_step: int = 0) -> Iterator[BatchPlan]:
        """Yields the plan of every step from `first_step` on, without end. An epoch's last batch may be short."""
        steps = ceil_div(self.images, self.batch_size)
        for epoch in count(first_step // steps):
            order = self._order(epoch)
            for start in range(0, steps, STEPS_DRAWN_AT_ONCE):
                if (first := epoch * steps + start) + STEPS_DRAWN_AT_ONCE <= first_step:
                    continue
                rows = order[start * self.batch_size :][: STEPS_DRAWN_AT_ONCE * self.batch_size]
                later, places = np.divmod(np.arange(len(rows)), self.batch_size)
                drawn = BatchPlan(rows, self._views(first + later, places))
                for place in range(max(first_step - first, 0) * self.batch_size, len(rows), self.batch_size):
                    yield drawn.share(range(place, place + self.batch_size))

    def showings(self, row: int, epochs: int) -> Iterator[tuple[int, Augmentations]]:
        """Yields the epoch, counted from 1, and the augmentation for each time that training uses the image `row`."""
        for epoch in range(epochs):
            for position in np.flatnonzero(self._order(epoch) == row):
                later, place = np.divmod([position], self.batch_size)
                yield epoch + 1, self._views(epoch * ceil_div(self.images, self.batch_size) + later, place)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        order = self._shuffled(epoch, 0)
        if (labels := self.labels_to_balance) is None:
            return order
        # Class-balanced sampling: the classes take turns, and each cycles through its images. The epoch's length stays.
        by_class, counts = order[np.argsort(labels[order], kind="stable")], np.unique_counts(labels).counts
        rounds, places = np.divmod(np.arange(self.images), len(counts))
        classes = (places + epoch * self.images) % len(counts)
        in_turn = by_class.take((np.cumsum(counts) - counts)[classes] + rounds % counts[classes])
        return np.asarray(in_turn[self._shuffled(epoch, 1)])

    def _shuffled(self, epoch: int, use: int) -> NDArray[np.int64]:
        """Shuffles by sorting random keys. Unlike NumPy's generators, this gives the same order in every release."""
        words = philox((self.seed, Purpose.ORDER), np.arange(self.images), epoch, use, 0).astype(np.uint64)
        return np.argsort(words[:, 0] << np.uint64(32) | words[:, 1], kind="stable")

    def _views(self, steps: NDArray[Any], places: NDArray[Any]) -> Augmentations:
        size, crop = self.model.input.size, self.model.input.crop
        lighting = self._lighting(steps, places)
        if not self.model.training.crops:
            return replace(Augmentations.central(len(places), size, crop), lighting=lighting)
        words = philox((self.seed, Purpose.CROP), places, steps, 0, 0)
        top, left = (words[:, :2] % (size - crop + 1)).astype(np.int32).T
        return Augmentations(top, left, (words[:, 2] % 2 == 1) & self.model.training.mirrors, lighting)

    def _lighting(self, steps: NDArray[Any], places: NDArray[Any]) -> NDArray[np.float32]:
        """Returns the paper's PCA colour shift, [p1 p2 p3] [a1 l1, a2 l2, a3 l3]^T, with each a from N(0, 0.1)."""
        recipe = self.model.training
        magnitudes = {
            "sqrt-eigenvalues": np.sqrt(self.eigenvalues),  # the authors' code
            "eigenvalues": self.eigenvalues / 255,  # as printed, for pixels in 0..1, brought back to 0..255
            "none": np.zeros(3),
        }[recipe.lighting]
        amounts = recipe.lighting_std * normal(philox((self.seed, Purpose.LIGHTING), places, steps, 0, 0))[:, :3]
        return np.asarray(np.einsum("ck,nk->nc", self.eigenvectors, amounts * magnitudes), np.float32)


def validation_plans(model: ModelSpec, images: NDArray[np.int64], batch_size: int) -> list[BatchPlan]:
    """Returns plans that show the centre crop of each of these rows exactly once."""
    batches = np.split(images, range(batch_size, len(images), batch_size))
    return [BatchPlan(rows, Augmentations.central(len(rows), model.input.size, model.input.crop)) for rows in batches]
