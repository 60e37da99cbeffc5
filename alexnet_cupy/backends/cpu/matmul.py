"""Convolutions and dense layers as matrix products: padding, im2col, col2im and the product itself."""

import numpy as np

from alexnet_cupy.backends.cpu.cores import CORES, in_cached_pieces, in_pieces
from alexnet_cupy.backends.interface import Array
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.models.geometry import Window, ceil_div

MULTIPLY_ADDS_WORTH_A_THREAD = 4_000_000


def pad(maps: Array, window: Window, fill: float = 0) -> Array:
    """Returns the maps with enough padding for every window. Does not copy if no padding is needed."""
    images, height, width, channels = maps.shape
    padded_height = max(window.span(window.out_height), window.top + height)
    padded_width = max(window.span(window.out_width), window.left + width)
    if (padded_height, padded_width) == (height, width):
        return maps
    padded = np.full((images, padded_height, padded_width, channels), fill, maps.dtype)
    unpad(padded, window, height, width)[...] = maps
    return padded


def unpad(padded: Array, window: Window, height: int, width: int) -> Array:
    return padded[:, window.top : window.top + height, window.left : window.left + width]


def without_groups(dx: Array, width: int) -> Array:
    """Returns a view of a convolution's grouped gradient as (images, height, width, group, channel), minus margins."""
    margin = (dx.shape[3] - width) // 2
    return dx[:, :, :, margin : margin + width].transpose(1, 2, 3, 0, 4)


def im2col(layout: PatchLayout, maps: Array, patches: Array) -> None:
    def copy_images(piece: slice) -> None:
        padded = np.ascontiguousarray(pad(maps[piece], layout.window))
        _as_pixels(_strips(layout, patches[:, piece]))[...] = _as_pixels(_originals(layout, padded))

    in_cached_pieces(copy_images, len(maps), maps[0].size)


def col2im(layout: PatchLayout, patches: Array, maps: Array) -> None:
    _, height, width, _ = maps.shape
    window = layout.window
    # A row-wise run's padding strips are never written; a plain run's strips overlap the next run's.
    strips = [slice(window.left, window.left + width)] if layout.row_wise else range(window.size)

    def sum_images(piece: slice) -> None:
        padded = pad(np.zeros_like(maps[piece]), window)
        sums, copies = _originals(layout, padded), _strips(layout, patches[:, piece])
        for strip in strips:
            for y in range(window.size):
                sums[..., strip, y, :] += copies[..., strip, y, :]
        maps[piece] = unpad(padded, window, height, width)

    in_cached_pieces(sum_images, len(maps), maps[0].size)


def _strips(layout: PatchLayout, patches: Array) -> Array:
    """Returns the buffer without its padding, as (group, image, output row, run, strip, y, channel)."""
    strips = patches[..., : layout.run_strips * layout.strip].reshape(*patches.shape[:4], -1, layout.strip)
    return strips[..., : layout.strip_values].reshape(*strips.shape[:5], layout.window.size, -1)


def _originals(layout: PatchLayout, padded: Array) -> Array:
    """Returns a view of the input pixels with the same axes as `_strips`."""
    window, channels = layout.window, layout.group_channels
    image, y, x, value = padded.strides
    return np.lib.stride_tricks.as_strided(
        padded,
        (layout.groups, len(padded), window.out_height, layout.runs, layout.run_strips, window.size, channels),
        (channels * value, image, window.stride * y, window.stride * x, x, y, value),
    )


def _as_pixels(values: Array) -> Array:
    """NumPy copies one opaque 12-byte item several times faster than a row of three floats."""
    return values.view(f"V{values.shape[-1] * values.itemsize}")


def flip(weights: Array, flipped: Array) -> None:
    flipped[...] = weights[:, ::-1].transpose(0, 2, 1, 3)


def matmul(left: Array, right: Array, product: Array) -> None:
    def multiply_matrices(piece: slice) -> None:
        np.matmul(left[piece], right[piece] if right.ndim == 3 else right, out=product[piece])

    def multiply_bands(piece: slice) -> None:
        np.matmul(left, right[:, piece], out=product[:, piece])

    is_wide = product.ndim == 2 and product.shape[1] > len(product)
    count = product.shape[1] if is_wide else len(product)
    worthwhile = ceil_div(MULTIPLY_ADDS_WORTH_A_THREAD * count, product.size * left.shape[-1])
    # BLAS repacks the shared operand for each piece, so a single matrix is cut into as few pieces as possible.
    piece = worthwhile if product.ndim == 3 else max(worthwhile, ceil_div(count, CORES))
    in_pieces(multiply_bands if is_wide else multiply_matrices, count, piece)


def sum_parts(parts: Array, total: Array) -> None:
    def sum_values(piece: slice) -> None:
        np.sum(parts[..., piece], axis=1, out=total[:, 0, piece])

    in_cached_pieces(sum_values, parts.shape[2], len(parts))
