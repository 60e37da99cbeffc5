"""cuBLAS's products by NumPy, with its column-major rules and its refusals."""

import ctypes
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from tests.gpusim.capture import forbid_during_capture
from tests.gpusim.machine import CudaError, machine
from tests.gpusim.ordering import Operation
from tests.gpusim.records import Product
from tests.gpusim.tables import put

_INVALID_VALUE, _NOT_SUPPORTED = 7, 15  # cublasStatus_t
_F32, _F16, _BF16 = 0, 2, 14
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_DTYPES = {_F32: np.dtype(np.float32), _F16: np.dtype(np.float16), _BF16: np.dtype(ml_dtypes.bfloat16)}
_SUPPORTED = {  # (compute, A and B, C), from the manual's table for cublasGemmEx
    (_COMPUTE_32F, _F32, _F32),
    (_COMPUTE_32F, _F16, _F16),
    (_COMPUTE_32F, _F16, _F32),
    (_COMPUTE_32F, _BF16, _BF16),
    (_COMPUTE_32F, _BF16, _F32),
    (_COMPUTE_TF32, _F32, _F32),
}

_handles = {}


@dataclass
class _Handle:
    gpu: int
    stream: int = 0
    workspace: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Matrices:
    address: int
    dtype: np.dtype
    count: int
    rows: int
    columns: int
    pitch: int
    stride: int

    @property
    def span(self):
        return ((self.count - 1) * self.stride + (self.columns - 1) * self.pitch + self.rows) * self.dtype.itemsize

    @property
    def distinct_values(self):
        return _distinct_values(self.count, self.rows, self.columns, self.pitch, self.stride)

    @property
    def is_aligned(self):
        steps = (self.rows, self.pitch, self.stride)
        return self.address % 16 == 0 and all(step * self.dtype.itemsize % 16 == 0 for step in steps)

    def access(self, writes, gpu):
        return machine.access(self.address, self.span, writes, gpu, self.distinct_values * self.dtype.itemsize)

    def view(self):
        strides = [step * self.dtype.itemsize for step in (self.stride, 1, self.pitch)]
        memory = (ctypes.c_char * self.span).from_address(self.address)
        return np.ndarray((self.count, self.rows, self.columns), self.dtype, memory, 0, strides)


@cache
def _distinct_values(count, rows, columns, pitch, stride):
    starts = np.sort(np.add.outer(np.arange(count) * stride, np.arange(columns) * pitch), axis=None)
    return rows + int(np.minimum(np.diff(starts), rows).sum())


def cublasCreate(handle):
    forbid_during_capture()
    _handles[number := machine.new_handle()] = _Handle(machine.gpu)
    put(handle, number)


def cublasDestroy(handle):
    forbid_during_capture()
    del _handles[handle]


def cublasSetStream(handle, stream):
    _handles[handle].stream, _handles[handle].workspace = stream, None


def cublasSetWorkspace(handle, address, size):
    if address % 256:
        raise CudaError(_INVALID_VALUE, "needs 256-byte alignment")
    _handles[handle].workspace = address, size


def cublasSetMathMode(handle, mode):
    pass


def cublasGemmEx(handle, ta, tb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algo):
    operands = (a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0)
    cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, *operands, 1, compute, algo)


def cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, *rest):
    a, a_type, lda, a_stride, b, b_type, ldb, b_stride, beta, c, c_type, ldc, c_stride, count, compute, _ = rest
    handle = _handles[handle]
    if not handle.gpu == machine.gpu == machine.gpu_of(handle.stream):
        raise CudaError(_INVALID_VALUE, "mixes cards")
    if handle.workspace is None:
        forbid_during_capture(handle.stream)  # it would allocate one
    is_old = machine.hardware.compute_capability < (8, 0)
    if a_type != b_type or (compute, a_type, c_type) not in _SUPPORTED or (is_old and a_type == _BF16):
        raise CudaError(_NOT_SUPPORTED, "has types that do not go together on this card")

    left = _Matrices(a, _DTYPES[a_type], count, *((k, m) if ta else (m, k)), lda, a_stride)
    right = _Matrices(b, _DTYPES[b_type], count, *((n, k) if tb else (k, n)), ldb, b_stride)
    product = _Matrices(c, _DTYPES[c_type], count, m, n, ldc, c_stride)
    operands = (left, right, product)
    if min(m, n, k, count) < 1 or any(x.pitch < x.rows or x.address % x.dtype.itemsize for x in operands):
        raise CudaError(_INVALID_VALUE, "has a bad size, leading dimension or address")
    if product.distinct_values < count * m * n:
        raise CudaError(_INVALID_VALUE, "has products that overlap")
    if count > 1 and not a_stride and machine.hardware.zero_batch_stride == "refuses":
        raise CudaError(_NOT_SUPPORTED)
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))

    @np.errstate(all="ignore")
    def run():
        for number, (x, y, out) in enumerate(zip(left.view(), right.view(), product.view(), strict=True)):
            x, y = (_as_multiplied(matrix, compute) for matrix in (x, y))
            if number and not a_stride and machine.hardware.zero_batch_stride == "misreads":
                x = np.zeros_like(x)
            result = alpha * ((y if tb else y.T) @ (x if ta else x.T)).T
            out[...] = result + beta * out.astype(np.float32) if beta else result

    accesses = [x.access(x is product, handle.gpu) for x in operands]
    if handle.workspace:
        accesses.append(machine.access(*handle.workspace, True, handle.gpu)._replace(distinct_bytes=0))
    name = "gemm" if all(x.is_aligned for x in operands) else "unaligned gemm"
    detail = Product(m, n, k, count, bool(tb), (lda, ldb), (a_stride, b_stride), product.dtype.itemsize)
    machine.queue(handle.stream, Operation(name, accesses, run, detail=detail))


def _as_multiplied(matrix, compute):
    values = matrix.astype(np.float32)
    if compute == _COMPUTE_TF32:  # round to 10 bits of mantissa
        values = ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return values
