"""Turns `--gpus`, `--cpu` and `--precision` into a list of devices."""

import shutil
from collections.abc import Sequence

from alexnet_cupy.backends.interface import Device, Precision
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, install_advice


class NoGpuError(AlexNetError):
    pass


def count_gpus() -> int:
    """Returns the number of GPUs, or raises `NoGpuError` with the reason why there is none."""
    try:
        from alexnet_cupy.backends.cuda.device import device_count
    except ImportError as error:
        raise NoGpuError(
            f"No GPU can be used, because {error.name or 'CuPy'} cannot be imported. "
            f"{install_advice('cuda12')} (or cuda13)."
        ) from error
    try:
        return device_count()
    except RuntimeError as error:
        raise NoGpuError(
            f"No GPU can be used: CUDA finds no GPU, or no NVIDIA driver recent enough ({str(error).split(':')[0]}). "
            "See what nvidia-smi says, or use --cpu."
        ) from error


def require_gpus(gpus: Sequence[int]) -> None:
    available = count_gpus()
    if missing := [number for number in gpus if not 0 <= number < available]:
        ids = ", ".join(map(str, range(available)))
        hint = " (--gpus 0 0 runs both columns' code on one)" if available == 1 and len(gpus) == 2 else ""
        raise AlexNetError(f"There is no GPU {missing[0]}. Choose from: {ids}{hint}.")


def choose_devices(
    gpus: Sequence[int] = (), cpu: bool = False, precision: Precision | None = None, as_guest: bool = False
) -> list[Device]:
    """Returns the requested devices. The default is the first GPU if there is one, and otherwise the CPU.

    `as_guest` is for use as a library: it leaves the calling thread's current GPU unchanged.
    """
    if gpus and cpu:
        raise AlexNetError("--gpus and --cpu contradict each other. Give one of them.")
    if len(gpus) > 2:
        raise AlexNetError(f"Only `train` can use {len(gpus)} GPUs. Give one id or two.")
    if cpu:
        return _open_cpu(precision)
    try:
        require_gpus(gpus)
    except NoGpuError as error:
        if gpus:
            raise
        if shutil.which("nvidia-smi"):  # a user who has a driver expects a GPU
            log.warning("%s", error)
        return _open_cpu(precision)

    from alexnet_cupy.backends.cuda.device import open_gpus

    return list(open_gpus(gpus or [0], precision, as_guest))


def _open_cpu(precision: Precision | None) -> list[Device]:
    from alexnet_cupy.backends.cpu.device import CpuDevice  # a GPU run does not import Numba

    return [CpuDevice(precision or "fp32")]


def choose_test_devices(gpus: Sequence[int], cpu: bool) -> list[Device]:
    """Returns devices that compute in fp32, so that a photo gets the same prediction everywhere."""
    devices = choose_devices(gpus, cpu, "fp32")
    log.info("Running on %s.", describe(devices))
    return devices


def describe(devices: Sequence[Device]) -> str:
    return f"{' and '.join(device.name for device in devices)} in {devices[0].precision}"
