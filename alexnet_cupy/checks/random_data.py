"""Made-up inputs, for `check`, `bench` and the tests."""

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.batch import PixelBatch, Views
from alexnet_cupy.models.schema import ModelSpec


def random_batch(model: ModelSpec, classes: int, images: int, seed: int = 0) -> PixelBatch:
    random, size = np.random.default_rng(seed), model.input.size
    top, left = random.integers(0, size - model.input.crop + 1, (2, images), np.int32)
    views = Views(top, left, random.random(images) < 0.5, 10 * random.standard_normal((images, 3), np.float32))
    pixels = random.integers(0, 256, (images, size, size, 3), np.uint8)
    return PixelBatch(random.integers(0, classes, images, np.int32), views, pixels)


def random_mean(model: ModelSpec) -> NDArray[np.float32]:
    size = model.input.size
    return np.random.default_rng(0).uniform(100, 150, (size, size, 3)).astype(np.float32)
