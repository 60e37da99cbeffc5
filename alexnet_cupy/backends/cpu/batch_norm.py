"""Batch normalisation: z = gain u, where u = (x - mean) / sqrt(variance + epsilon).

The mean and the variance depend on every x of the group, so the gradient loses its part along 1 and its part along u:

    dx = gain (dz - mean of dz - u * mean of dz u) / sqrt(variance + epsilon)

A loop gets whole arrays, and works on the images from `first` to `last`.
"""

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.interface import Array, BatchNormRule


def image_moments(x: Array, moments: Array) -> None:
    in_pieces(lambda piece: _moments(piece.start, piece.stop, x, moments[0], moments[1]), len(x), x[0].size)


@compiled
def _moments(first: int, last: int, x: Array, mean: Array, variance: Array) -> None:
    _, height, width, channels = x.shape
    pixels = x.dtype.type(height * width)
    for image in range(first, last):
        for c in range(channels):
            mean[image, c] = variance[image, c] = 0
        for i in range(height):
            for j in range(width):
                for c in range(channels):
                    mean[image, c] += x[image, i, j, c]
        for c in range(channels):
            mean[image, c] /= pixels
        for i in range(height):
            for j in range(width):
                for c in range(channels):
                    variance[image, c] += (x[image, i, j, c] - mean[image, c]) ** 2
        for c in range(channels):
            variance[image, c] /= pixels


@compiled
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
    mean[:] = variance[:] = mean_delta[:] = variance_delta[:] = 0
    for first in range(0, count[0], rule.group):
        group, images = first // rule.group, min(rule.group, count[0] - first)
        share, values = rule.averaging_rate * images / count[1], images * rule.pixels
        for c in range(mean.shape[1]):
            total = spread = 0.0
            for image in range(first, first + images):
                total += moments[0, image, c]
            for image in range(first, first + images):
                spread += moments[1, image, c] + (moments[0, image, c] - total / images) ** 2
            mean[group, c], variance[group, c] = total / images, spread / images
            mean_delta[group, c] = share * (mean[group, c] - running_mean[0, c])
            if values > 1:  # Bessel's correction: the running variance is unbiased
                variance_delta[group, c] = share * (variance[group, c] * values / (values - 1) - running_variance[0, c])


def update_running_average(overflow: Array, delta: Array, average: Array) -> None:
    if not any(overflow.tolist()):
        average += delta.sum(axis=0)


def batch_norm_forward(
    rule: BatchNormRule, count: Array, x: Array, mean: Array, variance: Array, gain: Array, z: Array
) -> None:
    factor = gain / np.sqrt(variance + rule.epsilon)
    in_pieces(lambda piece: _forward(piece.start, piece.stop, rule.group, x, mean, factor, z), count[0], x[0].size)
    z[count[0] :] = 0


@compiled
def _forward(first: int, last: int, group_size: int, x: Array, mean: Array, factor: Array, z: Array) -> None:
    _, height, width, channels = x.shape
    for image in range(first, last):
        group = image // group_size
        for i in range(height):
            for j in range(width):
                for c in range(channels):
                    z[image, i, j, c] = (x[image, i, j, c] - mean[group, c]) * factor[group, c]


def batch_norm_backward_sums(
    rule: BatchNormRule, x: Array, mean: Array, variance: Array, dz: Array, sums: Array, products: Array
) -> None:
    deviation, by_image = (
        np.sqrt(variance + rule.epsilon),
        [array.reshape(-1, x.shape[3]) for array in (sums, products)],
    )

    def sum_images(piece: slice) -> None:
        _backward_sums(piece.start, piece.stop, rule.group, x, mean, deviation, dz, *by_image)

    in_pieces(sum_images, len(x), x[0].size)


@compiled
def _backward_sums(
    first: int,
    last: int,
    group_size: int,
    x: Array,
    mean: Array,
    deviation: Array,
    dz: Array,
    sums: Array,
    products: Array,
) -> None:
    _, height, width, channels = x.shape
    for image in range(first, last):
        group = image // group_size
        for c in range(channels):
            sums[image, c] = products[image, c] = 0
        for i in range(height):
            for j in range(width):
                for c in range(channels):
                    gradient = dz[image, i, j, c]
                    sums[image, c] += gradient
                    products[image, c] += gradient * (x[image, i, j, c] - mean[group, c])
        for c in range(channels):
            products[image, c] /= deviation[group, c]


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
    deviation = np.sqrt(variance + rule.epsilon)
    factor, (mean_dz, slope) = gain / deviation, np.zeros((2, *mean.shape), mean.dtype)
    if sums is not None and products is not None:
        real_images = [min(max(int(count[0]) - group * rule.group, 1), rule.group) for group in range(len(mean))]
        values = np.array(real_images, x.dtype)[:, None] * rule.pixels
        mean_dz, slope = sums[:, 0] / values, products[:, 0] / values / deviation

    def backward(piece: slice) -> None:
        _backward(piece.start, piece.stop, rule.group, x, mean, factor, mean_dz, slope, dz, dx)

    in_pieces(backward, count[0], x[0].size)
    dx[:, count[0] :] = 0


@compiled
def _backward(
    first: int,
    last: int,
    group_size: int,
    x: Array,
    mean: Array,
    factor: Array,
    mean_dz: Array,
    slope: Array,
    dz: Array,
    dx: Array,
) -> None:
    (_, height, width, _), (filter_groups, _, _, padded_width, channels) = x.shape, dx.shape
    margin = (padded_width - width) // 2
    for image in range(first, last):
        group = image // group_size
        for i in range(height):
            for j in range(width):
                for filter_group in range(filter_groups):
                    for own in range(channels):
                        c = unsigned(filter_group * channels + own)
                        explained = mean_dz[group, c] + slope[group, c] * (x[image, i, j, c] - mean[group, c])
                        dx[filter_group, image, i, margin + j, own] = factor[group, c] * (
                            dz[image, i, j, c] - explained
                        )
