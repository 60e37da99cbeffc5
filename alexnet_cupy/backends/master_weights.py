"""How mixed-precision training stores its fp32 master weights.

An update is too small to change a 16-bit weight, so it is applied to an fp32 master. Matrix products read `value`,
and `remainder` holds what else is needed:

    value     remainder
    fp32      nothing: the value is the master
    fp16      the whole master, of which the value is a rounded copy
    bf16      the master's low 16 bits, because a bfloat16 is the high 16 bits of a float32

In bf16 the update therefore writes no extra copy. `kernels/master_weights.cuh` does the same on a GPU.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

REMAINDER_DTYPES: dict[str, DTypeLike] = {"float16": np.float32, "bfloat16": np.int16}


def join_master(value: NDArray[Any], remainder: NDArray[Any] | None = None) -> NDArray[Any]:
    if remainder is None or remainder.dtype != np.int16:
        return value if remainder is None else remainder
    bits: NDArray[np.int32] = value.astype(np.float32).view(np.int32) + remainder
    return bits.view(np.float32)


def store_master(master: NDArray[Any], value: NDArray[Any], remainder: NDArray[Any] | None) -> None:
    if remainder is None or remainder.dtype != np.int16:
        for copy in (value, remainder):
            if copy is not None and copy is not master:
                copy[...] = master
        return
    # The high bits are rounded to nearest, and the low bits, read as a signed number, are the difference.
    # Some NaNs would round up to zero, so every NaN is replaced by the default NaN.
    bits = np.where(np.isnan(master), np.nan, master).astype(np.float32).view(np.uint32)
    value[...], remainder[...] = ((bits + 0x8000) & 0xFFFF0000).view(np.float32), bits.astype(np.int16)
