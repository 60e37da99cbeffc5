"""Scales images of high bit depth (16 bits, 32 bits or floats) to 8 bits, with one range for a whole data set."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import UnreadableImageError

SENSOR_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
OVERSHOOT = 1.5  # resampling leaves floats of 0..1 a little outside that
NO_DATA = (-32768, -9999)
SATURATED = 65535  # in a photo, it says as little about the scale
OUTLYING = 8
"""One image in a hundred may be clipped, if it would widen the others' range this many times."""

Span = tuple[float, float]
SampleRanges = dict[str, Span]
"""For "integer" and for "float" samples, the values that stand for black and for white."""


def extremes(samples: NDArray[Any]) -> SampleRanges:
    """Returns the image's minimum and maximum. To ignore hot and dead pixels, a value must fill a 3x3 patch."""
    kind, samples = kind_of(samples), samples.astype(np.float32)
    samples[~_is_data(samples) | (samples == SATURATED)] = np.nan
    if np.isnan(samples).all():
        return {}
    low, high = float(np.nanmin(_over_patches(np.fmax, samples))), float(np.nanmax(_over_patches(np.fmin, samples)))
    low, high = sorted((low, high))  # in noise they may cross
    if kind == "float" or low < 0 or high >= 2**16:  # with no usual range to round up to, the tails are kept
        near = samples[(2 * low - high <= samples) & (samples <= 2 * high - low)]
        low, high = float(near.min()), float(near.max())
    return {kind: (low, high)}


def common_ranges(of_each_image: Iterable[SampleRanges]) -> SampleRanges:
    """Returns the narrowest standard range, such as 12 bits, that holds all the images, or else their extremes."""
    spans = defaultdict(list)
    for image_ranges in of_each_image:
        for kind, span in image_ranges.items():
            spans[kind].append(span)
    ranges: SampleRanges = {}
    for kind in spans:
        lows, highs = np.sort(spans[kind], axis=0).T
        spare = max(len(lows) // 100, 1) if len(lows) > 3 else 0
        reach = OUTLYING * (highs[-1 - spare] - lows[spare]) or np.inf
        low, high = float(lows[lows >= highs[-1 - spare] - reach][0]), float(highs[highs <= lows[spare] + reach][-1])
        ranges[kind] = low, high
        whites = [255] if kind == "float" else SENSOR_WHITES
        if kind == "float" and 1 - OVERSHOOT < low <= high < OVERSHOOT:
            ranges[kind] = 0, 1
        elif 0 <= low <= high <= whites[-1]:
            ranges[kind] = 0, next(white for white in whites if high <= white)
    return ranges


def own_range(samples: NDArray[Any]) -> SampleRanges:
    """Returns the range of one image by itself. No sample is taken for a hot pixel: a stimulus may be one thin line."""
    if not (data := samples[_is_data(samples)]).any():
        return {}
    is_widened = data.dtype.kind != "f" and not (data % np.int32(257)).any()  # as 8 bits are, when saved as 16
    return common_ranges([{kind_of(samples): (float(data.min()), max(float(data.max()), SATURATED * is_widened))}])


def is_far_outside(span: Span, of_net: Span) -> bool:
    (low, high), (black, white) = span, of_net
    return max(high - black, white - low) > OVERSHOOT * (white - black)


def require_within(samples: NDArray[Any], ranges: SampleRanges) -> None:
    black, white = span = ranges[kind := kind_of(samples)]
    is_0_to_1 = kind == "float" and white - black >= 255 and 0 < np.fmax.reduce(abs(samples), None) <= 1
    if black <= samples.min() and samples.max() <= white and not is_0_to_1:  # which is quicker to tell
        return
    if (own := extremes(samples)) and (is_0_to_1 or is_far_outside(own[kind], span)):
        reason = "its values, {:g} to {:g}, do not fit the range {:g} to {:g}".format(*own[kind], *span)
        raise UnreadableImageError(reason, remedy=range_advice(common_ranges([own])[kind], span))


def describe_range(kind: str, span: Span) -> str:
    return "In all {} samples of more than 8 bits, {:g} is black and {:g} is white.".format(kind, *span)


def range_advice(span: Span, of_net: Span | None = None) -> str:
    flag = "--sample-range {:.9g} {:.9g}".format
    keeping = f" To keep the net's scale, give {flag(*of_net)}." if of_net else ""
    return f"Say which values are black and white, as with {flag(*span)}.{keeping}"


def to_8_bits(samples: NDArray[Any], ranges: SampleRanges) -> NDArray[np.uint8]:
    black, white = ranges.get(kind := kind_of(samples), (0, 255))
    levels = samples.astype(np.float32) - np.float32(black)
    if kind == "float" or black or white not in SENSOR_WHITES:
        levels = np.nan_to_num(levels * np.float32(255 / (white - black or 1)), copy=False).round()
    else:
        levels *= np.float32(256 / (white + 1))  # the top 8 bits
    return np.asarray(levels.clip(0, 255), np.uint8)


def parse_ranges(text: str) -> SampleRanges:
    """Parses the JSON that a prepared set or a weights file stores. Empty text gives no ranges."""
    ranges = {kind: (float(black), float(white)) for kind, (black, white) in dict(json.loads(text or "{}")).items()}
    if not np.isfinite(list(ranges.values())).all():
        raise ValueError("its sample ranges are not finite")
    return ranges


def _is_data(samples: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((np.abs(samples) < 1e30) & ~np.isin(samples, NO_DATA))


def kind_of(samples: NDArray[Any]) -> str:
    return "float" if samples.dtype.kind == "f" else "integer"


def _over_patches(combine: np.ufunc, samples: NDArray[Any]) -> NDArray[Any]:
    for _ in ("down", "across"):
        shifted = (samples[:-2], samples[1:-1], samples[2:]) if len(samples) > 2 else (samples,)
        samples = reduce(combine, shifted).swapaxes(0, 1)
    return samples
