"""What a newcomer meets on a card before the first step: make, the notebook's lines, and an installation's faults."""

import ctypes
import os
import re
import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest

from alexnet_cupy.checks import findings
from benchmarks import versus_pytorch
from benchmarks.runner import Runner
from tests.commands import ROOT, refusal, run, succeed
from tests.nets import TINY_FILE

# As the real one, this fails on a field that the driver does not know.
NVIDIA_SMI = """#!/bin/sh
case "$1" in
  --query-gpu=driver_version) echo {driver};;
  --query-gpu=compute_cap) [ -n "{cards}" ] && printf '%s\\n' {cards} || {{ echo 'Field is not valid'; exit 2; }};;
esac
"""


@pytest.mark.parametrize(
    ("driver", "cards", "extra", "torch"),
    [
        ("580.65.06", "9.0", "cuda13", "2.13.0"),
        ("580.65.06", "7.5 12.0", "cuda13", "2.13.0"),
        ("580.65.06", "7.0", "cuda12", "2.10.0"),
        ("580.65.06", "8.6 6.1", "cuda12", "2.7.1"),
        ("570.86.10", "9.0", "cuda12", "2.10.0"),
        ("470.82.01", "", "cuda12", "2.7.1"),
        ("'NVIDIA-SMI has failed'", "", "cuda12", "2.13.0"),
    ],
)
def test_make_chooses_by_driver_and_card(driver, cards, extra, torch, tmp_path):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI.format(driver=driver, cards=cards), encoding="utf-8")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    command = ["make", "--dry-run", "--file", ROOT / "Makefile", "bench"]
    plan = subprocess.check_output(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    product, reference = (line for line in plan.splitlines() if "pip install" in line)
    assert product.endswith(f'".[test,{extra}]"')
    assert reference.endswith(f"--target .venv/reference torch=={torch}")


def pretend_installed(monkeypatch, owner, *names):
    monkeypatch.setattr(owner, "distributions", lambda: [SimpleNamespace(name=name, version="1") for name in names])


@pytest.mark.parametrize(
    ("present", "extra"),
    [("cupy-cuda13x", "cuda13"), ("cupy_cuda13x", "cuda13"), ("cupy-cuda12x", "cuda12"), ("x", "cuda12")],
)
def test_the_notebook_keeps_the_hosts_cupy(present, extra, monkeypatch):
    page = (ROOT / "docs/install.md").read_text(encoding="utf-8")
    cell = re.search(r"```\n(%cd.*?)```", page, re.DOTALL)[1].splitlines()
    pretend_installed(monkeypatch, metadata, "numpy", present)
    exec("\n".join(line for line in cell if line[0] not in "%!"), variables := {})
    (install,) = (line for line in cell if line.startswith("%pip"))
    assert install.format(**variables).endswith(f'".[{extra}]"')


def test_a_card_too_old_for_cuda_13_is_refused_with_the_remedy(machine, monkeypatch):
    from cupy.cuda import nvrtc

    monkeypatch.setattr(nvrtc, "getVersion", lambda: (13, 0))
    monkeypatch.setattr(nvrtc, "getSupportedArchs", lambda: (75, 80, 90, 120))
    machine.hardware.compute_capability = (7, 0)
    message = refusal("check", "--model", TINY_FILE)
    assert "compute capability 7.0, but this environment's CUDA 13 starts at 7.5" in message
    assert "install the cuda12 extra" in message


def test_check_reports_two_cupys(monkeypatch):
    pretend_installed(monkeypatch, findings, "cupy-cuda13x", "numpy", "cupy_cuda12x")
    result = run("check", "--cpu")
    assert result.exit_code == 1
    assert "Run `pip uninstall cupy-cuda12x cupy-cuda13x`" in result.stdout
    pretend_installed(monkeypatch, findings, "cupy-cuda13x", "cupy-xarray")
    succeed("check", "--cpu")


@pytest.mark.parametrize(
    ("capability", "has_library", "statuses"),
    [((9, 0), False, ["warning"]), ((8, 0), False, ["warning"]), ((9, 0), True, ["passed"]), ((7, 5), False, [])],
)
def test_check_looks_for_the_jpeg_engines_library(capability, has_library, statuses, monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(None if has_library else f"/nowhere/{name}"))
    found = list(findings.check_jpeg_engine(capability))
    assert [finding.status for finding in found] == statuses
    assert all("libnvcuvid" in finding.detail for finding in found)


def test_make_bench_leaves_the_card_to_its_children(machine, monkeypatch):
    commands = []
    monkeypatch.setattr(Runner, "run", lambda runner, title, command, show=False: commands.append(command) or "1")
    assert versus_pytorch.main("alexnet")
    assert any("--gpu" in command for command in commands)
    assert set(machine.calls) == {"cudaGetDeviceCount"}
