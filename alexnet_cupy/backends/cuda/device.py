"""A GPU as a `Device`: its memory and its three streams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import cupy
import ml_dtypes
import numpy as np
from cupy.cuda import nvrtc, runtime
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.cuda.graphs import compile_calls
from alexnet_cupy.backends.cuda.operations import CudaStream
from alexnet_cupy.backends.interface import Array, Device, Precision
from alexnet_cupy.errors import AlexNetError

MAX_VALUES = 2**31 - 1
"""Kernels use 32-bit indices, which are faster. Only the pixel cache may be larger."""

_DTYPES = {"fp32": np.float32, "tf32": np.float32, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}
_AMPERE = 8  # the first compute capability with bf16 and tf32
_OLDEST_FOR_CUDA_12 = (5, 0)
_INTEGRATED, _COMPUTE_CAPABILITY = 18, (75, 76)  # cudaDeviceAttr; the capability's major and minor
_OUT_OF_MEMORY, _PEER_ACCESS_ALREADY_ENABLED = 2, 704  # cudaError_t


def device_count() -> int:
    return int(runtime.getDeviceCount())


def bus_id(gpu_id: int) -> str:
    return str(runtime.deviceGetPCIBusId(gpu_id))


def driver_version() -> str:
    version = runtime.driverGetVersion()
    return f"{version // 1000}.{version % 1000 // 10}"


def compute_capability(gpu_id: int) -> tuple[int, int]:
    major, minor = (int(runtime.deviceGetAttribute(attribute, gpu_id)) for attribute in _COMPUTE_CAPABILITY)
    return major, minor


def open_gpus(gpu_ids: Sequence[int], precision: Precision | None, as_guest: bool = False) -> list["CudaDevice"]:
    oldest = min(gpu_ids, key=compute_capability)
    _require_matching_libraries(oldest)
    has_bf16 = compute_capability(oldest)[0] >= _AMPERE
    if precision in ("bf16", "tf32") and not has_bf16:
        raise AlexNetError(f"GPU {oldest} is too old for {precision}. Use --precision fp16 or fp32.")
    if not as_guest:
        # Every `with gpu` ends by restoring the current device. If that were GPU 0, it would cost 0.5 GB there.
        with _naming_failure(f"GPU {gpu_ids[0]}"):
            cupy.cuda.Device(gpu_ids[0]).use()
    return [CudaDevice(gpu_id, precision or ("bf16" if has_bf16 else "fp16")) for gpu_id in gpu_ids]


def _require_matching_libraries(gpu_id: int) -> None:
    """If wheels of both CUDA versions are installed, the newer one is loaded, even if it cannot run here."""
    libraries, remedy = nvrtc.getVersion()[0], "install the cuda12 extra in a new environment (with make, delete .venv)"
    if (capability := compute_capability(gpu_id)) < (needed := divmod(min(nvrtc.getSupportedArchs()), 10)):
        raise AlexNetError(
            f"GPU {gpu_id} has compute capability {capability[0]}.{capability[1]}, but this environment's CUDA "
            f"{libraries} starts at {needed[0]}.{needed[1]}. "
            + (f"For this GPU, {remedy}." if capability >= _OLDEST_FOR_CUDA_12 else "Use --cpu.")
        )
    if libraries > runtime.driverGetVersion() // 1000:
        raise AlexNetError(
            f"This environment has CUDA {libraries} libraries, but the driver supports only {driver_version()}. "
            f"Update the driver, or {remedy}."
        )


@contextmanager
def _naming_failure(gpu: str) -> Iterator[None]:
    try:
        yield
    except runtime.CUDARuntimeError as error:
        raise AlexNetError(f"{gpu} cannot be used ({error}). See what nvidia-smi says.") from error


class CudaDevice:
    gpu_id: int | None
    master_dtype = np.dtype(np.float32)

    def __init__(self, gpu_id: int, precision: Precision) -> None:
        self.gpu_id, self.precision, self.dtype = gpu_id, precision, np.dtype(_DTYPES[precision])
        self.name = f"GPU {gpu_id} ({runtime.getDeviceProperties(gpu_id)['name'].decode()})"
        self._gpu = cupy.cuda.Device(gpu_id)
        self.uses_host_memory = bool(runtime.deviceGetAttribute(_INTEGRATED, gpu_id))
        with _naming_failure(self.name):
            self.main, self.side, self.feed = CudaStream(self), CudaStream(self), CudaStream(self)

    def empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        """Allocates from the driver, because CuPy's pool could reuse a block that another stream is still using."""
        dtype, values = np.dtype(dtype or self.dtype), prod(shape)
        if values > MAX_VALUES and dtype != np.uint8:
            raise AlexNetError(f"One buffer would hold {values:,} values, over 2^31. Lower --batch-size.")
        with self._gpu:
            try:
                memory = cupy.cuda.Memory(values * dtype.itemsize)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                raise AlexNetError(
                    f"{self.name} is out of memory: {values * dtype.itemsize / 1e6:,.0f} MB more are needed, and "
                    f"{self.free_bytes() / 1e6:,.0f} are free. Lower --batch-size, or end other programs on it."
                ) from error
            return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, 0))

    def zeros(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        array = self.empty(shape, dtype)
        with self._gpu:
            array.data.memset_async(0, array.nbytes, self.main.handle.stream)
        self._synchronize()
        return array

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        with self._gpu:
            memory = cupy.cuda.PinnedMemory(prod(shape) * np.dtype(dtype).itemsize, runtime.hostAllocPortable)
        raw = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8)
        raw[:] = 0
        return raw.view(dtype).reshape(shape)

    def strided(self, array: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
        strides = tuple(step * array.itemsize for step in steps)
        return cupy.ndarray(tuple(shape), array.dtype, array.data + start * array.itemsize, strides)

    def upload(self, values: NDArray[Any], array: Array) -> None:
        host = np.ascontiguousarray(values, array.dtype)
        self.main.copy(host, array)
        self._synchronize()

    def download(self, array: Array) -> NDArray[Any]:
        host = np.empty(array.shape, array.dtype)
        self.main.copy(array, host)
        self._synchronize()
        return host

    def _synchronize(self) -> None:
        with self._gpu:
            self.main.handle.stream.synchronize()

    def free_bytes(self) -> int:
        return int(self._gpu.mem_info[0])

    def total_bytes(self) -> int:
        return int(self._gpu.mem_info[1])

    def enable_peer_access(self, other: Device) -> None:
        if other.gpu_id == self.gpu_id or not runtime.deviceCanAccessPeer(self.gpu_id, other.gpu_id):
            return
        with self._gpu:
            try:
                runtime.deviceEnablePeerAccess(other.gpu_id)
            except runtime.CUDARuntimeError as error:
                if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                    raise

    def compile(self, work: Callable[[], None]) -> Callable[[], None]:
        return compile_calls(work, self.main.handle)
