"""The fused activation: the bias, the ReLU (section 3.1), local response normalisation (3.3) and pooling (3.4).

Each image goes through all of them while it is in the core's cache. Its maps are (height, width, channels).
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.cpu.matmul import col2im, im2col_images
from alexnet_cupy.backends.interface import ActivationRule, Array, Patches
from alexnet_cupy.models.geometry import Window


class _Steps(NamedTuple):
    """An `ActivationRule` in the plain numbers that compiled code takes."""

    relu: bool
    tanh: bool
    sigmoid: bool
    max_pool: bool
    average_pool: bool
    window: Window
    n: int
    """0 if there is no LRN."""
    column_channels: int
    k: Any
    alpha: Any
    beta: Any

    @staticmethod
    @cache
    def of(rule: ActivationRule, channels: int, real: type) -> "_Steps":
        kinds = [rule.activation == kind for kind in ("relu", "tanh", "sigmoid")]
        kinds += [rule.pool == kind for kind in ("max_pool", "average_pool")]
        n, *constants = (rule.lrn.n, rule.lrn.k, rule.lrn.alpha, rule.lrn.beta) if rule.lrn else (0, 0, 0, 0)
        return _Steps._make([*kinds, rule.window, n, channels // rule.columns, *map(real, constants)])


def fused_activation(
    rule: ActivationRule, x: Array, bias: Array | None, y: Array, argmax: Array | None, patches: Patches | None
) -> None:
    steps, winners = _Steps.of(rule, x.shape[3], x.dtype.type), _or_nothing(argmax)

    def forward(piece: slice) -> None:
        _forward(steps, *_saturate(steps, x[piece], bias), y[piece], winners[piece])
        if patches:
            im2col_images(patches.layout, y, patches.values, piece)

    in_pieces(forward, len(x), x[0].size)


def fused_activation_backward(
    rule: ActivationRule,
    x: Array,
    bias: Array | None,
    argmax: Array | None,
    dy: Array | Patches,
    dx: Array,
    bias_parts: Array | None,
) -> None:
    if isinstance(dy, Patches):
        patches, dy = dy, np.empty_like(x)
        col2im(patches.layout, patches.values, dy)
    steps, winners = _Steps.of(rule, x.shape[3], x.dtype.type), _or_nothing(argmax)
    bias_gradients = np.zeros((len(x), x.shape[3]), x.dtype)

    def backward(piece: slice) -> None:
        inputs = _saturate(steps, x[piece], bias)
        _backward(steps, *inputs, winners[piece], dy[piece], dx, piece.start, bias_gradients[piece])

    in_pieces(backward, len(x), x[0].size)
    if bias_parts is not None:
        bias_parts[0], bias_parts[1:] = bias_gradients.sum(axis=0), 0


def _or_nothing(argmax: Array | None) -> Array:
    """Numba would compile the loops a second time for None."""
    return np.empty((0, 0, 0, 0), np.uint8) if argmax is None else argmax


def _saturate(steps: _Steps, x: Array, bias: Array | None) -> tuple[Array, Array]:
    """Applies any tanh or sigmoid, which NumPy vectorises and Numba does not. Returns x and the bias still to add."""
    if steps.tanh or steps.sigmoid:
        z = x if bias is None else x + bias
        x, bias = np.tanh(z) if steps.tanh else 1 / (1 + np.exp(-z)), None
    return x, np.zeros(x.shape[3], x.dtype) if bias is None else bias


@compiled
def _forward(steps: _Steps, x: Array, bias: Array, y: Array, argmax: Array) -> None:
    unpooled = np.empty(x.shape[1:], x.dtype)
    for image in range(len(x)):
        a = unpooled if steps.max_pool or steps.average_pool else y[image]
        _bias_relu(x[image], bias, steps.relu, a)
        if steps.n:
            _lrn(steps, a)
        if steps.max_pool:
            _max_pool(steps.window, a, y[image], argmax[image])
        elif steps.average_pool:
            _average_pool(steps.window, a, y[image], backward=False)


@compiled
def _backward(
    steps: _Steps, x: Array, bias: Array, argmax: Array, dy: Array, dx: Array, first: int, bias_gradients: Array
) -> None:
    """The activations are computed again, which is quicker than storing them."""
    work = np.empty((3, *x.shape[1:]), x.dtype)
    a, unpooled, unnormalised = work[0], work[1], work[2]
    for image in range(len(x)):
        _bias_relu(x[image], bias, steps.relu, a)
        da = unpooled if steps.max_pool or steps.average_pool else dy[image]
        if steps.max_pool:
            _max_pool_backward(steps.window, argmax[image], dy[image], da)
        elif steps.average_pool:
            _average_pool(steps.window, da, dy[image], backward=True)
        if steps.n:
            _lrn_backward(steps, a, da, unnormalised)
            da = unnormalised
        _activation_backward(steps, a, da, dx, first + image, bias_gradients[image])


@compiled
def _bias_relu(x: Array, bias: Array, relu: bool, a: Array) -> None:
    floor = x.dtype.type(0 if relu else -np.inf)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            for c in range(x.shape[2]):
                z = x[i, j, c] + bias[c]
                a[i, j, c] = floor if z < floor else z  # in this order, a NaN stays a NaN


@compiled
def _activation_backward(steps: _Steps, a: Array, da: Array, dx: Array, image: int, bias_gradient: Array) -> None:
    """Each derivative is computed from the function's output, a."""
    real, (groups, _, height, width, channels) = a.dtype.type, dx.shape
    margin, one = (width - a.shape[1]) // 2, real(1)
    for i in range(height):
        for j in range(a.shape[1]):
            for group in range(groups):
                for own in range(channels):
                    c = unsigned(group * channels + own)
                    out = a[i, j, c]
                    slope = one - out * out if steps.tanh else out * (one - out) if steps.sigmoid else one
                    dz = da[i, j, c] * (real(out > 0) if steps.relu else slope)
                    dx[group, image, i, margin + j, own] = dz
                    bias_gradient[c] += dz


