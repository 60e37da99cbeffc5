"""Data augmentation (section 4.1): crops, mirrors and colour-shifts a batch to make the network's input."""

from collections.abc import Sequence

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.cpu.matmul import im2col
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
    crop = images.shape[1]
    row_scales = np.tile(np.array(scales, images.dtype), (crop, 1))

    def augment_images(piece: slice) -> None:
        for image, (row, top, left, mirror), shift in zip(images[piece], views[piece], lighting[piece], strict=True):
            region, order = np.s_[top : top + crop, left : left + crop], np.s_[:, :: -1 if mirror else 1]
            if pixels.dtype == np.uint8:
                centred = np.subtract(pixels[row][region], mean[region], dtype=images.dtype)
                centred = np.add(centred, np.tile(shift, (crop, 1)), out=centred)[order]
            else:
                centred = np.subtract(pixels[row], mean[region][order], dtype=images.dtype)
            np.multiply(centred, row_scales, out=image)

    in_cached_pieces(augment_images, count, images[0].size)
    images[count:] = 0
    if patches:
        im2col(patches.layout, images, patches.values)
