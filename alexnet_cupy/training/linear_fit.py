"""Fits a last layer to fixed features (a linear probe), by ridge regression with leave-one-out cross-validation.

For targets Y and centred features X = U S V^T, the weights that minimise |X W - Y|^2 + penalty |W|^2 are
V S / (S^2 + penalty) U^T Y. So one decomposition serves every penalty. It also tells exactly what a fit without
image i would predict for it: its residual grows by 1 / (1 - h_i), h being the diagonal of U S^2 / (S^2 + penalty) U^T.
For a group of images that are left out together, that factor becomes the inverse of their block of I - H.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize
from scipy.special import log_softmax

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.metrics import Labels
from alexnet_cupy.models.geometry import Shape

Matrix = NDArray[np.float64]

PENALTIES = np.logspace(-5, 0, 11)
"""These are fractions of the features' total variance, so that their scale does not matter."""
DEFAULT_PENALTY, DEFAULT_SHARPNESS = 1e-2, 5.0
"""These apply if cross-validation is impossible, as with one photo of each class."""
ROWS_AT_ONCE = 512
NOTICEABLE_SHARE = 1 / 40
"""A class hardly misses a smaller group than this."""


class LinearFit(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    penalty: float
    left_out: Matrix
    """Each image's logits from the fit without its group. They are NaN if that group is its whole class."""
    loss: float
    """Their class-balanced loss, or infinity."""


class _Calibration(NamedTuple):
    """Temperature scaling with a bias for each class: logits = sharpness * scores + offsets."""

    loss: float
    sharpness: float
    offsets: Matrix


class _Change(NamedTuple):
    """Scores the `tested` images by a fit that multiplies the weights of `rows` by `factors`. Each line is one fit."""

    tested: NDArray[np.int64]
    rows: NDArray[np.int64]
    factors: Matrix


def bytes_to_fit(images: int, units: int, classes: int) -> int:
    """Estimates the peak memory: five copies of the features, the decomposition's matrices, and the scores."""
    rank = min(images, units)
    return 24 * images * units + 8 * (2 * images * rank + 4 * units * rank + (10 * images + 2 * units) * classes)


def blurred(rows: NDArray[Any], maps: Shape) -> Matrix:
    """Blurs features that are feature maps, so that a small shift of the object changes them little.

    The blur is its own transpose, so weights fitted to blurred features, and then blurred, suit the sharp ones.
    """
    as_maps = rows.astype(np.float64).reshape(len(rows), maps.channels, maps.height, maps.width)
    return np.reshape(gaussian_filter(as_maps, 1, mode="reflect", axes=(2, 3)), rows.shape)


def fit_last_layer(
    features: NDArray[Any], tested: NDArray[Any], labels: Labels, groups: NDArray[np.int64], classes: int
) -> LinearFit:
    """Fits the layer so that every class has the same weight, however few images it has.

    `features` is (images, units). `tested` is the same for the images as they will be shown at test time.
    """
    counts = np.bincount(labels, minlength=classes)
    shares = 1 / (counts[labels] * np.count_nonzero(counts))
    roots, targets = np.sqrt(shares)[:, None], np.eye(classes)[labels]
    mean, mean_target = shares @ features, shares @ targets
    x = features - mean
    x *= roots
    if (deviation := np.linalg.norm(x)) <= 1e-6 * max(features.max(), -features.min()):
        raise AlexNetError("The net gives every photo the same features. Check the photos, or choose other --weights.")
    x /= deviation
    u, variances = _decompose(x)
    centred_targets = roots * (targets - mean_target)
    projected, axes, along_axes = u.T @ centred_targets, x.T @ u / deviation, np.empty_like(u)  # the axes are V S
    for start in range(0, len(x), ROWS_AT_ONCE):
        along_axes[start : start + ROWS_AT_ONCE] = (tested[start : start + ROWS_AT_ONCE] - mean) @ axes

    is_validated = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0], minlength=classes) > 1
    blocks = _by_size(groups, np.isin(groups, groups[is_validated[labels]]))
    removals = [_Change(rows, rows, np.zeros(rows.shape)) for rows in blocks]

    def left_out_scores(penalty: float, changes: Iterable[_Change]) -> Matrix:
        shrunk = 1 / (variances + penalty)
        scores = mean_target + along_axes @ (shrunk[:, None] * projected)
        residuals = centred_targets - u @ ((variances * shrunk)[:, None] * projected)
        for tested_rows, rows, factors in changes:
            own_u, own_roots, growth = u[rows].swapaxes(1, 2), roots[rows].swapaxes(1, 2), factors[..., None] - 1
            hat = (u[rows] * (variances * shrunk)) @ own_u + roots[rows] * own_roots
            pull = np.linalg.solve(np.eye(rows.shape[1]) + growth * hat, growth * residuals[rows])
            scores[tested_rows] += ((along_axes[tested_rows] * shrunk) @ own_u + own_roots) @ pull
        return np.where(is_validated[labels, None], scores, np.nan)

    penalty, loss, sharpness, offsets = DEFAULT_PENALTY, np.inf, DEFAULT_SHARPNESS, np.zeros(classes)
    if is_validated.sum() > 1:
        validated = np.ix_(is_validated[labels], is_validated)
        validated_labels = np.unique_inverse(labels[is_validated[labels]]).inverse_indices
        trials = {p: _calibrate(left_out_scores(p, removals)[validated], validated_labels) for p in PENALTIES}
        penalty, (loss, sharpness, offsets[is_validated]) = min(trials.items(), key=lambda trial: trial[1].loss)
        offsets[(counts > 0) & ~is_validated] = offsets.max()

    weight = sharpness * (axes @ (projected / (variances + penalty)[:, None])).T
    bias = sharpness * mean_target + offsets - weight @ mean
    left_out = sharpness * left_out_scores(penalty, _rebalanced(removals, labels)) + offsets
    return LinearFit(weight.astype(np.float32), bias.astype(np.float32), float(penalty), left_out, loss)