@compiled
def _lrn(steps: _Steps, maps: Array) -> None:
    """Replaces a with b = a d^-beta, where d = k + alpha * (sum of a^2 over the neighbouring channels)."""
    gapped, work = _lrn_buffers(steps, maps)
    d, scale = work[0], work[1]
    for row in range(len(maps)):
        a = maps[row].ravel()
        _lrn_scales(steps, a, gapped, d, scale)
        for i in range(len(a)):
            a[i] *= scale[i]


@compiled
def _lrn_backward(steps: _Steps, maps: Array, gradient: Array, result: Array) -> None:
    """da = db d^-beta - 2 alpha beta a * (sum over the neighbours of a db d^-beta / d)."""
    (gapped, work), factor = _lrn_buffers(steps, maps), maps.dtype.type(2 * steps.alpha * steps.beta)
    d, scale, terms, sums = work[0], work[1], work[2], work[3]
    for row in range(len(maps)):
        a, db, da = maps[row].ravel(), gradient[row].ravel(), result[row].ravel()
        _lrn_scales(steps, a, gapped, d, scale)
        for i in range(len(a)):
            terms[i] = db[i] * scale[i] / d[i]
        _neighbour_sums(steps, a, terms, gapped, sums)
        for i in range(len(a)):
            da[i] = db[i] * scale[i] - factor * a[i] * sums[i]


