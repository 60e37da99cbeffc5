"""A test that needs an absent package is skipped. `make test` installs them all, so there this does nothing."""

import re
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.version import Version

from alexnet_cupy.pipelines.feeds.loaders import has_dali

MPIEXEC = Path(sys.executable).with_name("mpiexec")
_MODULES = (
    "cupy hypothesis mpi4py nbclient nbformat onnxruntime onnxscript pillow_heif playwright pyarrow rsatoolbox "
    "tenacity tensorboard tensorboardX torch"
)

# What Python, or the product, says when each is missed.
ABSENT = {
    name: rf"No module named '{name}\b|needs {name}, which|{name} cannot be imported"
    for name in _MODULES.split()
    if not find_spec(name)
}
if not has_dali():
    ABSENT["DALI"] = r"DALI is not installed|No module named 'nvidia(\.dali|')|cannot import name 'dali'"
if "torch" not in ABSENT and Version(version("torch")) < Version("2.10"):  # as `make` installs for old cards
    ABSENT["PyTorch 2.10"] = "needs PyTorch 2.10"
if not MPIEXEC.exists():
    ABSENT["mpich"] = r"No such file or directory: .*mpiexec|needs mpiexec"


def _missed(error):
    return next((name for name, symptom in ABSENT.items() if re.search(symptom, error)), None)


def skip_if_missed(log):
    """For another process, whose log the test may never show."""
    if name := _missed(log):
        pytest.skip(f"needs {name}")


def _skip_if_explained(report, error):
    if name := _missed(error):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _skip_if_explained(report, report.longreprtext) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    return _skip_if_explained(report, call.excinfo.exconly()) if report.failed and call.excinfo else report
