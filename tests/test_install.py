"""Installing into a new environment outside the checkout. `make test-installs` adds the slow cases."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.backends.test_compilation import alexnet_sources
from tests.commands import ROOT, metrics

slow = pytest.mark.skipif(not os.environ.get("ALL_INSTALLS"), reason="takes minutes: run `make test-installs`")

# CuPy's own way from a RawModule's text to a cubin, up to the point at which it would need a driver.
COMPILE = """
import json, sys
from unittest import mock
from cupy._core import core
from cupy.cuda import compiler
from cuda import pathfinder
import alexnet_cupy.backends.cuda.device, alexnet_cupy.pipelines.feeds.dali_feed

class Loaded(Exception):
    pass

def load(cubin):
    raise Loaded(cubin)

compiler.function = mock.Mock(Module=lambda: mock.Mock(load=load))
compiler._get_arch = lambda: "90"
compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=sm_90", "cubin")
for source in json.load(sys.stdin):
    try:
        core.compile_with_cache(source, ("--std=c++17",), prepend_cupy_headers=False)
    except Loaded as loaded:
        assert loaded.args[0].startswith(b"\\x7fELF")
print(pathfinder.find_nvidia_header_directory("cudart"))
print(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc" in line}, sep="\\n")
"""


def call(folder, program, *words, input=None):
    result = subprocess.run(
        [folder / "env/bin" / program, *words], cwd=folder, input=input, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    status, _, errors = call(folder, "pip", "install", "--quiet", "--no-compile", requirement)
    assert status == 0, errors


@pytest.fixture
def place(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def clone(folder, has_links):
    """Without links, it is as Git checks it out on Windows."""
    for name in ("alexnet_cupy", "cli", "pipelines"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for name in () if has_links else ("cli", "pipelines"):
        (folder / "alexnet_cupy" / name).unlink()
        (folder / "alexnet_cupy" / name).write_text(f"../{name}")
    return folder


def build(folder):
    """From the sdist, which must therefore be whole too."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", folder], check=True, capture_output=True)
    return next(folder.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(clone(tmp_path_factory.mktemp("wheel"), has_links=True))


@pytest.mark.parametrize("has_links", [True, False])
def test_a_clone_runs_without_being_installed(has_links, tmp_path):
    """`-S` leaves out the editable install's hook, so only the packages that it depends on are on the path."""
    command = [sys.executable, "-S", "-m", "alexnet_cupy.cli", "prepare", "--help"]
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    assert "--imagenet" in subprocess.check_output(command, cwd=clone(tmp_path, has_links), env=environment, text=True)


def test_a_clone_without_links_makes_a_whole_wheel(tmp_path):
    assert_every_file_is_in(build(clone(tmp_path, has_links=False)))


def test_the_cuda_extras_leave_out_only_dali_on_windows():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    needs = [Requirement(line) for line in extras["cuda12"] + extras["cuda13"]]
    for system, expected in (("linux", []), ("win32", ["nvidia-dali-cuda120", "nvidia-dali-cuda130"])):
        assert [n.name for n in needs if n.marker and not n.marker.evaluate({"sys_platform": system})] == expected


def assert_every_file_is_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = [path for name in ("alexnet_cupy", "cli", "pipelines") for path in (ROOT / name).rglob("*.*")]
    names = [
        str(path.relative_to(ROOT))
        for path in sources
        if path.suffix in (".py", ".cu", ".cuh", ".toml", ".txt", ".html", ".css", ".typed")
    ]
    assert found == {f"alexnet_cupy/{name.removeprefix('alexnet_cupy/')}" for name in names}


def test_the_wheel_alone_runs_the_whole_demo_and_names_each_missing_extra(wheel, place):
    """One test, so that the wheel is built once and the demo trained once, however the workers share the tests."""
    assert_every_file_is_in(wheel)
    install(place, wheel)
    status, printed, errors = call(place, "alexnet-cupy", "demo", "--cpu")
    assert status == 0, errors
    first, *_, last = printed.splitlines()
    assert ("synthetic" in first, last.startswith("demo/report.html")) == (True, True)
    assert metrics(place / "demo/run")[-1]["val_top1_error"] < 0.15  # guessing gives 0.875
    assert Image.open(place / "demo/conv1.png").mode == "RGB"
    report = (place / "demo/report.html").read_text(encoding="utf-8")
    assert ("where it looks" in report, "how they developed" in report, len(report) < 10e6) == (True, True, True)
    assert call(place, "alexnet-cupy", "predict", "demo/synthetic/val", "--weights", "demo/run/best.h5")[0] == 0
    assert call(place, "alexnet-cupy", "export", "--weights", "demo/run/best.h5")[0] == 0
    assert call(place, "alexnet-cupy", "import", "model.onnx", "--out", "back.h5")[0] == 0
    train = ["train", "--data", "demo/prepared", "--model", "mini"]
    for extra, words in [
        ("tensorboard", [*train, "--tensorboard"]),
        ("cuda12", [*train, "--gpus", "0"]),
        ("cuda12", [*train, "--loader", "dali"]),
    ]:
        status, _, errors = call(place, "alexnet-cupy", *words)
        assert (status, f'pip install -e ".[{extra}]"' in errors, "Traceback" in errors) == (1, True, False), errors


@slow
def test_the_whole_demo_from_a_git_url(place):
    install(place, f"git+{ROOT.as_uri()}")
    assert call(place, "alexnet-cupy", "demo")[0] == 0
    assert Image.open(place / "demo/conv1.png").mode == "RGB"


@slow
@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_cuda_extra_compiles_the_kernels_from_its_own_wheels(extra, wheel, place, machine, monkeypatch):
    install(place, f"{wheel}[{extra}]")
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    sources = [source for precision in ("bf16", "fp16") for source in alexnet_sources(machine, precision)]
    status, used, errors = call(place, "python", "-c", COMPILE, input=json.dumps(sources))
    assert status == 0, errors
    assert len(used.split()) >= 3
    assert all(path.startswith(str(place)) for path in used.split()), used
    assert call(place, "pip", "install", "--dry-run", f"{wheel}[mpi-{extra}]")[0] == 0
