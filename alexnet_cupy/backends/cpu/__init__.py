"""The NumPy backend: the reference for the CUDA kernels, and the way to train on a laptop."""
