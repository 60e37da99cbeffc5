"""Each launch against NumPy on its own inputs, and the same again under the sanitizers."""

import subprocess
import sys

import pytest

from alexnet_cupy.backends.interface import ARITHMETIC
from tests.backends.planting import plant
from tests.gpusim.host_build import sanitizer_environment
from tests.nets import CLASSES, TINY
from tests.zoo import NORMALISED, ODD, TILED, unused_operations


def findings(model, ids, precision):
    from alexnet_cupy.checks.kernels import check_kernels

    return {f.part.split()[0]: f for f in check_kernels(model, CLASSES, ids, precision, 4)}


SPECIALISED_KERNELS = {
    "augment_im2col",
    "fused_activation_tiled",
    "fused_activation_backward_quad",
    "col2im_activation_backward",
}


@pytest.mark.parametrize(
    ("model", "precision"),
    [(TINY, "bf16"), (TINY, "fp16"), (TINY, "tf32"), (ODD, "bf16"), (TILED, "bf16"), (NORMALISED, "bf16")],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_operation(model, precision, gpus):
    found = findings(model, gpus[: 1 if model is TILED else 2], precision)
    assert [finding for finding in found.values() if finding.status != "passed"] == []
    if model is TILED:
        assert set(found) >= SPECIALISED_KERNELS | {
            "augment",
            "im2col",
            "fused_activation",
            "fused_activation_backward",
        }
    else:
        assert set(ARITHMETIC) - set(found) == unused_operations(model, precision)


@pytest.mark.parametrize(
    ("kernels", "right", "wrong"),
    [
        ("fused_activation_backward fused_activation_backward_quad", "- 2 * alpha * beta", "- 1.5f * alpha * beta"),
        ("fused_activation", "b[i] > pooled[i]", "b[i] >= pooled[i]"),
        ("fused_activation_tiled", "(b[i]) > __float", "(b[i]) >= __float"),
        ("augment_im2col", "3 * STRIDE * row + place", "3 * STRIDE * (row / 2) + place"),
        ("update", " + difference[i]", ""),
    ],
)
def test_a_planted_fault_is_found(kernels, right, wrong, machine, monkeypatch):
    plant(monkeypatch, right, wrong)
    found = findings(TINY, [0, 1], "bf16")
    assert [name for name, finding in found.items() if finding.status == "failed"] == kernels.split()


def test_few_windows_may_have_a_few_near_ties(machine):
    from alexnet_cupy.checks.kernels import near_tie_limit

    assert 3 / 9216 < near_tie_limit(9216) < 10 / 9216
    assert 1e-4 < near_tie_limit(10**8) < 1.1e-4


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


@pytest.mark.parametrize("name", ["tiled", "odd", "normalised"])
def test_sanitizers_are_silent(name, machine):
    result = sanitized(name)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("store(patches + thread_number() * 8,", "store(patches + 8 + thread_number() * 8,", "heap-buffer-overflow"),
        ("store(patches + thread_number() * 8,", "store(patches + 1 + thread_number() * 8,", "misaligned"),
    ],
)
def test_sanitizers_find_a_planted_fault(right, wrong, report, machine):
    result = sanitized("odd", right, wrong)
    assert result.returncode != 0
    assert report in result.stderr
