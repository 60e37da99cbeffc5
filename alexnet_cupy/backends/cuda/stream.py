"""A CUDA stream: events, copies, kernel launches and cuBLAS. `operations.py` builds the arithmetic on these."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime
from nvmath.bindings import cublas

from alexnet_cupy.backends.cuda.graphs import Call, StreamHandle, submit
from alexnet_cupy.backends.cuda.launcher import THREADS, Constants, Kernel
from alexnet_cupy.backends.interface import Array, Device, Event, UnsupportedMatmulError
from alexnet_cupy.models.geometry import ceil_div

WORKSPACE_BYTES = 32 << 20

# Values of cudaDataType, cublasComputeType_t and cublasGemmAlgo_t.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_DEFAULT_ALGORITHM = -1
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class _Operand(NamedTuple):
    transposed: bool
    address: int
    data_type: int
    pitch: int
    batch_stride: int


class Gemm:
    """One stream's cuBLAS handle. It has a private workspace, so it never allocates and its results are reproducible.

    It uses nvmath, because CuPy's cuBLAS binding cannot be captured in a graph.
    """

    def __init__(self, stream: Any, workspace: Array, tf32: bool) -> None:
        self._workspace, self._compute = workspace, _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
        self._handle = cublas.create()
        cublas.set_stream(self._handle, stream.ptr)  # first, since it resets the workspace
        cublas.set_workspace(self._handle, workspace.data.ptr, workspace.nbytes)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def __del__(self, destroy: Callable[[int], None] = cublas.destroy) -> None:
        if hasattr(self, "_handle"):
            destroy(self._handle)

    def bind(self, left: Array, right: Array, product: Array) -> Callable[[], None]:
        """Returns a function that queues the product. cuBLAS is column-major, so it is asked for right^T left^T."""
        *batch, height, width = product.shape
        depth = left.shape[-1]
        if left.shape != (*batch, height, depth) or right.shape not in ((depth, width), (*batch, depth, width)):
            raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {product.shape}")
        a, b, c = _describe(right), _describe(left), _describe(product)
        if c.transposed:
            raise ValueError("the product's rows must be contiguous")

        # Without its last field, the batch stride, an operand is what the unbatched call takes.
        end = None if batch else -1
        call = cublas.gemm_strided_batched_ex if batch else cublas.gemm_ex
        arguments = (
            *(self._handle, int(a.transposed), int(b.transposed), width, height, depth),
            *(_ONE.ctypes.data, *a[1:end], *b[1:end], _ZERO.ctypes.data, *c[1:end]),
            *(*batch, self._compute, _DEFAULT_ALGORITHM),
        )

        def run() -> None:
            try:
                call(*arguments)
            except cublas.cuBLASError as error:
                raise UnsupportedMatmulError(f"cuBLAS failed on {left.shape} by {right.shape}: {error}") from error

        return run


def _describe(matrix: Array) -> _Operand:
    *_, height, width = matrix.shape
    *batch_step, y_step, x_step = (stride // matrix.itemsize for stride in matrix.strides)
    # The stride of an axis of length 1 is arbitrary.
    if width == 1 or x_step == 1:
        transposed, pitch = False, y_step if height > 1 else width
    elif height == 1 or y_step == 1:
        transposed, pitch = True, x_step
    else:
        raise ValueError(f"a matrix with strides {matrix.strides} is contiguous along neither axis")
    return _Operand(transposed, matrix.data.ptr, _DATA_TYPES[matrix.dtype.name], pitch, sum(batch_step))


class CudaEvent:
    def __init__(self, handle: StreamHandle, timed: bool) -> None:
        self._handle = handle
        with handle.gpu:
            # Blocking, so that a waiting host thread sleeps and leaves its core to the decoder.
            self.event = cupy.cuda.Event(block=not timed, disable_timing=not timed)

    def record(self) -> None:
        submit(Call(self._handle, partial(self.event.record, self._handle.stream), crosses_streams=True))

    def synchronize(self) -> None:
        self.event.synchronize()

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CudaEvent)
        return float(cupy.cuda.get_elapsed_time(earlier.event, self.event)) / 1000


_lent_streams: dict[int, cupy.cuda.Stream] = {}
"""These are never destroyed. DALI uses one to free a tensor, which the garbage collector may leave until last."""


class BaseCudaStream:
    def __init__(self, device: Device) -> None:
        self.device, gpu = device, cupy.cuda.Device(device.gpu_id)
        with gpu:
            self.handle = StreamHandle(device, gpu, cupy.cuda.Stream(non_blocking=True))
        self._gemm: Gemm | None = None
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def __cuda_stream__(self) -> tuple[int, int]:
        """Implements the CUDA stream protocol, through which DALI accepts a stream."""
        _lent_streams[self.handle.stream.ptr] = self.handle.stream
        return 0, self.handle.stream.ptr

    def event(self, timed: bool = False) -> Event:
        return CudaEvent(self.handle, timed)

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        submit(Call(self.handle, partial(self.handle.stream.wait_event, event.event), crosses_streams=True))

    def copy(self, source: Array, target: Array) -> None:
        if source.nbytes != target.nbytes or not (source.flags.c_contiguous and target.flags.c_contiguous):
            raise ValueError(f"cannot copy {source.shape} to {target.shape} in one piece")
        stream, size = self.handle.stream.ptr, source.nbytes
        if isinstance(source, np.ndarray):
            run = partial(runtime.memcpyAsync, target.data.ptr, source.ctypes.data, size, runtime.memcpyHostToDevice)
        elif isinstance(target, np.ndarray):
            run = partial(runtime.memcpyAsync, target.ctypes.data, source.data.ptr, size, runtime.memcpyDeviceToHost)
        elif (to := target.data).device_id == (origin := source.data).device_id:
            run = partial(runtime.memcpyAsync, to.ptr, origin.ptr, size, runtime.memcpyDeviceToDevice)
        else:  # without peer access, the driver copies through the host
            run = partial(runtime.memcpyPeerAsync, to.ptr, to.device_id, origin.ptr, origin.device_id, size)
        submit(Call(self.handle, partial(run, stream), crosses_streams=True))

    def borrow(self, tensor: Any) -> Array:
        """Wraps the tensor's address. With DLPack, releasing it would make one of DALI's threads spin on the device."""
        described = tensor.__cuda_array_interface__
        shape, dtype = tuple(described["shape"]), np.dtype(described["typestr"])
        memory = cupy.cuda.UnownedMemory(described["data"][0], prod(shape) * dtype.itemsize, tensor, self.handle.gpu.id)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), described.get("strides"))

    def matmul(self, left: Array, right: Array, product: Array) -> None:
        if self._gemm is None:
            workspace = self.device.empty((WORKSPACE_BYTES,), np.uint8)
            with self.handle.gpu:
                self._gemm = Gemm(self.handle.stream, workspace, tf32=self.device.precision == "tf32")
        submit(Call(self.handle, self._gemm.bind(left, right, product)))

    def launch(
        self, kernel: str, constants: Constants, grid: Sequence[int], block: Sequence[int], *arguments: Any
    ) -> None:
        """Queues a kernel, compiling it on first use. `kernel` has the form "file.cu:name"."""
        key = (kernel, *constants.items())
        if key not in self._kernels:
            file, name = kernel.split(":")
            with self.handle.gpu:
                self._kernels[key] = Kernel(self.handle.gpu.id, file, name, constants)
        submit(Call(self.handle, self._kernels[key].bind(grid, block, arguments)))

    def _for_each(self, kernel: str, constants: Constants, threads: int, *arguments: Any) -> None:
        """Launches a kernel whose first argument is the number of threads that have work."""
        self.launch(kernel, constants, (ceil_div(threads, THREADS),), (THREADS,), threads, *arguments)
