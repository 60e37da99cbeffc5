"""From floats, 16 bits or 32 to the 8 bits that the network takes, keeping the contrast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SENSOR_BITS = (8, 10, 12, 14, 16)
OVERSHOOT = 1.5  # resampling leaves floats of 0..1 a little outside that


def to_8_bits(samples: NDArray[Any]) -> tuple[NDArray[np.uint8], bool]:
    """Also whether the scale had to be taken from this image's own values, so that another's may differ."""
    is_float = samples.dtype.kind == "f"
    known = samples[np.isfinite(samples)] if is_float else samples
    low, high = (float(known.min()), float(known.max())) if known.size else (0, 0)
    if not is_float and 0 <= low <= high < 2**16:
        bits = next(bits for bits in SENSOR_BITS if high < 2**bits)
        return (samples >> (bits - 8)).astype(np.uint8), bits < 16 and high > 0
    if is_float and 1 - OVERSHOOT < low <= high < OVERSHOOT:
        return _stretched(samples, 0, 1), 0 < high < 1 / 16
    if is_float and 0 <= low <= high <= 255:
        return _stretched(samples, 0, 255), high < 16
    return _stretched(samples, low, high), True


def _stretched(samples: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (samples.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black or 1))
    return np.asarray(np.nan_to_num(scaled, copy=False).clip(0, 255).round(), np.uint8)
