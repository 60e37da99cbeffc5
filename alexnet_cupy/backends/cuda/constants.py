"""The compile-time constants that several kernels take."""

from math import gcd

from alexnet_cupy.backends.cuda.launcher import Constants
from alexnet_cupy.backends.interface import Array


def pack_for(*counts: int) -> int:
    """The values that a thread moves at once: eight, which is 16 bytes of 16-bit values, if the counts allow."""
    return gcd(8, *counts)


def map_constants(maps: Array) -> Constants:
    return dict(zip(("HEIGHT", "WIDTH", "CHANNELS"), maps.shape[1:], strict=True))


def dx_constants(dx: Array, width: int) -> Constants:
    """For `grouped.cuh`."""
    return {"Gradient": dx.dtype, "DX_CHANNELS": dx.shape[4], "MARGIN": (dx.shape[3] - width) // 2}
