"""Padding maps so that every window lies inside."""

import numpy as np

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.models.geometry import Window


def pad(maps: Array, window: Window, fill: float = 0) -> Array:
    """`maps` itself, if no window overhangs."""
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
    """A convolution's grouped gradient as a view of (images, height, width, group, channel), without its margins."""
    margin = (dx.shape[3] - width) // 2
    return dx[:, :, :, margin : margin + width].transpose(1, 2, 3, 0, 4)