@compiled
def _lrn_buffers(steps: _Steps, maps: Array) -> tuple[Array, Array]:
    """LRN takes a row of pixels at a time. In the first buffer, zeros keep the columns' channels apart."""
    values, channels = maps[0].size, steps.column_channels
    return np.zeros((values // channels, channels + steps.n - 1), maps.dtype), np.empty((4, values), maps.dtype)


@compiled
def _lrn_scales(steps: _Steps, a: Array, gapped: Array, d: Array, scale: Array) -> None:
    """Writes d and d^-beta. The paper's beta takes two square roots, which are far quicker than a general power."""
    _neighbour_sums(steps, a, a, gapped, d)
    for i in range(len(a)):
        d[i] = steps.k + steps.alpha * d[i]
        scale[i] = np.sqrt(np.sqrt(d[i])) / d[i]
    if steps.beta != 0.75:
        for i in range(len(a)):
            scale[i] = d[i] ** -steps.beta


@compiled
def _neighbour_sums(steps: _Steps, left: Array, right: Array, gapped: Array, sums: Array) -> None:
    """Sums left * right over the n channels around each one: the first three, and then two at a time."""
    channels = steps.column_channels
    for column in range(len(gapped)):
        for c in range(channels):
            i = unsigned(column * channels + c)
            gapped[column, unsigned(steps.n // 2 + c)] = left[i] * right[i]
    for column in range(len(gapped)):
        for c in range(channels):
            sums[unsigned(column * channels + c)] = gapped[column, c] + gapped[column, c + 1] + gapped[column, c + 2]
    for k in range(3, steps.n, 2):
        for column in range(len(gapped)):
            for c in range(channels):
                pair = gapped[column, unsigned(c + k)] + gapped[column, unsigned(c + k + 1)]
                sums[unsigned(column * channels + c)] += pair


@compiled
def _covered(window: Window, place: int, padding: int, length: int) -> tuple[int, int]:
    """Returns the first pixel under the window at this place, and the one after the last, leaving out padding."""
    start = place * window.stride - padding
    return max(start, 0), min(start + window.size, length)


@compiled
def _max_pool(window: Window, a: Array, y: Array, argmax: Array) -> None:
    """`argmax` counts the window's pixels row by row. The first of equal values wins, but a NaN always does."""
    (height, width, channels), zero = a.shape, a.dtype.type(0)
    for i in range(y.shape[0]):
        top, bottom = _covered(window, i, window.top, height)
        for j in range(y.shape[1]):
            left, right = _covered(window, j, window.left, width)
            for c in range(channels):
                y[i, j, c], argmax[i, j, c] = -np.inf, 0
            for row in range(top, bottom):
                for x in range(left, right):
                    place = _place(window, i, j, row, x)
                    for c in range(channels):
                        value, best = a[row, x, c], y[i, j, c]
                        wins = (value > best) | (value != value)
                        # Both are always stored, because some processors are very slow at a conditional store.
                        y[i, j, c] = (value if wins else best) + zero
                        argmax[i, j, c] = max(argmax[i, j, c], place if wins else np.uint8(0))


@compiled
def _max_pool_backward(window: Window, argmax: Array, dy: Array, da: Array) -> None:
    (height, width, channels), zero = da.shape, da.dtype.type(0)
    da.ravel()[:] = 0
    for i in range(dy.shape[0]):
        top, bottom = _covered(window, i, window.top, height)
        for j in range(dy.shape[1]):
            left, right = _covered(window, j, window.left, width)
            for row in range(top, bottom):
                for x in range(left, right):
                    place = _place(window, i, j, row, x)
                    for c in range(channels):
                        gradient = dy[i, j, c]
                        da[row, x, c] += gradient if argmax[i, j, c] == place else zero


@compiled
def _place(window: Window, i: int, j: int, row: int, x: int) -> np.uint8:
    """Returns the number of the pixel (row, x) in the window (i, j)."""
    return np.uint8((row + window.top - i * window.stride) * window.size + x + window.left - j * window.stride)


@compiled
def _average_pool(window: Window, maps: Array, pooled: Array, backward: bool) -> None:
    """Padding does not count towards an average. Backward, the arrays are gradients, and `maps` is the result."""
    height, width, channels = maps.shape
    (maps if backward else pooled).ravel()[:] = 0
    for i in range(pooled.shape[0]):
        top, bottom = _covered(window, i, window.top, height)
        for j in range(pooled.shape[1]):
            left, right = _covered(window, j, window.left, width)
            share = maps.dtype.type(1 / ((bottom - top) * (right - left)))
            for row in range(top, bottom):
                for x in range(left, right):
                    for c in range(channels):
                        if backward:
                            maps[row, x, c] += share * pooled[i, j, c]
                        else:
                            pooled[i, j, c] += share * maps[row, x, c]
