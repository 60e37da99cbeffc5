"""CUDA sources. `launcher.py` puts `common.cuh` and the constants that a file lists in front of it."""
