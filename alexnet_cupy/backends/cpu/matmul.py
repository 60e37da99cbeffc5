"""Convolutions and dense layers as matrix products: im2col, col2im and the product itself, which BLAS computes."""

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import VALUES_WORTH_A_THREAD, in_parallel, in_pieces
from alexnet_cupy.backends.interface import Array
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.limits import CORES
from alexnet_cupy.models.geometry import Window, ceil_div

MULTIPLY_ADDS_PER_VALUE = 16
"""BLAS does about this many in the time that a loop takes over one value."""


def im2col(layout: PatchLayout, maps: Array, patches: Array) -> None:
    in_pieces(lambda piece: im2col_images(layout, maps, patches, piece), len(maps), patches[:, 0].size)


def im2col_images(layout: PatchLayout, maps: Array, patches: Array, piece: slice, adjoint: bool = False) -> None:
    sizes = layout.run_strips, layout.strip, layout.group_channels
    for group, values in enumerate(patches):
        _im2col(layout.window, sizes, group, maps[piece], values[piece], adjoint)


def col2im(layout: PatchLayout, patches: Array, maps: Array) -> None:
    def sum_images(piece: slice) -> None:
        maps[piece] = 0
        im2col_images(layout, maps, patches, piece, adjoint=True)

    in_pieces(sum_images, len(maps), patches[:, 0].size)


@compiled
def _im2col(
    window: Window, sizes: tuple[int, int, int], group: int, maps: Array, patches: Array, adjoint: bool
) -> None:
    """Copies each pixel into its patches, whose padding stays zero. The adjoint adds the copies to the pixel."""
    (images, height, width, _), (run_strips, strip, channels) = maps.shape, sizes
    for image in range(images):
        for i in range(window.out_height):
            top = i * window.stride - window.top
            for run in range(patches.shape[2]):
                left = run * window.stride - window.left
                for y in range(max(top, 0), min(top + window.size, height)):
                    for x in range(max(left, 0), min(left + run_strips, width)):
                        start = (x - left) * strip + (y - top) * channels
                        for c in range(channels):
                            pixel = image, y, x, unsigned(group * channels + c)
                            copy = image, i, run, unsigned(start + c)
                            if adjoint:
                                maps[pixel] += patches[copy]
                            else:
                                patches[copy] = maps[pixel]


def flip(weights: Array, flipped: Array) -> None:
    flipped[...] = weights[:, ::-1].transpose(0, 2, 1, 3)


def matmul(left: Array, right: Array, product: Array) -> None:
    def multiply_matrices(piece: slice) -> None:
        np.matmul(left[piece], right[piece] if right.ndim > 2 else right, out=product[piece])

    def multiply_bands(piece: slice) -> None:
        np.matmul(left, right[:, piece], out=product[:, piece])

    work = ceil_div(product.size * left.shape[-1], MULTIPLY_ADDS_PER_VALUE)
    if product.ndim > 2:
        in_pieces(multiply_matrices, len(product), ceil_div(work, len(product)))
        return
    # BLAS repacks the shared operand for each piece, so a single matrix is cut into as few pieces as possible.
    count = max(product.shape)
    length = ceil_div(count, min(CORES, ceil_div(work, VALUES_WORTH_A_THREAD)))
    pieces = [slice(start, start + length) for start in range(0, count, length)]
    in_parallel(multiply_matrices if count == len(product) else multiply_bands, pieces)
