"""Bias, nonlinearity (section 3.1), local response normalisation (3.3) and pooling (3.4)."""

from functools import reduce

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.cpu.products import fold, lower
from alexnet_cupy.backends.cpu.windows import pad, taps, unpad
from alexnet_cupy.backends.interface import Array, Lowered, ResponseRule
from alexnet_cupy.models.geometry import Window
from alexnet_cupy.models.schema import LrnSpec


def respond(
    rule: ResponseRule, x: Array, bias: Array | None, y: Array, winners: Array | None, lowered: Lowered | None
) -> None:
    def respond_to(piece: slice) -> None:
        a = _activate(rule, x[piece], bias)
        if rule.lrn:
            a = a * _power(_denominator(rule.lrn, rule.columns, a), -rule.lrn.beta)
        if winners is not None:
            y[piece], winners[piece] = _max_pool(rule.window, a)
        elif rule.pool:
            y[piece] = _window_sums(rule.window, a) / _window_sizes(rule.window, a)
        else:
            y[piece] = a

    in_cached_pieces(respond_to, len(x), x[0].size)
    if lowered:
        lower(lowered.layout, y, lowered.values)


def respond_backward(
    rule: ResponseRule,
    x: Array,
    bias: Array | None,
    winners: Array | None,
    dy: Array | Lowered,
    dx: Array,
    bias_parts: Array | None,
) -> None:
    if isinstance(dy, Lowered):
        lowered, dy = dy, np.empty_like(x)
        fold(lowered.layout, lowered.values, dy)
    images, height, width, channels = x.shape
    margin = (dx.shape[3] - width) // 2
    ungrouped = dx[:, :, :, margin : margin + width].transpose(1, 2, 3, 0, 4)
    bias_gradients = np.empty((images, channels), x.dtype)

    def backward_from(piece: slice) -> None:
        a, gradient = _activate(rule, x[piece], bias), dy[piece]
        if winners is not None:
            gradient = _max_pool_backward(rule.window, a, winners[piece], gradient)
        elif rule.pool:
            gradient = _average_pool_backward(rule.window, a, gradient)
        if rule.lrn:
            gradient = _lrn_backward(rule.lrn, rule.columns, a, gradient)
        if rule.activation != "none":
            gradient = gradient * (a > 0 if rule.activation == "relu" else 1 - a * a)
        ungrouped[piece] = gradient.reshape(ungrouped[piece].shape)
        bias_gradients[piece] = np.ones(height * width, x.dtype) @ gradient.reshape(len(a), -1, channels)

    in_cached_pieces(backward_from, images, x[0].size)
    if bias_parts is not None:
        bias_parts[0], bias_parts[1:] = bias_gradients.sum(axis=0), 0


def _activate(rule: ResponseRule, x: Array, bias: Array | None) -> Array:
    if bias is None:
        return x
    a = x + bias
    if rule.activation == "relu":
        return np.maximum(a, 0, out=a)
    return np.tanh(a, out=a) if rule.activation == "tanh" else a


def _denominator(lrn: LrnSpec, columns: int, a: Array) -> Array:
    """k + alpha * (sum of a^2 over the neighbouring channels), before it is raised to beta."""
    total = _neighbour_sums(lrn, columns, a * a)
    total *= lrn.alpha
    total += lrn.k
    return total


def _lrn_backward(lrn: LrnSpec, columns: int, a: Array, db: Array) -> Array:
    """With b = a d^-beta: da = db d^-beta - 2 alpha beta a * (sum over the neighbours of db b / d)."""
    denominator = _denominator(lrn, columns, a)
    direct = _power(denominator, -lrn.beta)
    direct *= db
    shares = direct * a
    shares /= denominator
    through_neighbours = _neighbour_sums(lrn, columns, shares)
    through_neighbours *= a
    through_neighbours *= 2 * lrn.alpha * lrn.beta
    direct -= through_neighbours
    return direct


def _power(base: Array, exponent: float) -> Array:
    """Through a logarithm, which NumPy vectorises on more processors than it does `power`."""
    result = np.log(base)
    result *= exponent
    return np.exp(result, out=result)


def _neighbour_sums(lrn: LrnSpec, columns: int, values: Array) -> Array:
    """Each channel's sum over the n channels around it, clipped at its column's ends."""
    radius, channels = lrn.n // 2, values.shape[-1] // columns
    rows = values.reshape(-1, channels)
    # With zeros between the rows, one long shifted addition serves them all.
    spaced = np.zeros((len(rows) + 1 + radius // channels, channels + radius), values.dtype)
    spaced[: len(rows), radius:] = rows
    line, length = spaced.ravel(), len(rows) * (channels + radius)
    total = line[:length] + line[1 : length + 1]
    for shift in range(2, lrn.n):
        total += line[shift : length + shift]
    return np.ascontiguousarray(total.reshape(len(rows), -1)[:, :channels]).reshape(values.shape)


def _max_pool(window: Window, a: Array) -> tuple[Array, Array]:
    candidates = [np.ascontiguousarray(tap) for tap in taps(pad(a, window, -np.inf), window)]
    best = reduce(np.maximum, candidates)
    # The winner's place is the number of candidates that fall short before the first that does not.
    winner, searching = np.zeros(best.shape, np.uint8), np.ones(best.shape, np.bool_)
    for candidate in candidates[:-1]:
        searching &= candidate < best
        winner += searching.view(np.uint8)
    return best, winner


def _max_pool_backward(window: Window, a: Array, winners: Array, dy: Array) -> Array:
    padded = pad(np.zeros_like(a), window)
    for place, tap in enumerate(taps(padded, window)):
        tap += dy * (winners == place)
    return unpad(padded, window, *a.shape[1:3])


def _average_pool_backward(window: Window, a: Array, dy: Array) -> Array:
    padded, share = pad(np.zeros_like(a), window), dy / _window_sizes(window, a)
    for tap in taps(padded, window):
        tap += share
    return unpad(padded, window, *a.shape[1:3])


def _window_sums(window: Window, a: Array) -> Array:
    return reduce(np.add, taps(pad(a, window), window))


def _window_sizes(window: Window, a: Array) -> Array:
    """Padding does not count towards an average."""
    return _window_sums(window, np.ones_like(a[:1, :, :, :1]))
