"""The CPU backend: a plain loop for each CUDA kernel. It checks the kernels, and trains on a laptop."""
