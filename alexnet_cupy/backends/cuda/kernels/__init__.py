"""The CUDA kernels. `launcher.py` compiles each file after `common.cuh` and the constants that the file lists."""
