"""Representational dissimilarity matrices (Kriegeskorte et al., 2008): how differently a layer responds to two images.

The dissimilarity is one less the Pearson correlation of the two images' activations, taken over the units.
"""

from collections.abc import Callable
from math import prod

import h5py
import numpy as np
from numpy.typing import NDArray

BLOCK_VALUES, BLOCK_ROWS = 1 << 25, 2048


def write_rdm(features: h5py.Dataset, rdm: h5py.Dataset, on_cells: Callable[[int], None]) -> list[int]:
    """Fills the matrix from two blocks of rows at a time. Returns the rows that are constant, and so have NaN."""
    constant: list[int] = []
    step = min(max(BLOCK_VALUES // prod(features.shape[1:]), 1), BLOCK_ROWS)
    blocks = [slice(start, start + step) for start in range(0, len(features), step)]
    for number, rows in enumerate(blocks):
        first = _standardised(features[rows])
        constant += (rows.start + np.flatnonzero(np.isnan(first[:, 0]))).tolist()
        for columns in blocks[number:]:
            distances = (1 - first @ (first if columns == rows else _standardised(features[columns])).T).clip(0, 2)
            if columns == rows:
                np.fill_diagonal(distances, 0 * distances.diagonal())  # exactly 0, unless it is NaN
            rdm[rows, columns], rdm[columns, rows] = distances, distances.T
            on_cells(distances.size * (1 if columns == rows else 2))
    return constant


def _standardised(activations: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns rows of mean 0 and length 1, or of NaN if a row is constant. Similar stimuli need float64's digits."""
    rows = activations.reshape(len(activations), -1).astype(np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        rows /= np.sqrt(np.vecdot(rows, rows))[:, None]
    return rows
