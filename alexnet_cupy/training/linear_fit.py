"""A last layer for fixed features, with nothing to tune: ridge regression, judged on each image left out in turn.

For targets Y and centred features X = U S V^T, the weights that minimise |X W - Y|^2 + penalty |W|^2 are
V S / (S^2 + penalty) U^T Y. So one decomposition serves every penalty. It also tells exactly what a fit without
image i would have said of it: its residual grows by 1 / (1 - h_i), h being the diagonal of U S^2 / (S^2 + penalty) U^T.
For a group of images that are left out together, that factor becomes the inverse of their block of I - H.
"""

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
"""As shares of the features' whole variance, so that their scale does not matter."""
UNJUDGED_PENALTY, UNJUDGED_SHARPNESS = 1e-2, 5.0
"""For one photo of each class, where none can be left out."""
ROWS_AT_ONCE = 512


class LinearFit(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    penalty: float
    left_out: Matrix
    """Each image's logits, by the fit that lacks its group. NaN if that group is all of its class."""


class _Calibration(NamedTuple):
    """logits = sharpness * scores + offsets."""

    loss: float
    sharpness: float
    offsets: Matrix


def bytes_to_fit(images: int, units: int, classes: int) -> int:
    """Three sets of features and a working copy, U and its like, the decomposition's matrices,
    and the scores with their temporaries."""
    rank = min(images, units)
    return 20 * images * units + 8 * (2 * images * rank + 4 * units * rank + (10 * images + 2 * units) * classes)


def blurred(rows: NDArray[Any], maps: Shape) -> Matrix:
    """For features that are still maps: a thing one place to the side is the same thing.

    The blur is its own transpose, so weights fitted to blurred features, and then blurred, suit the sharp ones.
    """
    by_place = rows.astype(np.float64).reshape(len(rows), maps.channels, maps.height, maps.width)
    return np.reshape(gaussian_filter(by_place, 1, mode="reflect", axes=(2, 3)), rows.shape)


def fit_last_layer(
    features: NDArray[Any], tested: NDArray[Any], labels: Labels, groups: NDArray[np.int64], classes: int
) -> LinearFit:
    """Every class counts the same, however few its images.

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

    is_judged = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0], minlength=classes) > 1
    blocks = _by_size(groups, np.isin(groups, groups[is_judged[labels]]))

    def left_out_scores(penalty: float) -> Matrix:
        shrunk = 1 / (variances + penalty)
        scores = mean_target + along_axes @ (shrunk[:, None] * projected)
        residuals = centred_targets - u @ ((variances * shrunk)[:, None] * projected)
        for rows in blocks:
            own_u, own_roots = u[rows].swapaxes(1, 2), roots[rows].swapaxes(1, 2)
            hat = (u[rows] * (variances * shrunk)) @ own_u + roots[rows] * own_roots
            grown = np.linalg.solve(np.eye(rows.shape[1]) - hat, residuals[rows])
            scores[rows] -= ((along_axes[rows] * shrunk) @ own_u + own_roots) @ grown
        return np.where(is_judged[labels, None], scores, np.nan)

    penalty, sharpness, offsets = UNJUDGED_PENALTY, UNJUDGED_SHARPNESS, np.zeros(classes)
    if is_judged.sum() > 1:
        own = np.ix_(is_judged[labels], is_judged)
        own_labels = np.unique_inverse(labels[is_judged[labels]]).inverse_indices
        trials = {penalty: _calibrate(left_out_scores(penalty)[own], own_labels) for penalty in PENALTIES}
        penalty, (_, sharpness, offsets[is_judged]) = min(trials.items(), key=lambda trial: trial[1].loss)
        offsets[(counts > 0) & ~is_judged] = offsets.max()

    weight = sharpness * (axes @ (projected / (variances + penalty)[:, None])).T
    bias = sharpness * mean_target + offsets - weight @ mean
    left_out = sharpness * left_out_scores(penalty) + offsets
    return LinearFit(weight.astype(np.float32), bias.astype(np.float32), float(penalty), left_out)


def is_clearly_better(fit: LinearFit, other: LinearFit, labels: Labels, groups: NDArray[np.int64]) -> bool:
    """Whether the groups' losses, when left out, are lower by more than two standard errors. Classes count alike."""
    rows = np.flatnonzero(~np.isnan(fit.left_out[:, 0]))
    ours, theirs = (log_softmax(own.left_out[rows], axis=1)[np.arange(len(rows)), labels[rows]] for own in (fit, other))
    shares = 1 / np.bincount(labels)[labels[rows]]
    gains = np.bincount(np.unique_inverse(groups[rows]).inverse_indices, shares * (ours - theirs))
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)))


def _by_size(groups: NDArray[np.int64], is_wanted: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
    """The wanted images' rows, in small tables of (groups, members)."""
    rows = np.flatnonzero(is_wanted)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    sizes = np.bincount(groups)[groups[rows]]
    tables = (rows[sizes == size].reshape(-1, size) for size in np.unique(sizes))
    return [part for table in tables for part in np.array_split(table, table.size // ROWS_AT_ONCE + 1)]


def _decompose(x: Matrix) -> tuple[Matrix, Matrix]:
    """U and S^2, by way of the smaller of X X^T and X^T X, which is several times quicker than an SVD."""
    is_wide = len(x) <= x.shape[1]
    variances, vectors = eigh(x @ x.T if is_wide else x.T @ x, overwrite_a=True, driver="evd")
    first = np.searchsorted(variances, 1e-12)
    variances, vectors = variances[first:], vectors[:, first:]
    return vectors if is_wide else x @ (vectors / np.sqrt(variances)), variances


def _calibrate(scores: Matrix, labels: NDArray[Any]) -> _Calibration:
    """Makes probabilities of the scores of images that the fit has not seen.

    Ridge regression shrinks a rare class's scores the most. The offsets make up for that.
    """
    classes, spread = scores.shape[1], scores.std() or 1
    shares = 1 / (np.bincount(labels)[labels, None] * classes)
    # A little doubt, as after one more image of unknown class, keeps the sharpness finite where no score is wrong.
    doubt = 1 / (len(labels) + 1)
    targets = (1 - doubt) * np.eye(classes)[labels] + doubt / classes

    def loss_and_gradient(parameters: Matrix) -> tuple[float, Matrix]:
        sharpness, offsets = parameters[0], parameters[1:]
        log_probabilities = log_softmax(sharpness / spread * scores + offsets, axis=1)
        errors = shares * (np.exp(log_probabilities) - targets)
        gradient = np.r_[np.vdot(errors, scores) / spread, errors.sum(axis=0)]
        return -float(np.vdot(shares * targets, log_probabilities)), gradient

    start, bounds = np.r_[1, np.zeros(classes)], [(0.01, None), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 100})
    return _Calibration(found.fun, found.x[0] / spread, found.x[1:])
