"""Data augmentation (section 4.1): crops, mirrors and colour-shifts a batch to make the network's input."""

from collections.abc import Sequence

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.cpu.matmul import im2col_images
from alexnet_cupy.backends.interface import Array, Patches


def augment(
    pixels: Array,
    views: Array,
    lighting: Array,
    mean: Array,
    scales: Sequence[float],
    count: int,
    images: Array,
    patches: Patches | None = None,
) -> None:
    is_cropped, gains = pixels.dtype != np.uint8, np.array(scales, images.dtype)
    images[count:] = 0

    def augment_images(piece: slice) -> None:
        _augment(pixels, is_cropped, views[piece], lighting[piece], mean, gains, images[:count][piece])
        if patches:
            im2col_images(patches.layout, images, patches.values, piece)

    in_pieces(augment_images, len(images), 4 * images[0].size)


@compiled
def _augment(
    pixels: Array, is_cropped: bool, views: Array, lighting: Array, mean: Array, scales: Array, images: Array
) -> None:
    real, crop = images.dtype.type, images.shape[1]
    for image in range(len(images)):
        row, top, left, mirror = views[image]
        for y in range(crop):
            for x in range(crop):
                from_y, from_x = top + y, unsigned(left + (crop - 1 - x if mirror else x))
                for c in range(3):
                    if is_cropped:
                        value = real(pixels[row, y, x, c]) - mean[from_y, from_x, c]
                    else:
                        value = real(pixels[row, from_y, from_x, c]) - mean[from_y, from_x, c] + lighting[image, c]
                    images[image, y, x, c] = value * scales[c]
