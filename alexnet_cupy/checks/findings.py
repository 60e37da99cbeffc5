"""One line of `check`'s report, and the checks of the installation."""

import ctypes
from collections.abc import Iterator
from importlib.metadata import distributions
from typing import Literal, NamedTuple

_PACKAGES = ("alexnet-cupy", "numpy", "numba", "cupy", "nvmath", "nvidia-dali", "nvidia-cublas", "nvidia-cuda-nvrtc")
_VIDEO_LIBRARY = "libnvcuvid.so.1"


class Finding(NamedTuple):
    status: Literal["passed", "warning", "failed", "skipped"]
    part: str
    detail: str

    @staticmethod
    def within(part: str, error: float, limit: float, what: str = "error") -> "Finding":
        return Finding("passed" if error <= limit else "failed", part, f"{what} {error:.1e}, limit {limit:.1e}")


def installed_versions() -> dict[str, str]:
    """Returns the versions of the packages that GPU support depends on."""
    versions = {(package.name or "").replace("_", "-").lower(): package.version for package in distributions()}
    return {name: versions[name] for name in sorted(versions) if name.startswith(_PACKAGES)}


def check_one_cupy() -> Iterator[Finding]:
    """CuPy's builds have different names but the same files, so pip lets one overwrite another."""
    builds = [name for name in installed_versions() if name == "cupy" or name.startswith(("cupy-cuda", "cupy-rocm"))]
    if len(builds) > 1:
        remedy = f"Run `pip uninstall {' '.join(builds)}`, then install one of the extras cuda12 and cuda13."
        yield Finding("failed", "CuPy", f"{' and '.join(builds)} have overwritten each other's files. {remedy}")


def check_jpeg_engine(compute_capability: tuple[int, int]) -> Iterator[Finding]:
    """nvJPEG needs the driver's video library to use the hardware decoder, and gives no warning if it is missing."""
    if compute_capability != (8, 0) and compute_capability < (9, 0):  # the A100 and A30; then Hopper and later
        return
    try:
        ctypes.CDLL(_VIDEO_LIBRARY)
    except OSError:
        yield Finding(
            "warning",
            "JPEG engine",
            f"{_VIDEO_LIBRARY} is missing, so decoding falls back to the CPU. In a container, set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video; elsewhere install the driver's decode package.",
        )
    else:
        yield Finding("passed", "JPEG engine", f"{_VIDEO_LIBRARY} loads")
