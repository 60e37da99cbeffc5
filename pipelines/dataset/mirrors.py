"""Tests whether mirror images (section 4.1) would confuse the classes, as they do b and d, or left and right."""

import logging

import numpy as np

from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.duplicates import Looks, group_related
from alexnet_cupy.pipelines.dataset.images import Images

log = logging.getLogger(__name__)

MAX_IMAGES = 2000
MAX_Z_SCORE = 3.5
"""Samples of CIFAR-10 and Imagenette score up to about 2, and 120 letters b, d, p and q about 8."""


def mirrors_harm(images: Images) -> bool:
    """Classifies thumbnails by their nearest unrelated neighbour, as they are and mirrored. This is McNemar's test."""
    signatures = images.sign(range(0, len(images), ceil_div(len(images), MAX_IMAGES)))
    labels, subjects = images.labels[signatures["row"]], images.subjects[signatures["row"]]
    groups = group_related(Looks.of(signatures, labels), subjects)
    # Only the shapes count, whatever their colours and contrast.
    thumbnails = signatures["thumbnail"].astype(np.float64)
    shapes = np.linalg.norm(thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True), axis=3)
    shapes -= shapes.mean(axis=(1, 2), keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=(1, 2), keepdims=True) + 1e-6

    correlations = (np.tensordot(views, shapes, ((1, 2), (1, 2))) for views in (shapes, shapes[:, :, ::-1]))
    nearest = (np.where(groups[:, None] == groups, -np.inf, each).argmax(axis=1) for each in correlations)
    is_right, is_right_mirrored = (labels[rows] == labels for rows in nearest)
    lost, gained = np.sum(is_right & ~is_right_mirrored), np.sum(~is_right & is_right_mirrored)
    if harm := bool(lost - gained > MAX_Z_SCORE * np.sqrt(lost + gained)):
        log.info("Mirror images would confuse these classes, so the net is shown none. --mirrors would keep them.")
    else:
        log.info("Mirror images seem to do these classes no harm, so training uses them.")
    return harm
