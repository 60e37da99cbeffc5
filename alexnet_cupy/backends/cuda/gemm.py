"""`matmul` on strided views, through cuBLAS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from nvmath.bindings import cublas

from alexnet_cupy.backends.interface import Array, RefusedProductError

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
    """One stream's cuBLAS handle. With a workspace of its own it never allocates, and its results repeat.

    It comes from nvmath, because CuPy's binding refuses to be captured in a graph.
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
        """cuBLAS is column-major, so it sees every matrix transposed: ask it for right^T left^T."""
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
                raise RefusedProductError(f"cuBLAS failed on {left.shape} by {right.shape}: {error}") from error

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
