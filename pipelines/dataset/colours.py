"""The training set's mean image (section 2) and the PCA of its colours (section 4.1)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass
class ColourSums:
    """Exact sums over images, from which the mean image and the PCA of the colours follow."""

    count: int
    pixels: NDArray[Any]
    """(size, size, 3): the sum of the images."""
    products: NDArray[np.int64]
    """(3, 3): the sum over all pixels of each channel times each channel."""

    @classmethod
    def zero(cls, size: int, at_most: int = 2**55) -> Self:
        """For `at_most` a few images the sums have 16 bits, which are faster to add to and to send."""
        dtype = np.uint16 if 255 * at_most < 2**16 else np.int64
        return cls(0, np.zeros((size, size, 3), dtype), np.zeros((3, 3), np.int64))

    def add_image(self, image: NDArray[np.uint8]) -> None:
        self.count += 1
        self.pixels += image
        # A row's sum is exact in float32 up to 2**24. BLAS's matmul is slower here.
        planes = image.transpose(2, 0, 1).astype(np.float32 if len(image) * 255**2 < 2**24 else np.float64, order="C")
        self.products += np.vecdot(planes[:, None], planes).astype(np.int64).sum(axis=-1)

    def add(self, other: "ColourSums") -> None:
        self.count += other.count
        self.pixels += other.pixels
        self.products += other.products

    def subtract(self, other: "ColourSums") -> None:
        self.add(ColourSums(-other.count, -other.pixels.astype(np.int64), -other.products))

    def mean_image(self) -> NDArray[np.float32]:
        return np.asarray(self.pixels / self.count, np.float32)

    def principal_components(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns the eigenvalues, largest first, and the eigenvectors as columns with a positive largest entry."""
        pixel_count = self.count * len(self.pixels) ** 2
        mean = self.pixels.sum(axis=(0, 1)) / pixel_count
        values, vectors = np.linalg.eigh(self.products / pixel_count - np.outer(mean, mean))
        values, vectors = values[::-1].clip(min=0), vectors[:, ::-1].astype(np.float32)
        vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), range(3)])
        return values.astype(np.float32), vectors
