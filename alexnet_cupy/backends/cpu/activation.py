"""The fused activation: the bias, the ReLU (section 3.1), local response normalisation (3.3) and pooling (3.4)."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.cpu.matmul import col2im, im2col, pad, unpad, without_groups
from alexnet_cupy.backends.interface import ActivationRule, Array, Patches
from alexnet_cupy.models.geometry import Window
from alexnet_cupy.models.schema import LrnSpec

# Each activation function's derivative, computed from its output because that is fastest.
_DERIVATIVES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda a: a > 0,
    "tanh": lambda a: 1 - a * a,
    "sigmoid": lambda a: a * (1 - a),
}


def fused_activation(
    rule: ActivationRule, x: Array, bias: Array | None, y: Array, argmax: Array | None, patches: Patches | None
) -> None:
    def activate_images(piece: slice) -> None:
        a = _activate(rule, x[piece], bias)
        if rule.lrn:
            a = lrn(rule.lrn, rule.columns, a)
        if argmax is not None:
            y[piece], argmax[piece] = max_pool(rule.window, a)
        elif rule.pool:
            y[piece] = average_pool(rule.window, a)
        else:
            y[piece] = a

    in_cached_pieces(activate_images, len(x), x[0].size)
    if patches:
        im2col(patches.layout, y, patches.values)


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
    images, height, width, channels = x.shape
    ungrouped = without_groups(dx, width)
    bias_gradients = np.empty((images, channels), x.dtype)

    def backward_from(piece: slice) -> None:
        a, gradient = _activate(rule, x[piece], bias), dy[piece]
        if argmax is not None:
            gradient = max_pool_backward(rule.window, a, argmax[piece], gradient)
        elif rule.pool:
            gradient = average_pool_backward(rule.window, a, gradient)
        if rule.lrn:
            gradient = lrn_backward(rule.lrn, rule.columns, a, gradient)
        if rule.activation != "none":
            gradient = gradient * _DERIVATIVES[rule.activation](a)
        ungrouped[piece] = gradient.reshape(ungrouped[piece].shape)
        bias_gradients[piece] = np.ones(height * width, x.dtype) @ gradient.reshape(len(a), -1, channels)

    in_cached_pieces(backward_from, images, x[0].size)
    if bias_parts is not None:
        bias_parts[0], bias_parts[1:] = bias_gradients.sum(axis=0), 0


def _activate(rule: ActivationRule, x: Array, bias: Array | None) -> Array:
    z = x.copy() if bias is None else x + bias
    if rule.activation == "relu":
        return np.maximum(z, 0, out=z)
    if rule.activation == "sigmoid":
        return 1 / (1 + np.exp(-z))
    return np.tanh(z, out=z) if rule.activation == "tanh" else z


def lrn(spec: LrnSpec, columns: int, a: Array) -> Array:
    """b = a d^-beta."""
    return a * _power(_denominator(spec, columns, a), -spec.beta)


def lrn_backward(spec: LrnSpec, columns: int, a: Array, db: Array) -> Array:
    """da = db d^-beta - 2 alpha beta a * (sum over the neighbours of db b / d)."""
    denominator = _denominator(spec, columns, a)
    direct = _power(denominator, -spec.beta)
    direct *= db
    shares = direct * a
    shares /= denominator
    through_neighbours = _neighbour_sums(spec, columns, shares)
    through_neighbours *= a
    through_neighbours *= 2 * spec.alpha * spec.beta
    direct -= through_neighbours
    return direct


def _denominator(spec: LrnSpec, columns: int, a: Array) -> Array:
    """d = k + alpha * (sum of a^2 over the neighbouring channels)."""
    total = _neighbour_sums(spec, columns, a * a)
    total *= spec.alpha
    total += spec.k
    return total


def _power(base: Array, exponent: float) -> Array:
    """Uses exp and log, which NumPy vectorises on more processors than it does `power`."""
    result = np.log(base)
    result *= exponent
    return np.exp(result, out=result)


def _neighbour_sums(spec: LrnSpec, columns: int, values: Array) -> Array:
    """Returns each channel's sum over the n channels around it, stopping at the ends of its column."""
    radius, channels = spec.n // 2, values.shape[-1] // columns
    rows = values.reshape(-1, channels)
    # With zeros between the rows, one long shifted addition handles all the rows at once.
    spaced = np.zeros((len(rows) + 1 + radius // channels, channels + radius), values.dtype)
    spaced[: len(rows), radius:] = rows
    line, length = spaced.ravel(), len(rows) * (channels + radius)
    total = line[:length] + line[1 : length + 1]
    for shift in range(2, spec.n):
        total += line[shift : length + shift]
    return np.ascontiguousarray(total.reshape(len(rows), -1)[:, :channels]).reshape(values.shape)


def max_pool(window: Window, a: Array) -> tuple[Array, Array]:
    candidates = [np.ascontiguousarray(tap) for tap in _taps(pad(a, window, -np.inf), window)]
    best = reduce(np.maximum, candidates)
    # The argmax is the number of candidates before the first one that equals the maximum.
    argmax, searching = np.zeros(best.shape, np.uint8), np.ones(best.shape, np.bool_)
    for candidate in candidates[:-1]:
        searching &= candidate < best
        argmax += searching.view(np.uint8)
    return best, argmax


def max_pool_backward(window: Window, a: Array, argmax: Array, dy: Array) -> Array:
    padded = pad(np.zeros_like(a), window)
    for place, tap in enumerate(_taps(padded, window)):
        tap += dy * (argmax == place)
    return unpad(padded, window, *a.shape[1:3])


def average_pool(window: Window, a: Array) -> Array:
    return _window_sums(window, a) / _window_sizes(window, a)


def average_pool_backward(window: Window, a: Array, dy: Array) -> Array:
    padded, share = pad(np.zeros_like(a), window), dy / _window_sizes(window, a)
    for tap in _taps(padded, window):
        tap += share
    return unpad(padded, window, *a.shape[1:3])


def _window_sums(window: Window, a: Array) -> Array:
    return reduce(np.add, _taps(pad(a, window), window))


def _window_sizes(window: Window, a: Array) -> Array:
    """Padding does not count towards an average."""
    return _window_sums(window, np.ones_like(a[:1, :, :, :1]))


def _taps(padded: Array, window: Window) -> Iterator[Array]:
    """Yields, for each place in the window in row order, a view of that pixel in every window."""
    for y, x in product(range(window.size), repeat=2):
        yield padded[:, y :: window.stride, x :: window.stride][:, : window.out_height, : window.out_width]
