"""Simulated GPUs, on which the shipped CUDA backend runs unchanged under the real CuPy.

`docs/contributing/simulator.md` says what this proves and what it cannot.
"""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache" / "gpusim"


def is_needed():
    """Where there is no real card, or on request."""
    has_card = shutil.which("nvidia-smi") and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
    return bool(os.environ.get("SIMULATE_GPUS") or not has_card)


@cache
def install(with_dali=True, with_nccl=False):
    """Put the simulator behind CUDA, cuBLAS, DALI and NCCL, and return its `Machine`."""
    assert "cupy" not in sys.modules, "CuPy reads the function tables when it is imported"
    os.environ["CUPY_CACHE_DIR"] = str(CACHE / "cubins")

    from tests.gpusim import cublas_api, cuda_api, dali, kernel_api, nccl_api, tables
    from tests.gpusim.machine import machine

    if with_nccl:  # not beside a PyTorch that brings the real one
        nccl_api.install()
    tables.redirect(cuda_api, kernel_api, cublas_api)
    kernel_api.watch_raw_modules()
    if with_dali and find_spec("nvidia.dali"):
        dali.replace_gpu_pipeline()
    return machine
