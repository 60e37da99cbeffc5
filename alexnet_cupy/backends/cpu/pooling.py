"""Pooling (section 3.4). Windows may overlap, so the backward passes add into a pixel once for each."""

from collections.abc import Iterator
from functools import reduce
from itertools import product

import numpy as np

from alexnet_cupy.backends.cpu.windows import pad, unpad
from alexnet_cupy.backends.interface import Array
from alexnet_cupy.models.geometry import Window


def max_pool(window: Window, a: Array) -> tuple[Array, Array]:
    candidates = [np.ascontiguousarray(tap) for tap in _taps(pad(a, window, -np.inf), window)]
    best = reduce(np.maximum, candidates)
    # The winner's place is the number of candidates that fall short before the first that does not.
    winner, searching = np.zeros(best.shape, np.uint8), np.ones(best.shape, np.bool_)
    for candidate in candidates[:-1]:
        searching &= candidate < best
        winner += searching.view(np.uint8)
    return best, winner


def max_pool_backward(window: Window, a: Array, winners: Array, dy: Array) -> Array:
    padded = pad(np.zeros_like(a), window)
    for place, tap in enumerate(_taps(padded, window)):
        tap += dy * (winners == place)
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
    """For each place in the window, in row order, a view of that pixel of every window."""
    for y, x in product(range(window.size), repeat=2):
        yield padded[:, y :: window.stride, x :: window.stride][:, : window.out_height, : window.out_width]
