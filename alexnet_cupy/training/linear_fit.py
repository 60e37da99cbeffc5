"""A last layer for fixed features, with nothing to tune: ridge regression, judged on each image left out in turn.

For targets Y and centred features X = U S V^T, the weights that minimise |X W - Y|^2 + penalty |W|^2 are
V S / (S^2 + penalty) U^T Y. So one decomposition serves every penalty. It also tells exactly what a fit without
image i would have said of it: its residual grows by 1 / (1 - h_i), h being the diagonal of U S^2 / (S^2 + penalty) U^T.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize
from scipy.special import log_softmax

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.class_balance import Labels
from alexnet_cupy.models.geometry import Shape

Matrix = NDArray[np.float64]

PENALTIES = np.logspace(-5, 0, 11)
"""As shares of the features' whole variance, so that their scale does not matter."""
UNJUDGED_PENALTY, UNJUDGED_SHARPNESS = 1e-2, 5.0
"""For one photo of each class, where none can be left out."""


class LinearFit(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    penalty: float


class _Calibration(NamedTuple):
    """logits = sharpness * scores + offsets."""

    loss: float
    sharpness: float
    offsets: Matrix


def bytes_to_fit(images: int, units: int, classes: int) -> int:
    """The features, U, the decomposition's matrices, and the scores with their temporaries."""
    rank = min(images, units)
    return 8 * (images * units + images * rank + 4 * rank**2 + 8 * images * classes + 2 * units * classes)


def blurred(rows: NDArray[Any], maps: Shape) -> Matrix:
    """For features that are still maps: a thing one place to the side is the same thing.

    The blur is its own transpose, so weights fitted to blurred features, and then blurred, suit the sharp ones.
    """
    by_place = rows.astype(np.float64).reshape(len(rows), maps.channels, maps.height, maps.width)
    return np.reshape(gaussian_filter(by_place, 1, mode="reflect", axes=(2, 3)), rows.shape)


def fit_last_layer(features: Matrix, labels: Labels, classes: int) -> LinearFit:
    """Every class counts the same, however few its images. `features` is (images, units), and is overwritten."""
    counts = np.bincount(labels, minlength=classes)
    shares = 1 / (counts[labels] * np.count_nonzero(counts))
    roots, targets = np.sqrt(shares)[:, None], np.eye(classes)[labels]
    mean, mean_target, largest = shares @ features, shares @ targets, max(features.max(), -features.min())
    features -= mean
    features *= roots
    if (deviation := np.linalg.norm(features)) <= 1e-6 * largest:
        raise AlexNetError("The net gives every photo the same features. Check the photos, or choose other --weights.")
    features /= deviation
    u, variances = _decompose(features)
    projected = u.T @ (roots * (targets - mean_target))

    def left_out_scores(penalty: float) -> Matrix:
        kept = variances / (variances + penalty)
        residuals = targets - mean_target - u @ (kept[:, None] * projected) / roots
        leverages = shares + np.einsum("ik,ik,k->i", u, u, kept)
        return np.asarray(targets - residuals / (1 - leverages)[:, None])

    penalty, sharpness, offsets = UNJUDGED_PENALTY, UNJUDGED_SHARPNESS, np.zeros(classes)
    if (judged := counts > 1).sum() > 1:  # a class's only image cannot be left out
        own, own_labels = np.ix_(judged[labels], judged), np.unique_inverse(labels[judged[labels]]).inverse_indices
        trials = {penalty: _calibrate(left_out_scores(penalty)[own], own_labels) for penalty in PENALTIES}
        penalty, (_, sharpness, offsets[judged]) = min(trials.items(), key=lambda trial: trial[1].loss)
        offsets[counts == 1] = offsets.max()

    weight = (u @ (projected / (variances + penalty)[:, None])).T @ features * (sharpness / deviation)
    bias = sharpness * mean_target + offsets - weight @ mean
    return LinearFit(weight.astype(np.float32), bias.astype(np.float32), float(penalty))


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
