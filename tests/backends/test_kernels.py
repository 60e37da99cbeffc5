"""Each launch against NumPy on its own inputs, and the same again under the sanitizers."""

import subprocess
import sys

import pytest

from alexnet_cupy.backends.interface import ARITHMETIC
from tests.gpusim.host_build import sanitizer_environment
from tests.nets import CLASSES, TINY
from tests.zoo import ODD


def findings(model, ids, precision, **options):
    from alexnet_cupy.checks.kernels import check_kernels

    return {f.part.split()[0]: f for f in check_kernels(model, CLASSES, ids, precision, 4, **options)}


@pytest.mark.parametrize(
    ("model", "precision"),
    [(TINY, "bf16"), (TINY, "fp16"), (TINY, "tf32"), (ODD, "bf16")],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_operation(model, precision, gpus):
    found = findings(model, gpus, precision)
    assert [finding for finding in found.values() if finding.status != "passed"] == []
    assert set(ARITHMETIC) - set(found) == (set() if precision == "fp16" else {"flag_overflow", "adjust_loss_scale"})


@pytest.mark.parametrize(
    ("operation", "right", "wrong"),
    [
        ("respond_backward", "- 2 * alpha * beta", "- 1.5f * alpha * beta"),
        ("respond", "b > pooled[i]", "b >= pooled[i]"),
        ("respond_backward", "__syncthreads();", ""),
    ],
)
def test_a_planted_fault_is_found(operation, right, wrong, machine, monkeypatch):
    from alexnet_cupy.backends.cuda import launcher

    specialise = launcher.specialise
    monkeypatch.setattr(launcher, "specialise", lambda *arguments: specialise(*arguments).replace(right, wrong))
    assert findings(TINY, [0, 1], "bf16")[operation].status == "failed"


UNDER_SANITIZERS = """
import sys
from tests import gpusim
machine = gpusim.install(with_dali=False)
from alexnet_cupy.backends.cuda import launcher
from alexnet_cupy.checks.kernels import check_kernels
from tests.zoo import ZOO

name, right, wrong = sys.argv[1:]
specialise = launcher.specialise
launcher.specialise = lambda *arguments: specialise(*arguments).replace(right, wrong)
assert all(finding.status == "passed" for finding in check_kernels(ZOO[name], 7, [0, 1], "fp16", 3))
assert not machine.faults
"""


def sanitized(name, right="", wrong=""):
    command = [sys.executable, "-c", UNDER_SANITIZERS, name, right, wrong]
    return subprocess.run(command, env=sanitizer_environment(), capture_output=True, text=True)


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_sanitizers_are_silent(name, machine):
    result = sanitized(name)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("store(lowered + thread_number() * 8,", "store(lowered + 8 + thread_number() * 8,", "heap-buffer-overflow"),
        ("store(lowered + thread_number() * 8,", "store(lowered + 1 + thread_number() * 8,", "misaligned"),
    ],
)
def test_sanitizers_find_a_planted_fault(right, wrong, report, machine):
    result = sanitized("tiny", right, wrong)
    assert result.returncode != 0
    assert report in result.stderr
