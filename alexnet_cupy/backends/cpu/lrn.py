"""Local response normalisation (section 3.3), mostly in place. `reference.py` derives the gradient."""

import numpy as np

from alexnet_cupy.backends.interface import Array
from alexnet_cupy.models.schema import LrnSpec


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
    """Through a logarithm, which NumPy vectorises on more processors than it does `power`."""
    result = np.log(base)
    result *= exponent
    return np.exp(result, out=result)


def _neighbour_sums(spec: LrnSpec, columns: int, values: Array) -> Array:
    """Each channel's sum over the n channels around it, clipped at its column's ends."""
    radius, channels = spec.n // 2, values.shape[-1] // columns
    rows = values.reshape(-1, channels)
    # With zeros between the rows, one long shifted addition serves them all.
    spaced = np.zeros((len(rows) + 1 + radius // channels, channels + radius), values.dtype)
    spaced[: len(rows), radius:] = rows
    line, length = spaced.ravel(), len(rows) * (channels + radius)
    total = line[:length] + line[1 : length + 1]
    for shift in range(2, spec.n):
        total += line[shift : length + shift]
    return np.ascontiguousarray(total.reshape(len(rows), -1)[:, :channels]).reshape(values.shape)
