"""Tests that ask for `gpus` run on real cards where there are any, else on the simulated ones."""

import ctypes
import gc
import logging
import os
import sys
from contextlib import suppress
from itertools import count

import pytest
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from alexnet_cupy.backends.devices import count_gpus
from tests.local_server import serving
from tests.optional import ABSENT, pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

with suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Tests run side by side, and idle BLAS threads would spin on each other's cores.
# OMP_NUM_THREADS would also take the product's own threads out of the tests.
os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
threadpool_limits(1)

if sys.platform == "linux":
    # By default libc gives freed memory back at once, and faulting it in again takes a tenth of the tests' time.
    for option, name, value in ((-1, "MALLOC_TRIM_THRESHOLD_", 1 << 30), (-3, "MALLOC_MMAP_THRESHOLD_", 32 << 20)):
        ctypes.CDLL(None).mallopt(option, value)
        os.environ[name] = str(value)
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch's switch for huge pages

SIMULATED = False
if "cupy" not in ABSENT:
    from cuda import pathfinder

    from tests import gpusim

    # The loader takes whichever version is in the process already, and PyTorch may bring another.
    for library in ("cudart", "nvrtc", "cublas"):
        pathfinder.load_nvidia_dynamic_lib(library)
    SIMULATED = gpusim.is_needed()

# Whichever test first needs a compiled loop would find one more line on standard error.
logging.getLogger("alexnet_cupy").addFilter(lambda record: not str(record.msg).startswith("Compiling the CPU"))

_caches = count()
_machine = gpusim.install() if SIMULATED else None


def pytest_itemcollected(item):
    """`gpu` marks the tests that a real card can run: those that take `gpus`, or a `place` such as "two gpus"."""
    place = item.callspec.params.get("place", "") if hasattr(item, "callspec") else ""
    if ("gpus" in item.fixturenames or "gpu" in place) and "machine" not in item.fixturenames:
        item.add_marker("gpu")


def pytest_collection_finish():
    """Without this, each of the collections in `machine` walks all that PyTorch and the tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    """No test touches the real one."""
    folder = tmp_path_factory.getbasetemp() / "caches" / str(next(_caches))
    monkeypatch.setattr("alexnet_cupy.files.download.user_cache_path", lambda name: folder)
    return folder


@pytest.fixture(autouse=True)
def _quick_curves(request, monkeypatch):
    """Drawing them takes longer than a tiny run does. The files that look at them say `DRAWS_CURVES = True`."""
    if not getattr(request.module, "DRAWS_CURVES", False):
        monkeypatch.setattr("alexnet_cupy.figures.curves.draw_curves", lambda run: Figure((0.1, 0.1)))


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("alexnet_cupy.files.download.FIRST_PAUSE_SECONDS", 0)
    with serving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def gpus(request):
    """Two ids, the same one twice on a machine with one card."""
    assert request.node.get_closest_marker("gpu") or "machine" in request.fixturenames, "`-m gpu` would miss this test"
    if "cupy" in ABSENT:
        pytest.skip("needs cupy")
    if not SIMULATED:
        return [0, min(1, count_gpus() - 1)]
    request.getfixturevalue("machine")
    return [0, 1]


@pytest.fixture
def machine():
    """The simulator. A fault that it finds fails the test."""
    if not SIMULATED:
        pytest.skip("needs the simulator: set SIMULATE_GPUS=1")
    gc.collect()
    _machine.reset()
    yield _machine
    faults = list(dict.fromkeys(_machine.faults))
    _machine.reset()
    assert not faults


@pytest.fixture(scope="session")
def tiny_set(tmp_path_factory):
    """40 training and 16 validation images in 8 classes, for `tiny.toml`."""
    from alexnet_cupy.pipelines.dataset.examples import synthetic_set

    return synthetic_set(tmp_path_factory.mktemp("tiny"), size=28, train=5, val=2)


@pytest.fixture(scope="session")
def tiny_run(tiny_set, tmp_path_factory):
    """A finished run of `tiny.toml`. Tests leave it as it is."""
    from tests.commands import succeed, train_words

    folder = tmp_path_factory.mktemp("run")
    succeed(*train_words(tiny_set, folder, "--epochs", 10))
    return folder
