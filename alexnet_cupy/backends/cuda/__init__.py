"""The CUDA backend. CuPy supplies memory, streams and the compiler; cuBLAS and `kernels/` do the arithmetic."""
