"""Batch normalisation: z = gain u, where u = (x - mean) / sqrt(variance + epsilon).

The mean and the variance depend on every x of the group, so the gradient loses its part along 1 and its part along u:

    dx = gain (dz - mean of dz - u * mean of dz u) / sqrt(variance + epsilon)
"""

from collections.abc import Callable

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.cpu.matmul import without_groups
from alexnet_cupy.backends.interface import Array, BatchNormRule


def image_moments(x: Array, moments: Array) -> None:
    pixels = x.shape[1] * x.shape[2]

    def measure(piece: slice) -> None:
        moments[0, piece] = _map_sums(x[piece]) / pixels
        centred = _rows(x[piece]) - _along_rows(moments[0, piece], x)
        centred *= centred
        moments[1, piece] = _map_sums(centred.reshape(x[piece].shape)) / pixels

    in_cached_pieces(measure, len(x), x[0].size)


def group_moments(
    rule: BatchNormRule,
    count: Array,
    moments: Array,
    running_mean: Array,
    running_variance: Array,
    mean: Array,
    variance: Array,
    mean_delta: Array,
    variance_delta: Array,
) -> None:
    mean[...] = variance[...] = mean_delta[...] = variance_delta[...] = 0
    for group, first in enumerate(range(0, count[0], rule.group)):
        means, variances = moments[:, first : min(first + rule.group, count[0])]
        mean[group], variance[group] = means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)
        share, values = rule.averaging_rate * len(means) / int(count[1]), len(means) * rule.pixels
        mean_delta[group] = share * (mean[group] - running_mean[0])
        if values > 1:  # Bessel's correction: the running variance is unbiased
            variance_delta[group] = share * (variance[group] * values / (values - 1) - running_variance[0])


def update_running_average(overflow: Array, delta: Array, average: Array) -> None:
    if not overflow.any():
        average += delta.sum(axis=0)


def batch_norm_forward(
    rule: BatchNormRule, count: Array, x: Array, mean: Array, variance: Array, gain: Array, z: Array
) -> None:
    factor = gain / np.sqrt(variance + rule.epsilon)

    def normalise_images(piece: slice, of_group: Callable[[Array], Array]) -> None:
        centred = np.subtract(_rows(x[piece]), of_group(mean), out=_rows(z[piece]))
        centred *= of_group(factor)

    _by_images(normalise_images, rule, x, count[0])
    z[count[0] :] = 0


def batch_norm_backward_sums(
    rule: BatchNormRule, x: Array, mean: Array, variance: Array, dz: Array, sums: Array, products: Array
) -> None:
    sums, products = (array.reshape(-1, x.shape[3])[: len(x)] for array in (sums, products))

    def sum_images(piece: slice, of_group: Callable[[Array], Array]) -> None:
        centred = _rows(x[piece]) - of_group(mean)
        centred *= _rows(dz[piece])
        sums[piece], products[piece] = _map_sums(dz[piece]), _map_sums(centred.reshape(dz[piece].shape))

    _by_images(sum_images, rule, x, len(x))
    products /= np.sqrt(variance + rule.epsilon)[np.arange(len(x)) // rule.group]


def batch_norm_backward(
    rule: BatchNormRule,
    count: Array,
    x: Array,
    mean: Array,
    variance: Array,
    gain: Array,
    dz: Array,
    sums: Array | None,
    products: Array | None,
    dx: Array,
) -> None:
    deviation, ungrouped = np.sqrt(variance + rule.epsilon), without_groups(dx, x.shape[2])
    factor = gain / deviation
    if sums is not None and products is not None:
        real_images = np.clip(count[0] - rule.group * np.arange(len(mean)), 1, rule.group)
        values = (real_images[:, None] * rule.pixels).astype(x.dtype)
        mean_dz, slope = sums[:, 0] / values, products[:, 0] / values / deviation

    def backward_from(piece: slice, of_group: Callable[[Array], Array]) -> None:
        gradient = _rows(dz[piece])
        if sums is not None:
            explained = _rows(x[piece]) - of_group(mean)
            explained *= of_group(slope)
            explained += of_group(mean_dz)
            gradient = np.subtract(gradient, explained, out=explained)
        ungrouped[piece] = (gradient * of_group(factor)).reshape(ungrouped[piece].shape)

    _by_images(backward_from, rule, x, count[0])
    ungrouped[count[0] :] = 0


def _by_images(
    work: Callable[[slice, Callable[[Array], Array]], None], rule: BatchNormRule, x: Array, images: int
) -> None:
    """Calls `work` with a slice of images, and a function that broadcasts a (groups, channels) array to their rows."""

    def visit(piece: slice) -> None:
        groups = np.arange(piece.start, piece.stop) // rule.group
        work(piece, lambda values: _along_rows(values[groups], x))

    in_cached_pieces(visit, int(images), x[0].size)


def _rows(maps: Array) -> Array:
    """Returns (images, height, width x channels). NumPy is slow if its inner loop covers only one pixel's channels."""
    return maps.reshape(*maps.shape[:2], -1)


def _along_rows(values: Array, maps: Array) -> Array:
    return np.tile(values, maps.shape[2])[:, None]


def _map_sums(maps: Array) -> Array:
    images, height, width, channels = maps.shape
    return np.ones(height * width, maps.dtype) @ maps.reshape(images, -1, channels)
