"""Data augmentation (section 4.1): crops, mirrors and colour-shifts a batch to make the network's input."""

from collections.abc import Sequence

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.cpu.matmul import im2col_images
from alexnet_cupy.backends.interface import Array, Patches


def crop(photos: Array, windows: Array, crops: Array) -> None:
    side = crops.shape[1]
    for (row, top, left), target in zip(windows, crops, strict=True):
        target[...] = photos[row, top : top + side, left : left + side]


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
    is_cropped, gains = pixels.shape[1] == images.shape[1], np.array(scales, images.dtype)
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
        pixel_top, pixel_left = (0, 0) if is_cropped else (top, left)
        for y in range(crop):
            for x in range(crop):
                from_x = crop - 1 - x if mirror else x
                pixel_x, mean_x = unsigned(pixel_left + from_x), unsigned(left + from_x)
                for c in range(3):
                    value = real(pixels[row, pixel_top + y, pixel_x, c]) - mean[top + y, mean_x, c] + lighting[image, c]
                    images[image, y, x, c] = value * scales[c]
