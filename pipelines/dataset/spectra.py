"""Recognises the photos that a net has learnt from, after they were resized, recompressed, turned or flipped.

The weights keep a spectrum of 28 bytes for each: its mean colour, its contrast, and the strengths of its 24 lowest
frequencies. Their signs, which say where things are, are not kept. So a flip changes nothing, and no picture can be
drawn from a spectrum.
"""

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.files.images import Spectra
from alexnet_cupy.limits import CORES
from alexnet_cupy.pipelines.dataset.similarity import Thumbnails, low_frequencies

FREQUENCIES = 5
COLOURS, CONTRAST = slice(3), 3  # their places in a spectrum
LEAST_CONTRAST = 20
"""Below this, about one grey level, a picture is blank or a fine texture. All of those have one spectrum."""
MOST_APART, ROUNDING = 30, 2
CLEARLY_NEARER = 6
"""A fixed camera's photos all have close spectra. So a copy must also be this many times nearer than the crowd."""


def spectra_of(thumbnails: Thumbnails) -> Spectra:
    """Weights files store these, so the rule must never change."""
    strengths = np.abs(low_frequencies(thumbnails)[:, :FREQUENCIES, :FREQUENCIES])
    swapped, is_upper = strengths.swapaxes(1, 2), np.tri(FREQUENCIES, dtype=np.bool_).T
    # A quarter turn swaps the two of each pair, so the stronger comes first.
    strengths = np.where(is_upper, np.maximum(strengths, swapped), np.minimum(strengths, swapped))
    strengths = strengths.reshape(-1, FREQUENCIES**2)[:, 1:]
    contrast = np.linalg.norm(strengths, axis=1, keepdims=True) + 1e-6
    values = thumbnails.mean(axis=(1, 2)), 1.5 * np.sqrt(contrast), 255 * strengths / contrast
    return np.asarray(np.hstack(values).round().clip(0, 255), np.uint8)


def are_among(spectra: Spectra, learnt: Spectra) -> NDArray[np.bool_]:
    from scipy.spatial import KDTree  # slow to import

    points, learnt_points = spectra.astype(np.float32), learnt.astype(np.float32)
    points[:, COLOURS] *= 3
    learnt_points[:, COLOURS] *= 3
    tree = KDTree(learnt_points)
    nearest, _ = tree.query(points, distance_upper_bound=MOST_APART, workers=CORES)
    is_close = np.isfinite(nearest) & (spectra[:, CONTRAST] >= LEAST_CONTRAST)
    crowd, crowd_size = np.zeros(len(points)), int(np.clip(len(learnt) // 10, 10, 200))
    distances, _ = tree.query(points[is_close], [crowd_size], distance_upper_bound=CLEARLY_NEARER * MOST_APART)
    crowd[is_close] = distances[:, 0]
    return np.asarray(CLEARLY_NEARER * np.maximum(nearest - ROUNDING, nearest / 2) < crowd)
