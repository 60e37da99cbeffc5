"""Compiles a kernel's own text with g++, and runs it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tests.gpusim import CACHE

SHIM = Path(__file__).with_name("shim.h")
RACE_FINDER = Path(__file__).with_name("shared_memory.cpp")
FAULTS = (None, "deadlocks at a barrier", "races in shared memory")
SANITIZE = "libasan" in os.environ.get("LD_PRELOAD", "")


def sanitizer_environment():
    """A Python started with this environment runs its kernels under the sanitizers."""
    libraries = [gxx(f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")]
    # The sanitizer wraps dlopen, after which NVRTC no longer finds the library that lies beside it.
    nvrtc = ":".join(str(path.parent) for path in in_nvidias_wheels("*/lib/libnvrtc-builtins.so.*"))
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "LD_LIBRARY_PATH": nvrtc, "ASAN_OPTIONS": "detect_leaks=0"}


def in_nvidias_wheels(pattern):
    return [
        path for root in find_spec("nvidia").submodule_search_locations for path in sorted(Path(root).glob(pattern))
    ]


def run(source, name, dimensions, values, reverse):
    """What the threads of a block did wrong, if anything."""
    has_barriers = "__syncthreads" in source or "__shfl" in source
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    return FAULTS[_entry(source, name)((ctypes.c_uint * 6)(*dimensions), arguments, has_barriers, reverse)]


@cache
def _entry(source, name):
    from alexnet_cupy.backends.cuda.launcher import signatures

    flags, folder = _toolchain(finds_races="__shared__" in source and not SANITIZE)
    text = source + "".join(f"\nEXPORT({kernel})" for kernel in signatures(source))
    library = folder / f"{_digest(text)}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "draft.so")
            inputs = ("-include", folder / SHIM.name, folder / "races.o", "-xc++", "-")
            gxx(*flags, *inputs, "-shared", "-lm", "-lc", "-o", draft, input=text)
            draft.replace(library)
    return getattr(ctypes.CDLL(library), f"run_{name}")


@cache
def _toolchain(finds_races):
    """The flags, and a folder with the shim precompiled for them: CUDA's headers take most of a build's time."""
    flags = [
        "-std=c++17",
        "-fPIC",
        "-fno-strict-aliasing",
        "-fno-math-errno",
        "-fno-threadsafe-statics",
        "-fno-exceptions",
        "-fvisibility=hidden",
        *(f"-I{folder}" for folder in in_nvidias_wheels("cu*/include")),
    ]
    sanitizers = "-fsanitize=address,alignment,bounds,signed-integer-overflow"
    flags += ["-O1", "-g1", sanitizers, "-fno-sanitize-recover"] if SANITIZE else ["-O2", "-nodefaultlibs"]
    if finds_races:  # with the sanitizer's calls, but not its library
        flags += ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
    folder = CACHE / _digest(f"{flags}{gxx('--version')}{SHIM.read_text()}{RACE_FINDER.read_text()}")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "ready").exists():
            (folder / SHIM.name).write_text(SHIM.read_text())
            gxx(*flags, "-c", "-xc++-header", folder / SHIM.name)
            gxx("-O2", "-fPIC", "-fvisibility=hidden", "-c", RACE_FINDER, "-o", folder / "races.o")
            (folder / "ready").touch()
    return flags, folder


def gxx(*arguments, input=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(["g++", *arguments], input=input, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]
