"""Tests whether mirror images (section 4.1) would confuse the classes, as they do b and d, or left and right."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.console import log
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.images import Images
from alexnet_cupy.pipelines.dataset.related import Looks, find_related, with_subjects
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, signature

MAX_IMAGES = 2000
MAX_Z_SCORE = 3.5
"""Samples of CIFAR-10 and Imagenette score up to about 2, and 120 letters b, d, p and q about 8."""
MIN_SLANT_SHARE = 0.2  # by chance, small samples of photos lose up to 14% in that test


def mirrors_harm(images: Images) -> bool:
    """Classifies images by their nearest unrelated neighbour, as they are and mirrored. This is McNemar's test."""
    sample = images.each(range(0, len(images), ceil_div(len(images), MAX_IMAGES)), "Testing mirror images")
    found, signed, slants = zip(*((n, signature(square), _slant(square.pixels)) for n, square in sample), strict=True)
    rows, signatures, slant = list(found), np.array(list(signed), SIGNATURE), np.array(slants)
    labels = images.labels[rows]
    if images.settled_groups is None:  # searching all of an older set would take too long
        looks = Looks.of(signatures, labels, [images.paths[row] for row in rows])
        groups = with_subjects(find_related(looks).groups, images.subjects[rows])
    else:
        groups = images.settled_groups[rows]
    # A relative would be right in any case. But a mirror image in another class is just what the test looks for.
    is_relative = (groups[:, None] == groups) & (labels[:, None] == labels)
    # Only the shapes count, whatever their colours and contrast.
    thumbnails = signatures["thumbnail"].astype(np.float64)
    shapes = np.linalg.norm(thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True), axis=3)
    shapes -= shapes.mean(axis=(1, 2), keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=(1, 2), keepdims=True) + 1e-6

    def is_right(likeness: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(labels[np.where(is_relative, -np.inf, likeness).argmax(axis=1)] == labels)

    by_shape = [is_right(np.tensordot(views, shapes, ((1, 2), (1, 2)))) for views in (shapes, shapes[:, :, ::-1])]
    by_slant = [is_right(-abs(views[:, None] - slant)) for views in (slant, slant.conj())]
    if harm := _is_worse(by_shape, 0) or _is_worse(by_slant, MIN_SLANT_SHARE):
        log.info("Mirror images would confuse these classes, so the net is shown none. --mirrors would keep them.")
    else:
        log.info("Mirror images seem to do these classes no harm, so training uses them.")
    return harm


def _is_worse(is_right: list[NDArray[np.bool_]], share: float) -> bool:
    plain, mirrored = is_right
    return bool(plain.sum() - mirrored.sum() > max(MAX_Z_SCORE * np.sum(plain != mirrored) ** 0.5, share * len(plain)))


def _slant(pixels: NDArray[Any]) -> complex:
    """The mean direction of edges, with its angle doubled. It shows gratings that are too fine for a thumbnail."""
    down, across = np.gradient(pixels.mean(axis=2, dtype=np.float32))
    return complex(np.sum((across + 1j * down) ** 2) / (np.sum(across**2 + down**2) + 1e-6))
