"""How far one result is from another."""

import numpy as np
from numpy.typing import ArrayLike


def relative_error(found: ArrayLike, expected: ArrayLike, norm: float = 2) -> float:
    """The norm of the difference over the norm of `expected`. With `np.inf`, a single wrong value shows.

    Infinite if the shapes differ or a value is not finite, so that a NaN fails every comparison.
    """
    a, b = np.asarray(found).astype(np.float64), np.asarray(expected).astype(np.float64)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.inf
    difference, size = (float(np.linalg.norm(values.ravel(), norm)) for values in (a - b, b))
    return difference / size if size else np.inf if difference else 0.0