def is_clearly_better(fit: LinearFit, other: LinearFit, labels: Labels, groups: NDArray[np.int64]) -> bool:
    """Returns whether the class-balanced cross-validation loss is lower by more than two standard errors."""
    rows = np.flatnonzero(~np.isnan(fit.left_out[:, 0]))
    ours, theirs = (log_softmax(f.left_out[rows], axis=1)[np.arange(len(rows)), labels[rows]] for f in (fit, other))
    shares = 1 / np.bincount(labels)[labels[rows]]
    gains = np.bincount(np.unique_inverse(groups[rows]).inverse_indices, shares * (ours - theirs))
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)))


def _rebalanced(removals: list[_Change], labels: Labels) -> Iterator[_Change]:
    """Gives a group's weight to the rest of its class. Or the fit would lean away from it, and the error be high."""
    counts = np.bincount(labels)
    for removal in removals:
        is_missed = removal.rows.shape[1] >= NOTICEABLE_SHARE * counts[labels[removal.rows]].min(axis=1)
        yield _Change(*(table[~is_missed] for table in removal))
        for group in removal.rows[is_missed]:
            rows = np.flatnonzero(np.isin(labels, labels[group]))
            rows = rows if len(rows) <= ROWS_AT_ONCE else group  # more would take too long
            left = counts - np.bincount(labels[group], minlength=len(counts))
            factors = np.where(np.isin(rows, group), 0, (counts / np.maximum(left, 1))[labels[rows]])
            yield _Change(group[None], rows[None], factors[None])


def _by_size(groups: NDArray[np.int64], is_wanted: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
    """Returns the wanted images' rows in small (groups, members) tables, each with groups of one size."""
    rows = np.flatnonzero(is_wanted)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    sizes = np.bincount(groups)[groups[rows]]
    tables = (rows[sizes == size].reshape(-1, size) for size in np.unique(sizes))
    return [part for table in tables for part in np.array_split(table, table.size // ROWS_AT_ONCE + 1)]


def _decompose(x: Matrix) -> tuple[Matrix, Matrix]:
    """Returns U and S^2 from the smaller of X X^T and X^T X, which is several times quicker than an SVD."""
    is_wide = len(x) <= x.shape[1]
    variances, vectors = eigh(x @ x.T if is_wide else x.T @ x, overwrite_a=True, driver="evd")
    first = np.searchsorted(variances, 1e-12)
    variances, vectors = variances[first:], vectors[:, first:]
    return vectors if is_wide else x @ (vectors / np.sqrt(variances)), variances


def _calibrate(scores: Matrix, labels: NDArray[Any]) -> _Calibration:
    """Finds the calibration that turns cross-validation scores into probabilities.

    Ridge regression shrinks a rare class's scores the most. The offsets make up for that.
    """
    classes, spread = scores.shape[1], scores.std() or 1
    shares = 1 / (np.bincount(labels)[labels, None] * classes)
    # Label smoothing, worth one image of unknown class, keeps the sharpness finite if no prediction is wrong.
    smoothing = 1 / (len(labels) + 1)
    targets = (1 - smoothing) * np.eye(classes)[labels] + smoothing / classes

    def loss_and_gradient(parameters: Matrix) -> tuple[float, Matrix]:
        sharpness, offsets = parameters[0], parameters[1:]
        log_probabilities = log_softmax(sharpness / spread * scores + offsets, axis=1)
        errors = shares * (np.exp(log_probabilities) - targets)
        gradient = np.r_[np.vdot(errors, scores) / spread, errors.sum(axis=0)]
        return -float(np.vdot(shares * targets, log_probabilities)), gradient

    start, bounds = np.r_[1, np.zeros(classes)], [(0.01, None), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 100})
    return _Calibration(found.fun, found.x[0] / spread, found.x[1:])
