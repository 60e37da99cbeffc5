"""How full-precision weights are kept beside the ones that products read.

Updates are too small for 16 bits to register, so they go to an fp32 master. There are three ways to store it:

    products read     the rest
    fp32              nothing: they read the master
    fp16              the whole master, of which they read a rounded copy
    bf16              the master's bottom half, since a bfloat16 is the top half of a float32

The last saves the update from writing a copy. `kernels/master.cuh` does the same on a card.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

REST_DTYPES: dict[str, DTypeLike] = {"float16": np.float32, "bfloat16": np.int16}


def join_master(value: NDArray[Any], rest: NDArray[Any] | None = None) -> NDArray[Any]:
    if rest is None or rest.dtype != np.int16:
        return value if rest is None else rest
    bits: NDArray[np.int32] = value.astype(np.float32).view(np.int32) + rest
    return bits.view(np.float32)


def store_master(master: NDArray[Any], value: NDArray[Any], rest: NDArray[Any] | None) -> None:
    if rest is None or rest.dtype != np.int16:
        for copy in (value, rest):
            if copy is not None and copy is not master:
                copy[...] = master
        return
    # The top half is rounded to the nearest, and the bottom half, read as signed, makes up the difference.
    # Some NaNs would round up to a zero, so all become the plain one.
    bits = np.where(np.isnan(master), np.nan, master).astype(np.float32).view(np.uint32)
    value[...], rest[...] = ((bits + 0x8000) & 0xFFFF0000).view(np.float32), bits.astype(np.int16)
